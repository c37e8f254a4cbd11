"""Every pack's cases in float32, and the architectures that have no tiny pack."""

import json

import pytest
import torch

from conformance import ROOT, Case, image, pack
from conformance.checkpoint import build
from engine.support import chosen_logprobs, greedy
from families.support import cheapest_with_each_kind
from gpu.support import assert_as_on_the_cpu, engine
from omnizoo.testing import write_stand_in_tokenizer

PACKS = sorted(path.parent.name for path in ROOT.glob("*/cases.json"))
SPEECH = ROOT / "minicpm-o-2.6-speech"


def mismatches(way, cases, outputs):
    for case, output in zip(cases, outputs, strict=True):
        try:
            case.check(output)
        except AssertionError as error:
            yield f"{way}: {error}"


def test_no_pack_is_left_out():
    assert {path.parent.name for path in ROOT.glob("*/tensors.json")} - {*PACKS} == {SPEECH.name}


@pytest.mark.parametrize("name", PACKS)
def test_the_authors_answers(name):
    """Real weights are skipped unless they were downloaded before."""
    family, options = pack(name), {"max_model_len": 4096, "enable_lora": bool(pack(name).adapters)}
    if (family.folder / "model.txt").exists():
        options |= {"memory": "6GiB", "kv_cache_memory_bytes": 512 << 20}
    cases, raw = list(family.cases.values()), [case for case in family.cases.values() if not case.is_chat]
    with engine(family.model, **options) as llm:
        faults = [*mismatches("alone", cases, [case.run(llm) for case in cases])]
        llm.reset_prefix_cache()
        llm.reset_mm_cache()
        prompts, params, adapters = zip(*((case.prompt, case.sampling, case.lora_request) for case in raw), strict=True)
        faults += mismatches("together", raw, llm.generate(prompts, params, lora_request=adapters, use_tqdm=False))
    cheapest = list(cheapest_with_each_kind(family).values())
    with engine(family.model, enforce_eager=True, max_num_batched_tokens=2048, **options) as llm:
        faults += mismatches("in one step, without graphs", cheapest, [case.run(llm) for case in cheapest])
    assert not faults, "\n".join(faults)


def test_the_authors_sessions():
    from plugins.minicpm.tests.test_minicpm_sessions import OMNI, SESSIONS, replay

    with engine(OMNI.model, max_model_len=4096) as llm:
        for name in SESSIONS:
            replay(llm, name)


def test_the_authors_speech(tmp_path):
    from plugins.minicpm.tests.test_minicpm_speech import assert_waveform

    with engine(build(SPEECH, tmp_path), max_model_len=4096) as llm:
        for fields in json.loads((SPEECH / "speech.json").read_text("utf-8")):
            audio = llm.speak(fields["text"], Case(None, fields).messages, temperature=0)
            assert_waveform(audio.samples, fields["waveform"])


def test_whisper_matches_transformers(tmp_path):
    """One prompt has more tokens than its sound has rows."""
    from engine.tiny_whisper import TASK, expected_logprobs, hearing, sound, write_whisper

    model, sounds = write_whisper(tmp_path, seconds=1), [sound(seed) for seed in range(3)]
    prompts = [hearing(samples, TASK + "a word " * 4 * index) for index, samples in enumerate(sounds)]
    with engine(tmp_path) as llm:
        outputs = llm.generate(prompts, [greedy(count) for count in (20, 3, 9)], use_tqdm=False)
    for samples, output in zip(sounds, outputs, strict=True):
        wanted = expected_logprobs(model, samples, output)
        torch.testing.assert_close(torch.tensor(chosen_logprobs(output.outputs[0])), wanted, rtol=0, atol=2e-4)


def test_the_text_models_match_transformers(tmp_path):
    from plugins.text.tests.test_text_models import GREEDY, MODELS, assert_matches, save_model

    for name in MODELS:
        model = save_model(tmp_path / name, name)
        with engine(tmp_path / name, max_num_batched_tokens=23) as llm:
            for output in llm.generate(["The quick brown fox jumps over the lazy dog", "Hi"], GREEDY, use_tqdm=False):
                assert_matches(model, output, 2e-4)


def test_smolvlm_without_its_real_weights(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision, text = sizes | {"image_size": 32, "patch_size": 4}, sizes | {"vocab_size": 512, "num_key_value_heads": 1}
    files = {
        "config.json": {"model_type": "idefics3", "text_config": text, "vision_config": vision},
        "preprocessor_config.json": {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    write_stand_in_tokenizer(tmp_path, ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"])
    prompt = {"prompt": "<image>and<image>?", "multi_modal_data": {"image": [image("wide.png"), image("square.png")]}}
    common = {"load_format": "dummy", "max_model_len": 512}
    assert_as_on_the_cpu(tmp_path, lambda llm: llm.generate(prompt, greedy(), use_tqdm=False), common)
