"""Rounded weights in every family: near to the exact ones, whatever the batch, and with adapters."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from conformance import pack
from omnizoo import LLM, EngineArgs, InputError, SamplingParams
from omnizoo.model.loading.formats import Formats
from omnizoo.startup.config import configure

from .support import cheapest_with_each_kind
from .test_adapters import every_tensor_saved_whole, low_rank_everywhere, save_adapter

OPTIONS = {"enable_lora": True, "max_num_batched_tokens": 512, "max_logprobs": -1, "enable_prefix_caching": False}


@pytest.fixture(scope="module", params=["int8", "int4"])
def quantization(request):
    return request.param


@pytest.fixture(scope="module")
def exact(family):
    return family.llm(**OPTIONS)


@pytest.fixture(scope="module")
def rounded(family, quantization):
    return family.llm(quantization=quantization, **OPTIONS)


def scores(llm, family, adapter=None):
    """The first token's centred logprobs, for a prompt with each kind of media."""
    prompts = [case.prompt for case in cheapest_with_each_kind(family).values()]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=1, logprobs=-1), lora_request=adapter, use_tqdm=False)
    rows = np.array([[entry.logprob for _, entry in sorted(out.outputs[0].logprobs[0].items())] for out in outputs])
    return rows - rows.mean(axis=1, keepdims=True)


def distance(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def with_rounded_weights(family, folder):
    """In float32, but each row of each matrix has only 255 levels."""
    weights = {name: tensor.float() for name, tensor in load_file(family.model / "model.safetensors").items()}
    for matrix in (tensor for tensor in weights.values() if tensor.ndim == 2):
        step = matrix.abs().amax(dim=1, keepdim=True) / 127
        matrix.div_(step).round_().mul_(step)
    save_file(weights, family.copy(folder) / "model.safetensors")
    return family.llm(folder, **OPTIONS)


def test_it_is_near_to_float32_in_less_memory(family, exact, rounded, quantization, tmp_path):
    least, most = {"int8": (1e-3, 0.1), "int4": (0.04, 0.6)}[quantization]
    wanted = scores(exact, family)
    if quantization == "int8" and (exact.memory_plan.state_bytes or family is pack("gemma4-e")):
        # Random delta nets magnify any error, as do unscaled scores. Rounding the activations should add about as much
        # as the weights do.
        most = 2 * distance(scores(with_rounded_weights(family, tmp_path), family), wanted)
    assert least < distance(scores(rounded, family), wanted) < most
    assert rounded.memory_plan.weight_bytes < exact.memory_plan.weight_bytes


def test_batch_mates_and_chunks_change_nothing(family, rounded, quantization):
    cases = list(cheapest_with_each_kind(family).values()) * 2
    chunked = family.llm(quantization=quantization, enable_prefix_caching=False)
    together = chunked.generate([case.prompt for case in cases], [case.sampling for case in cases], use_tqdm=False)
    for case, output in zip(cases[: len(cases) // 2], together[len(cases) // 2 :], strict=True):
        got, wanted = output.outputs[0], case.run(rounded).outputs[0]
        assert got.token_ids == wanted.token_ids
        assert got.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=2e-3)


@pytest.mark.parametrize("change", [low_rank_everywhere, every_tensor_saved_whole])
def test_an_adapter_acts_as_on_exact_weights(family, exact, rounded, quantization, tmp_path, change):
    torch.manual_seed(0)
    weights = {name: tensor.float() for name, tensor in load_file(family.model / "model.safetensors").items()}
    adapter = save_adapter(tmp_path / "adapter", change(weights))
    got, wanted = scores(rounded, family, adapter), scores(exact, family, adapter)
    share_of_its_effect = {"int8": 0.25, "int4": 1}[quantization]
    assert distance(got, wanted) < share_of_its_effect * distance(scores(rounded, family), wanted)


def test_a_module_saved_whole_is_rounded_like_the_checkpoints_own(quantization, tmp_path):
    family = pack("phi3.5-vision")
    weights = every_tensor_saved_whole(load_file(family.model / "model.safetensors"))
    save_file(weights, family.copy(tmp_path / "merged") / "model.safetensors")
    base, merged = (family.llm(model, quantization=quantization, **OPTIONS) for model in (None, tmp_path / "merged"))
    adapter = save_adapter(tmp_path / "adapter", weights)
    assert distance(scores(base, family, adapter), scores(merged, family)) < 1e-3


def test_other_methods_are_refused_with_ours():
    with pytest.raises(InputError, match=r"int8.*int4.*not .bitsandbytes"):
        LLM("any", quantization="bitsandbytes")


def test_pixels_are_not_rounded(family):
    """A patch's brightness would round its detail away, so the matrix that reads it stays plain."""
    config = configure(EngineArgs(str(family.model)), needs_weights=False)
    if tower := config.blueprint.encoders.get("image"):
        readers = [spec for spec in tower.matrices if "patch" in spec.shapes[0][0]]
        assert Formats(config.family.decoder, None, "int8").quantization_of(readers[0]) is None
