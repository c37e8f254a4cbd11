"""A quantised checkpoint answers as the float32 weights that it stands for do."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoint.quantisers import awq, compressed, compressed_settings, fp8, gptq, packed, write_pair
from conformance import BACK_ENDS, PUBLISHED, ROOT, TOLERANCE, pack
from families.support import cheapest_with_each_kind
from families.test_adapters import low_rank_everywhere, save_adapter
from omnizoo import LLM, CheckpointError, EngineArgs, InputError, SamplingParams
from omnizoo.checkpoint import Checkpoint, open_files
from omnizoo.cli.command import main
from omnizoo.startup.config import configure

THOROUGH = os.environ.get("OMNIZOO_TEST_ALL_CASES") == "1"
QWEN = pack("qwen2-vl")
DOWN = "model.layers.0.mlp.down_proj"
QUANTISERS = {
    "awq": awq(),
    "gptq": gptq(),
    "gptq-scattered": gptq(desc_act=True, sym=False),
    "gptq-v2-8-bits": gptq(8, "gptq_v2", sym=False),
    "gptq-rows": gptq(size=None, desc_act=True),
    "gptq-dynamic": gptq(dynamic={"+:.*k_proj.*": {"bits": 8, "group_size": 16}}),
    "packed": compressed(),
    "packed-scattered": compressed(symmetric=False, scattered=True),
    "packed-8-bits": compressed(8, symmetric=False, size=None),
    "int8": compressed(8, size=None, is_packed=False),
    "int4-in-bytes": compressed(symmetric=False, scattered=True, is_packed=False),
    "fp8-block": fp8(),
    "fp8-tensor": fp8(None, None),
    "fp8-channel": fp8(1, None, is_compressed=True),
    "fp8-compressed-block": fp8(is_compressed=True),
}
FAMILIES = sorted(path.parent.name for path in ROOT.glob("*/cases.json") if (path.parent / "tensors.json").exists())
PAIRS = [("qwen3.5-moe", "gptq-scattered"), ("qwen3-vl-moe", "fp8-block"), ("phi3.5-vision", "awq")]
if THOROUGH:
    PAIRS = [(family, name) for family in FAMILIES for name in ("awq", "gptq-scattered", "fp8-block")]
    PAIRS += [("qwen3.5-moe", name) for name in QUANTISERS if ("qwen3.5-moe", name) not in PAIRS]


def in_the_decoder(name):
    return name.startswith("model.layers.")


def scores(llm, family, adapter=None):
    prompts = [case.prompt for case in cheapest_with_each_kind(family).values()]
    sampling = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True, logprobs=5)
    outputs = llm.generate(prompts, sampling, lora_request=adapter, use_tqdm=False)
    return np.array([[sorted(e.logprob for e in step.values()) for step in o.outputs[0].logprobs] for o in outputs])


def planned(folder, **options):
    return configure(EngineArgs(str(folder), dtype="float32", **options), needs_weights=False).plan.weight_bytes


def changed(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")
    return folder


def tensors_of(folder):
    return Checkpoint(open_files(str(folder), "config.json")).tensors


@pytest.mark.parametrize("name", QUANTISERS)
def test_each_layout_is_read_exactly_under_its_original_names(name, tmp_path):
    quantised, twin = write_pair(QWEN, tmp_path, QUANTISERS[name])
    tensors, wanted = tensors_of(quantised), load_file(twin / "model.safetensors")
    assert tensors.shapes == {key: tensor.shape for key, tensor in wanted.items()}
    assert f"{DOWN}.weight" in tensors.schemes
    for key, scheme in tensors.schemes.items():
        weight = tensors.read(key)
        assert torch.equal(weight.dequantize(), wanted[key]), key
        assert weight.scheme.packed_bytes(*weight.shape) <= scheme.packed_bytes(*weight.shape)


@pytest.mark.parametrize(("family", "name"), PAIRS)
def test_families_answer_as_their_twins(family, name, tmp_path):
    """One expert stays plain, as it does where calibration never reached it."""
    family = pack(family)
    quantised, twin = write_pair(family, tmp_path, QUANTISERS[name], lambda key: ".experts.1." not in key)
    with family.llm(twin) as llm:
        wanted, whole = scores(llm, family), llm.memory_plan.weight_bytes
    for kernels in BACK_ENDS if THOROUGH else ["auto"]:
        with family.llm(quantised, kernels=kernels) as llm:
            np.testing.assert_allclose(scores(llm, family), wanted, atol=TOLERANCE)
            assert llm.memory_plan.weight_bytes < whole


@pytest.mark.parametrize("size", [1, 2] if THOROUGH else [1])
def test_an_adapter_acts_on_quantised_weights(size, tmp_path):
    quantised, twin = write_pair(QWEN, tmp_path, QUANTISERS["gptq-scattered"], in_the_decoder)
    weights = {name: tensor.clone() for name, tensor in load_file(twin / "model.safetensors").items()}
    tensors = low_rank_everywhere({name: tensor for name, tensor in weights.items() if "mlp" in name})
    saved_whole = "model.layers.0.self_attn.k_proj.weight"  # between two that stay quantised
    adapter = save_adapter(tmp_path / "adapter", tensors | {saved_whole: weights[saved_whole].mul_(1.5)})
    changed(twin, lambda tensors: tensors.update(weights))
    with QWEN.llm(quantised, tensor_parallel_size=size, enable_lora=True) as llm, QWEN.llm(twin) as merged:
        np.testing.assert_allclose(scores(llm, QWEN, adapter), scores(merged, QWEN), atol=TOLERANCE)


@pytest.mark.parametrize(("family", "name"), [*PAIRS[:3], ("qwen3.5-moe", "packed")])
def test_each_rank_holds_its_cut_of_the_same_values_within_the_plan(family, name, tmp_path):
    blueprints = [configure(EngineArgs(str(f))).blueprint for f in write_pair(pack(family), tmp_path, QUANTISERS[name])]
    quantised, twin = (blueprint.tensors for blueprint in blueprints)
    for rank in range(2):
        shard = blueprints[0].shard(rank, 2)
        for key, shape in blueprints[0].decoder.shapes.items():
            if scheme := quantised.scheme(key):
                weight = shard.read(quantised.read, key, shape)
                assert torch.equal(weight.dequantize(), shard.read(twin.read, key, shape)), key
                assert weight.scheme.packed_bytes(*weight.levels.shape) <= shard.quantized_bytes(
                    key, scheme, *weight.shape
                )


def test_transposed_experts_may_have_a_scale_for_each_output(tmp_path):
    quantiser = fp8(1, None, is_compressed=True)[0], fp8(None, 1, is_compressed=True)[1]
    folders = write_pair(pack("qwen3-vl-moe"), tmp_path, quantiser, lambda name: "experts" in name)
    quantised, twin = (configure(EngineArgs(str(folder))).blueprint for folder in folders)
    experts = {name: shape for name, shape in twin.shapes.items() if "experts" in name}
    assert experts
    for name, shape in experts.items():
        assert torch.equal(quantised.tensors.read(name, shape).dequantize(), twin.tensors.read(name, shape))


def test_our_own_rounding_leaves_a_checkpoints_integers_alone(tmp_path):
    quantised, _ = write_pair(QWEN, tmp_path, QUANTISERS["awq"], lambda name: "visual" not in name)
    text, sampling = {"prompt_token_ids": [3, 41, 295]}, SamplingParams(max_tokens=3, temperature=0, logprobs=1)
    engines = [QWEN.llm(quantised, quantization=value) for value in ("awq_marlin", "int4")]
    first, second = (llm.generate(text, sampling, use_tqdm=False)[0].outputs[0] for llm in engines)
    assert first.cumulative_logprob == pytest.approx(second.cumulative_logprob, abs=1e-4)
    assert engines[1].memory_plan.weight_bytes < engines[0].memory_plan.weight_bytes  # the tower is rounded


def test_the_plan_knows_the_size_with_the_weights_and_without(tmp_path, capsys):
    settings, write = awq()
    quantiser = settings | {"modules_to_not_convert": ["visual", "self_attn"]}, write
    quantised, twin = write_pair(QWEN, tmp_path, quantiser, lambda name: in_the_decoder(name) and "mlp" in name)
    stored = load_file(quantised / "model.safetensors")
    half_a_byte_more_for_a_zero = sum(tensor.nbytes for name, tensor in stored.items() if name.endswith("qzeros"))
    size = sum(tensor.nbytes for tensor in stored.values()) + half_a_byte_more_for_a_zero
    assert planned(quantised) == size < planned(twin)
    (quantised / "model.safetensors").unlink()
    assert main(["inspect", str(quantised), "--dtype", "float32"]) == 0
    report = capsys.readouterr().out
    assert "with awq weights" in report and "an estimate" in report
    with QWEN.llm(quantised, load_format="dummy", hf_overrides={"dtype": "float32"}) as llm:
        assert llm.memory_plan.weight_bytes == size
        assert np.isfinite(scores(llm, QWEN)).all()


def test_gptq_zeros_are_as_stored_whatever_the_settings_say(tmp_path):
    zeros = torch.tensor([[0, 15, 0, 0, 8, 1, 15, 0]])

    def change(tensors):
        tensors[f"{DOWN}.qzeros"][0, 0] = packed(zeros, 4)[0, 0] - 0x11111111

    quantised, _ = write_pair(QWEN, tmp_path, gptq(sym=True), in_the_decoder)
    assert tensors_of(changed(quantised, change)).read(f"{DOWN}.weight").zeros[:8, 0].tolist() == zeros[0].tolist()


def test_a_quantisers_bias_of_zeros_is_passed_over_but_no_other(tmp_path):
    quantised, _ = write_pair(QWEN, tmp_path, gptq(), in_the_decoder)
    size, bias = planned(quantised), torch.zeros(tensors_of(quantised).shapes[f"{DOWN}.weight"][0])
    assert planned(changed(quantised, lambda tensors: tensors.update({f"{DOWN}.bias": bias}))) == size
    with pytest.raises(CheckpointError, match=f"unexpected: {DOWN}.bias"):
        planned(changed(quantised, lambda tensors: tensors.update({f"{DOWN}.bias": bias + 1})))


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("awq", "qzeros", None, f"lacks {DOWN}.qzeros"),
        ("awq", "scales", lambda scales: scales[:, :-1], f"{DOWN}.scales as"),
        ("gptq", "qzeros", lambda zeros: zeros[:, ::2], "has 2 bits"),
        ("gptq", "g_idx", torch.zeros_like, "g_idx whose groups"),
        ("gptq-scattered", "g_idx", None, f"lacks {DOWN}.g_idx"),
        ("packed-scattered", "weight_zero_point", None, "lacks .*zero_point"),
        ("fp8-block", "weight", lambda weight: weight.to(torch.float8_e5m2), "F8_E5M2"),
        ("fp8-block", "weight_scale_inv", None, f"floats: {DOWN}.weight"),
        ("fp8-block", "weight_scale_inv", lambda scales: scales.repeat(1, 2), "fits no one size"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(name, tensor, change, message, tmp_path):
    def apply(tensors):
        before = tensors.pop(f"{DOWN}.{tensor}")
        tensors.update({f"{DOWN}.{tensor}": change(before)} if change else {})

    quantised, _ = write_pair(QWEN, tmp_path, QUANTISERS[name], lambda name: DOWN in name)
    with pytest.raises(CheckpointError, match=message):
        QWEN.llm(changed(quantised, apply))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "with bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        ({"quant_method": "awq", "version": "gemv"}, "version='gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "bits=3"),
        ({"quant_method": "gptq", "group_size": 8}, "group_size=8"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        ({"quant_method": "gptq", "dynamic": ["x"]}, "malformed"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt='e5m2'"),
        (compressed_settings("nvfp4-pack-quantized", {}), "format='nvfp4-pack-quantized'"),
        (compressed_settings("float-quantized", {"type": "float", "num_bits": 4}), "num_bits=4"),
        (compressed()[0] | {"transform_config": {"config_groups": {"R4": {}}}}, "transform_config=.*R4"),
        (compressed()[0] | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_other_schemes_are_refused_before_weights_are_sought(settings, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "any", "quantization_config": settings}))
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path)


def test_settings_that_are_not_applied_are_named(caplog):
    settings = compressed()[0] | {"kv_cache_scheme": {"num_bits": 8}, "novelty": 1}
    settings["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8}
    planned(QWEN.model, hf_overrides={"quantization_config": settings}, quantization="compressed-tensors")
    assert all(key in caplog.text for key in ("kv_cache_scheme", "novelty", "input_activations"))


@pytest.mark.parametrize(
    ("settings", "value", "message"),
    [(None, "fp8", "not quantised.*int8"), (awq()[0], "gptq_marlin", "with awq")],
)
def test_a_value_of_quantization_that_contradicts_the_files_is_refused(settings, value, message):
    with pytest.raises(InputError, match=message):
        LLM(QWEN.model, hf_overrides={"quantization_config": settings}, quantization=value)


@pytest.mark.skipif(not THOROUGH, reason="set OMNIZOO_TEST_ALL_CASES=1")
@pytest.mark.parametrize("option", ['kernels="reference"', 'kernels="cpu"', "tensor_parallel_size=2"])
def test_the_real_tools_checkpoints(option):
    if not (check := PUBLISHED.parent / "quantised/check.py").exists():
        pytest.skip("The real tools' checkpoints are not here.")
    names = ["awq", "gptq", "ct-w4a16", "ct-w4a16-asym", "ct-fp8-channel", "fp8-block"]
    subprocess.run([sys.executable, check, *names, "--option", option], check=True)
