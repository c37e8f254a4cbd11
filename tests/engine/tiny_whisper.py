"""A tiny random Whisper with the published order of special tokens, and transformers as its oracle."""

import json

import numpy as np
import torch
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

from omnizoo.testing import write_stand_in_tokenizer

RATE = 16000
TASK = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
_NAMES = "endoftext startoftranscript en de translate transcribe startoflm startofprev nospeech notimestamps"
IDS = {f"<|{name}|>": number for number, name in enumerate(_NAMES.split(), 256)}


def write_whisper(folder, seconds=30, **changes):
    """`seconds` is the length of its window. Returns transformers' model."""
    times = {f"<|{step / 50:.2f}|>": 256 + len(IDS) + step for step in range(50 * seconds + 1)}
    end, start = IDS["<|endoftext|>"], IDS["<|startoftranscript|>"]
    sizes = {"d_model": 48, "max_source_positions": 50 * seconds, "vocab_size": 256 + len(IDS) + len(times)}
    for part, (layers, heads, width) in {"encoder": (1, 3, 56), "decoder": (2, 2, 72)}.items():
        sizes |= {f"{part}_layers": layers, f"{part}_attention_heads": heads, f"{part}_ffn_dim": width}
    tokens = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end, "decoder_start_token_id": start}
    config = WhisperConfig(**sizes | tokens | {"begin_suppress_tokens": None} | changes)
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(config).eval()
    for name, parameter in model.named_parameters():
        spread = parameter[0].numel() ** -0.5 if parameter.dim() > 1 else 0.2
        parameter.data = torch.randn_like(parameter) * spread + name.endswith("norm.weight")
    model.save_pretrained(folder)
    WhisperFeatureExtractor(feature_size=config.num_mel_bins, chunk_length=seconds).save_pretrained(folder)
    generation = {
        "is_multilingual": True,
        "lang_to_id": {token: IDS[token] for token in ("<|en|>", "<|de|>")},
        "task_to_id": {task: IDS[f"<|{task}|>"] for task in ("transcribe", "translate")},
        "no_timestamps_token_id": IDS["<|notimestamps|>"],
        "prev_sot_token_id": IDS["<|startofprev|>"],
    }
    (folder / "generation_config.json").write_text(json.dumps(tokens | generation))
    write_stand_in_tokenizer(folder, IDS | times)
    return model


def sound(seed, seconds=0.7):
    """Noise under a few tones, so that two sounds have little in common."""
    rng, times = np.random.default_rng(seed), np.arange(int(seconds * RATE)) / RATE
    tones = np.sin(2 * np.pi * rng.uniform(100, 7000, (3, 1)) * times * (1 + times)).sum(0)
    return (0.2 * tones + 0.01 * rng.standard_normal(len(times))).astype(np.float32)


def hearing(samples, text=TASK):
    return {"prompt": text, "multi_modal_data": {"audio": (samples, RATE)}}


@torch.no_grad()
def expected_logprobs(model, samples, output):
    """Of each token of the first answer, given those before it."""
    config, answer = model.config, list(output.outputs[0].token_ids)
    extractor = WhisperFeatureExtractor(config.num_mel_bins, chunk_length=config.max_source_positions // 50)
    features = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    logits = model(input_features=features, decoder_input_ids=torch.tensor([output.prompt_token_ids + answer])).logits
    return logits[0, -len(answer) - 1 : -1].log_softmax(1)[range(len(answer)), answer]
