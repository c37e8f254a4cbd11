"""Files and settings that would change the result are applied, or else named in an error or a warning."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.support import QWEN, about, ask, assert_same, greedy, picture
from omnizoo import CheckpointError, InputError, LoRARequest

ADAPTER = QWEN.model / "adapters" / QWEN.adapters[0]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def folder(tmp_path):
    return QWEN.copy(tmp_path / "model")


@pytest.fixture
def adapter(tmp_path):
    return shutil.copytree(ADAPTER, tmp_path / "adapter")


def update(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def adapted(llm, folder):
    return ask(llm, about(picture(0)), lora_request=LoRARequest("a", 1, folder))


def test_a_model_without_processor_settings_warns(folder, caplog):
    (folder / "preprocessor_config.json").unlink()
    QWEN.llm(folder)
    assert caplog.text.count("has no preprocessor_config.json") == 1


def test_an_adapter_in_the_models_folder_is_named(folder, caplog):
    QWEN.llm(shutil.copytree(ADAPTER, folder, dirs_exist_ok=True))
    assert "adapter_config.json" in caplog.text and "LoRARequest" in caplog.text


def test_an_adapter_given_as_the_model_names_its_base(adapter):
    update(adapter / "adapter_config.json", base_model_name_or_path="some/base")
    with pytest.raises(CheckpointError, match="an adapter for some/base"):
        QWEN.llm(adapter)


def test_generation_settings_are_applied_or_named(folder, caplog):
    settings = {"no_repeat_ngram_size": 3, "num_beams": 4, "suppress_tokens": [5], "typical_p": 1.0, "min_length": 0}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert QWEN.llm(folder).get_default_sampling_params().no_repeat_ngram_size == 3
    assert [key for key in settings if key in caplog.text] == ["num_beams", "suppress_tokens"]


@pytest.mark.parametrize("text", ["", " \r\n", "\ufeff"])
def test_an_empty_template_file_yields_to_the_next_with_a_warning(folder, llm, caplog, text):
    (folder / "chat_template.jinja").write_text(text)
    assert QWEN.llm(folder).chat(HELLO, greedy(1))[0].prompt == llm.chat(HELLO, greedy(1))[0].prompt
    assert "chat_template.jinja" in caplog.text and "empty" in caplog.text


@pytest.mark.parametrize("template", [" ", "template.jinja"])
def test_a_template_that_would_drop_the_chat_is_refused(llm, template):
    with pytest.raises(InputError, match="template"):
        llm.chat(HELLO, chat_template=template)


@pytest.mark.parametrize(
    ("name", "prefix", "save"),
    [("vit.safetensors", "", save_file), ("non_lora_trainables.bin", "base_model.model.", torch.save)],
)
def test_modules_trained_whole_beside_an_adapter_are_applied(llm, folder, adapter, name, prefix, save):
    weights = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    trained = {key: 1.5 * tensor for key, tensor in weights.items() if key.startswith("visual.merger.")}
    save({prefix + key: tensor for key, tensor in trained.items()}, adapter / name)
    save_file(weights | trained, folder / "model.safetensors")
    output = adapted(llm, adapter)
    assert_same(output, adapted(QWEN.llm(folder), ADAPTER))
    assert output.warnings == []
    assert output.outputs[0].cumulative_logprob != pytest.approx(adapted(llm, ADAPTER).outputs[0].cumulative_logprob)


@pytest.mark.parametrize(
    ("file", "values", "warning"),
    [
        ("projector.pt", {}, "projector.pt is not read"),
        ("chat_template.json", {"chat_template": "{{ messages }}"}, "chat template differs"),
        ("tokenizer.json", {"added_tokens": [{"content": "<new>"}]}, "adds '<new>'"),
        ("preprocessor_config.json", {"max_pixels": 7840}, "'max_pixels': 7840"),
        ("generation_config.json", {"repetition_penalty": 1.7}, "'repetition_penalty': 1.7"),
        ("generation_config.json", {"eos_token_id": 7}, "'eos_token_id': 7"),
        ("generation_config.json", {"num_beams": 3}, "'num_beams': 3"),
        ("preprocessor_config.json", {"image_mean": [0, 0, 0]}, "image_mean"),
        ("video_preprocessor_config.json", {"max_pixels": 7840}, "'max_pixels': 7840"),
        ("added_tokens.json", {"<new>": 999}, "adds '<new>'"),
        ("adapter_config.json", {"use_something_new": True}, "use_something_new"),
    ],
)
def test_what_else_lies_beside_an_adapter_is_named(llm, adapter, file, values, warning):
    update(adapter / file, **values)
    [found] = adapted(llm, adapter).warnings
    assert warning in found


def test_an_unreadable_file_beside_an_adapter_only_warns(llm, adapter):
    (adapter / "tokenizer.json").write_text("version 1\noid sha256:5a49\nsize 2623634\n")
    assert "tokenizer.json" in adapted(llm, adapter).warnings[0]


def test_a_trainers_state_and_copies_of_the_models_settings_are_no_cause_for_warning(llm, adapter):
    for name in ("optimizer.pt", "training_args.bin", "rng_state_0.pth", "README.md"):
        (adapter / name).touch()
    for path in QWEN.model.glob("*.json"):
        shutil.copy(path, adapter)
    assert adapted(llm, adapter).warnings == []


@pytest.mark.parametrize("start", ["astra", "pissa_niter_4", "olora", "yet_to_be_invented"])
def test_only_initialisations_known_to_keep_the_base_weights_are_taken(llm, adapter, start):
    update(adapter / "adapter_config.json", init_lora_weights=start)
    with pytest.raises(InputError, match=f"init_lora_weights.*{start}"):
        adapted(llm, adapter)
    update(adapter / "adapter_config.json", init_lora_weights="gaussian")
    assert_same(adapted(llm, adapter), adapted(llm, ADAPTER))
