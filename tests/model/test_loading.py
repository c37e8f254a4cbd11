import gc
import json
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.support import QWEN, about, ask, picture
from omnizoo import LLM, CheckpointError
from omnizoo.plugin import PluginInfo, hookimpl, register_plugin

CASE = QWEN.cases["one-image"]


@pytest.fixture
def folder(tmp_path):
    return QWEN.copy(tmp_path)


def take_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


@pytest.mark.parametrize(("name", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_sharded_weights(folder, name, save):
    tensors = take_tensors(folder)
    weight_map = {key: f"{index % 3}-{name}" for index, key in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save({key: tensors[key] for key in tensors if weight_map[key] == shard}, folder / shard)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    CASE.check(CASE.run(QWEN.llm(folder)))


def test_wrong_tensors_are_named(folder):
    tensors = take_tensors(folder)
    del tensors["model.norm.weight"]
    tensors |= {"model.extra": torch.zeros(1), "visual.merger.ln_q.bias": torch.zeros(3)}
    save_file(tensors, folder / "model.safetensors")
    message = r"(?s)missing: model.norm.weight.*unexpected: model.extra.*visual.merger.ln_q.bias is \[3\]"
    with pytest.raises(CheckpointError, match=message):
        LLM(folder)


def test_dummy_weights_need_no_files(folder):
    take_tensors(folder)
    with pytest.raises(CheckpointError, match="has no weights"):
        LLM(folder)
    assert len(ask(LLM(folder, load_format="dummy"), about(picture(0))).outputs[0].token_ids) == 8


def test_files_saved_on_windows_and_code_that_must_not_run(folder):
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoConfig": "trap.Config"}}
    (folder / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    (folder / "trap.py").write_text("raise SystemExit")
    CASE.check(CASE.run(QWEN.llm(folder, trust_remote_code=True, enforce_eager=True, tensor_parallel_size=1)))


@pytest.mark.parametrize("dtype", ["bfloat16", "half", torch.float16])
def test_16_bit_types_halve_the_cache_and_stay_close(dtype):
    narrow, wide = QWEN.llm(dtype=dtype), QWEN.llm()
    per_token = [llm.memory_plan.kv_cache_bytes / llm.memory_plan.kv_cache_tokens for llm in (narrow, wide)]
    assert 2 * per_token[0] == per_token[1]
    answer = CASE.run(narrow).outputs[0]
    assert answer.logprobs[0][CASE.fields["output_token_ids"][0]].logprob == pytest.approx(
        CASE.fields["logprobs"][0], abs=0.1
    )


def test_overrides_as_a_dict_or_a_function():
    def shorten(config):
        config.max_position_embeddings = 77
        return config

    for overrides in ({"max_position_embeddings": 77}, shorten):
        llm = QWEN.llm(hf_overrides=overrides)
        assert llm.memory_plan.max_model_len == llm.llm_engine.model_config.hf_text_config.max_position_embeddings == 77


def test_an_unclaimed_checkpoint_says_what_it_is_and_what_to_install(folder):
    with pytest.raises(CheckpointError, match=r"No installed plugin serves .*'mamba'"):
        LLM(folder, hf_overrides={"model_type": "mamba"})
    with pytest.raises(CheckpointError, match=r"pip install \./plugins/qwen2_vl"):
        LLM(folder, plugin="smolvlm")


def test_two_claims_are_settled_by_name():
    import omnizoo_qwen2_vl

    class Rival:
        omnizoo_family = staticmethod(omnizoo_qwen2_vl.omnizoo_family)

        @hookimpl
        def omnizoo_plugin(self):
            return PluginInfo(contract=(1, 0))

    register_plugin("rival", Rival())
    try:
        with pytest.raises(CheckpointError, match="qwen2_vl and rival each claim"):
            QWEN.llm()
        CASE.check(CASE.run(QWEN.llm(plugin="rival")))
    finally:
        register_plugin("rival", None)


def test_a_dropped_engine_ends_its_threads():
    before = set(threading.enumerate())
    llm = QWEN.llm()
    ask(llm, "Go")
    threads = set(threading.enumerate()) - before
    del llm
    gc.collect()
    assert threads and not any(thread.is_alive() for thread in threads)
