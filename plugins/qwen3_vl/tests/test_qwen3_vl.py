"""A tiny random Qwen3-VL gives transformers' outputs."""

import json
import re
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import conformance
from conformance import BACK_ENDS, TOLERANCE, pack
from conformance.record_qwen3_vl import IMAGE, VIDEO, their_inputs
from omnizoo import LLM, LoRARequest, SamplingParams
from omnizoo.plugin import CheckpointError, InputError

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True)
SETTINGS = {"dtype": "float32", "max_model_len": 512, "max_num_seqs": 4}
PROCESSOR = {"patch_size": 16, "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
RANDOM = np.random.default_rng(0)
PICTURE = Image.fromarray(RANDOM.integers(0, 256, (150, 230, 3), np.uint8))
FRAMES = RANDOM.integers(0, 256, (5, 70, 100, 3), np.uint8)
MIXED = {
    "prompt": f"See {IMAGE} and {VIDEO} Why?",
    "multi_modal_data": {"image": PICTURE, "video": (FRAMES, {"fps": 3})},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

    folder = tmp_path_factory.mktemp("qwen3-vl")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.json"):
        shutil.copy(Path(conformance.__file__).parent / "qwen2-vl/files" / name, folder)
    for name, most in (("preprocessor_config.json", 30_000), ("video_preprocessor_config.json", 200_000)):
        (folder / name).write_text(json.dumps(PROCESSOR | {"size": {"shortest_edge": 4096, "longest_edge": most}}))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 3, 3], "mrope_interleaved": True}
    text = {"vocab_size": 592, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "head_dim": 24}
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    config = Qwen3VLConfig(
        text_config=text | {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": rope},
        vision_config=vision | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]},
        vision_start_token_id=569,
        vision_end_token_id=570,
        image_token_id=572,
        video_token_id=573,
    )
    torch.manual_seed(0)
    model = Qwen3VLForConditionalGeneration(config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.3 if parameter.ndim == 1 else parameter[0].numel() ** -0.5)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, enable_lora=True, **SETTINGS)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


def load(folder):
    from transformers import Qwen3VLForConditionalGeneration

    return Qwen3VLForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def mixed(folder):
    return their_inputs(folder, MIXED["prompt"], [PICTURE], list(FRAMES), range(5), 3)


def assert_matches(output, model, inputs):
    assert list(output.prompt_token_ids) == inputs["input_ids"][0].tolist()
    answer = output.outputs[0]
    ids = torch.tensor([[*output.prompt_token_ids, *answer.token_ids[:-1]]])
    with torch.no_grad():
        logits = model(**inputs | {"input_ids": ids, "mm_token_type_ids": (ids == 572) + 2 * (ids == 573)}).logits
    expected = logits[0, -GREEDY.max_tokens :].log_softmax(-1)
    assert list(answer.token_ids) == expected.argmax(-1).tolist()
    for found, row in zip(answer.logprobs, expected, strict=True):
        assert [entry.logprob for entry in found.values()] == pytest.approx(row[list(found)].tolist(), abs=TOLERANCE)


@pytest.mark.parametrize(
    ("name", "kernels"), [*(("qwen3-vl", kernels) for kernels in BACK_ENDS), ("qwen3-vl-moe", "cpu")]
)
def test_the_pack(name, kernels):
    llm = pack(name).llm(kernels=kernels)
    for case in pack(name).cases.values():
        case.check(case.run(llm))


def test_text_and_media_in_one_batch(folder, llm, model, mixed):
    text, media = llm.generate(["Hello there", MIXED], GREEDY)
    assert_matches(text, model, their_inputs(folder, "Hello there"))
    assert_matches(media, model, mixed)


@pytest.mark.parametrize(
    "options", [{"kernels": "reference"}, {"max_num_batched_tokens": 16}, {"tensor_parallel_size": 2}], ids=str
)
def test_other_ways_to_run(folder, model, mixed, options):
    assert_matches(LLM(folder, **SETTINGS, **options).generate(MIXED, GREEDY)[0], model, mixed)


def write_video(path, frames, rate):
    with av.open(path, "w") as file:
        stream = file.add_stream("png", rate=rate, width=frames.shape[2], height=frames.shape[1], pix_fmt="rgb24")
        for frame in [*map(av.VideoFrame.from_ndarray, frames), None]:
            file.mux(stream.encode(frame))


def test_video_file(folder, llm, model, tmp_path):
    frames, path = RANDOM.integers(0, 256, (27, 64, 96, 3), np.uint8), tmp_path / "clip.mov"
    write_video(path, frames, 10)
    numbers = [0, 6, 13, 20, 26]
    (output,) = llm.generate({"prompt": VIDEO + "When?", "multi_modal_data": {"video": str(path)}}, GREEDY)
    assert_matches(output, model, their_inputs(folder, VIDEO + "When?", None, list(frames[numbers]), numbers, 10))


def test_frames_share_the_area_and_warn_without_timing(llm):
    prompt = {"prompt": VIDEO, "multi_modal_data": {"video": np.zeros((7, 320, 320, 3), np.uint8)}}
    (output,) = llm.generate(prompt, GREEDY)
    # Each of 8 frames gets 25,000 pixels, which hold 4 x 4 tokens.
    assert output.prompt_token_ids.count(573) == 4 * 16
    assert "24 a second" in " ".join(output.warnings)


def test_transformers_features_as_embeddings(llm, model, mixed):
    data = {}
    for kind, pixels in (("image", "pixel_values"), ("video", "pixel_values_videos")):
        grid = mixed[f"{kind}_grid_thw"]
        features = model.model.visual(mixed[pixels], grid_thw=grid)
        rows = torch.cat([features.pooler_output, *features.deepstack_features], dim=1)
        data[kind] = {f"{kind}_embeds": rows, f"{kind}_grid_thw": grid}
    prompt = MIXED | {"multi_modal_data": data}
    with pytest.raises(InputError, match="timestamps"):
        llm.generate(prompt, GREEDY)
    data["video"]["timestamps"] = [[1 / 6, 5 / 6, 4 / 3]]
    assert_matches(llm.generate(prompt, GREEDY)[0], model, mixed)


def test_adapter_beside_the_base(folder, llm, model, mixed, tmp_path):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "qkv", "linear_fc2"], modules_to_save=["k_norm"])
    adapted = peft.get_peft_model(load(folder), config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path)
    outputs = llm.generate([MIXED, MIXED], GREEDY, lora_request=[LoRARequest("tuned", 1, str(tmp_path)), None])
    assert_matches(outputs[0], adapted, mixed)
    assert_matches(outputs[1], model, mixed)


def test_a_long_file_in_chat_is_thinned_and_keeps_its_times(folder, llm, tmp_path):
    write_video(tmp_path / "long.mov", np.zeros((200, 32, 32, 3), np.uint8), 1)
    part = {"type": "video", "video": str(tmp_path / "long.mov")}
    (output,) = llm.chat([{"role": "user", "content": [part, "When?"]}], GREEDY)
    text = Tokenizer.from_file(str(folder / "tokenizer.json")).decode(output.prompt_token_ids)
    times = [float(time) for time in re.findall(r"<([\d.]+) seconds>", text)]
    assert f"thinned to {2 * len(times)} frames" in " ".join(output.warnings)
    assert times == pytest.approx(np.linspace(0, 199, 2 * len(times)).reshape(-1, 2).mean(1), abs=0.5)


def test_a_resaved_mixture_keeps_its_own_head(tmp_path):
    """transformers 5 renames the count of experts, and writes into text_config that the head is tied."""
    mixture = pack("qwen3-vl-moe")
    config = mixture.json("files/config.json")
    text = config["text_config"]
    text |= {"num_local_experts": text.pop("num_experts"), "tie_word_embeddings": True}
    (mixture.copy(tmp_path) / "config.json").write_text(json.dumps(config))
    mixture.cases["one-image"].check(mixture.cases["one-image"].run(mixture.llm(tmp_path)))
    tensors = load_file(mixture.model / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"missing: lm_head\.weight"):
        mixture.llm(tmp_path)
