"""Experts against transformers and PEFT: layouts on disk, adapters, ranks, quantisation and memory."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from conformance import BACK_ENDS
from omnizoo import LLM, CheckpointError, EngineArgs, InputError, LoRARequest, SamplingParams
from omnizoo.checkpoint import TensorFiles
from omnizoo.plugin import DecoderSpec, Experts, GatedDeltaNet, register_plugin
from omnizoo.startup.config import configure

from . import mixtures
from .test_decoder_module import GREEDY, PROMPTS, VOCABULARY, assert_matches, generate, scores

HIDDEN, EXPERTS = 32, 5
OPTIONS = {"dtype": "float32", "max_num_batched_tokens": 29, "enable_lora": True}
BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.fixture(scope="module", autouse=True)
def plugin():
    register_plugin("mixtures", mixtures)
    yield
    register_plugin("mixtures", None)


def random_model(width, **changes):
    from transformers import Qwen2MoeConfig, Qwen2MoeForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": 40, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 96}
    sizes |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 21}
    config = Qwen2MoeConfig(**sizes, moe_intermediate_size=width, mlp_only_layers=[3], dtype="float32", **changes)
    model = Qwen2MoeForCausalLM(config)
    for name, parameter in model.requires_grad_(False).named_parameters():
        parameter.normal_(float(name.endswith("norm.weight")), 0.2)
    return model.eval()


def save(model, folder, change=lambda tensors: None):
    """Layer 0 is fused, layer 1 fused and transposed, and layer 2 has its experts one by one."""
    tensors = dict(model.state_dict())
    for name in BOTH:
        tensors[f"model.layers.1.{name}"] = tensors[f"model.layers.1.{name}"].mT
    gate_up, down = (tensors.pop(f"model.layers.2.{name}") for name in BOTH)
    for index in range(EXPERTS):
        own = zip(("gate", "up", "down"), (*gate_up[index].chunk(2), down[index]), strict=True)
        tensors |= {f"model.layers.2.mlp.experts.{index}.{name}_proj.weight": weight for name, weight in own}
    change(tensors)
    model.config.save_pretrained(folder)
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, folder / "model.safetensors")
    Tokenizer(WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")).save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def oracle():
    return random_model(HIDDEN // 2, norm_topk_prob=True)  # gate_up_proj is square


@pytest.fixture(scope="module")
def folder(oracle, tmp_path_factory):
    return save(oracle, tmp_path_factory.mktemp("mixture"))


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, **OPTIONS)


def by_peft(oracle, folder, **config):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    model = get_peft_model(copy.deepcopy(oracle), LoraConfig(r=3, lora_alpha=5, **config))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.requires_grad_(False).normal_(0, 0.15)
    model.save_pretrained(folder)
    return model.eval()


def by_hand(oracle, folder, tensors, deltas, **config):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": 3, "lora_alpha": 6, **config}))
    save_file({f"base_model.model.{name}": t for name, t in tensors.items()}, folder / "adapter_model.safetensors")
    merged = copy.deepcopy(oracle)
    for name, delta in deltas.items():
        merged.get_parameter(name).add_(2 * delta)
    return merged


def one_by_one(oracle, folder):
    """As PEFT writes for transformers 4, where each expert is a module. Some experts have no update."""
    tensors, deltas = {}, {}
    for name in BOTH:
        deltas[f"model.layers.0.{name}"] = torch.zeros_like(oracle.get_parameter(f"model.layers.0.{name}"))
    gate_up, down = deltas.values()
    for index in (0, 2, 3):
        for name, delta in zip(("gate", "up", "down"), (*gate_up[index].chunk(2), down[index]), strict=True):
            a, b = torch.randn(3, delta.shape[1]) * 0.15, torch.randn(len(delta), 3) * 0.15
            module = f"model.layers.0.mlp.experts.{index}.{name}_proj"
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            delta += b @ a
    return by_hand(oracle, folder, tensors, deltas)


def transposed(oracle, folder, names=BOTH):
    """As earlier releases of PEFT write, which take a fused tensor for `[experts, inputs, outputs]`."""
    tensors, deltas = {}, {}
    for name, wrapper in zip(names, (".base_layer", "")[-len(names) :], strict=True):
        _, rows, columns = oracle.get_parameter(f"model.layers.1.{name}").shape
        a, b = torch.randn(EXPERTS, 3, rows) * 0.15, torch.randn(columns, 3, EXPERTS) * 0.15
        module = f"model.layers.1.mlp.experts{wrapper}"
        tensors |= {f"{module}.lora_A.weight": a.flatten(0, 1), f"{module}.lora_B.weight": b.flatten(1)}
        deltas[f"model.layers.1.{name}"] = torch.einsum("eri,ore->eio", a, b)
    return by_hand(oracle, folder, tensors, deltas, target_parameters=names)


@pytest.fixture(scope="module")
def adapters(oracle, tmp_path_factory):
    """Each request with its oracle."""
    root = tmp_path_factory.mktemp("adapters")
    models = {
        "fused": by_peft(
            oracle,
            root / "fused",
            target_modules=["o_proj", "shared_expert_gate"],
            target_parameters=[*BOTH, "mlp.gate.weight"],
            rank_pattern={"experts.down_proj": 2},
            alpha_pattern={"gate_up_proj": 9, "gate.weight": 2},
        ),
        "all-linear": by_peft(oracle, root / "all-linear", target_modules="all-linear"),
        "whole": by_peft(oracle, root / "whole", target_modules=["q_proj"], modules_to_save=["1.mlp.experts"]),
        "one-by-one": one_by_one(oracle, root / "one-by-one"),
        "transposed": transposed(oracle, root / "transposed"),
    }
    return [(LoRARequest(name, number, root / name), model) for number, (name, model) in enumerate(models.items(), 1)]


def assert_adapters_match(llm, oracle, adapters):
    requests, models = zip((None, oracle), *adapters, strict=True)
    prompts = [{"prompt_token_ids": PROMPTS[1]}] * len(requests)
    outputs = llm.generate(prompts, GREEDY, lora_request=list(requests), use_tqdm=False)
    for model, output in zip(models, outputs, strict=True):
        assert_matches(model, [output])
        assert not output.warnings
    assert len({output.outputs[0].cumulative_logprob for output in outputs}) == len(outputs)
    return outputs


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_every_layout_matches_transformers(oracle, folder, kernels):
    assert_matches(oracle, generate(LLM(folder, kernels=kernels, **OPTIONS)))


def test_experts_of_several_types_in_one_layer(oracle, tmp_path):
    name, model = "model.layers.2.mlp.experts.1.down_proj.weight", copy.deepcopy(oracle)
    weight = model.model.layers[2].mlp.experts.down_proj[1]
    weight.copy_(weight.bfloat16())
    save(model, tmp_path, lambda tensors: tensors.update({name: weight.bfloat16()}))
    assert_matches(model, generate(LLM(tmp_path, **OPTIONS)))


def test_square_down_projections_and_shares_that_are_not_rescaled(tmp_path):
    model = random_model(HIDDEN, norm_topk_prob=False)
    assert_matches(model, generate(LLM(save(model, tmp_path), **OPTIONS)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("model.layers.0.mlp.experts.down_proj"), "missing: model.layers.0.mlp.experts.down_proj\n"),
        (lambda t: t.pop("model.layers.2.mlp.experts.4.up_proj.weight"), "missing: model.layers.2.mlp.experts.4.up"),
        (
            lambda t: t.update({(name := "model.layers.1.mlp.experts.down_proj"): t[name][1:]}),
            "model.layers.1.mlp.experts.down_proj is [4, 16, 32], expected [5, ",
        ),
        (
            lambda t: t.update({"model.layers.0.mlp.experts.0.up_proj.weight": torch.zeros(16, HIDDEN)}),
            "unexpected: model.layers.0.mlp.experts.0.up_proj.weight",
        ),
    ],
)
def test_experts_that_fit_no_layout_are_named(oracle, tmp_path, change, message):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        LLM(save(oracle, tmp_path, change))


def test_no_more_than_one_expert_is_read_at_a_time(folder, monkeypatch):
    sizes, read = [], TensorFiles.read

    def noting(self, name, *index):
        tensor = read(self, name, *index)
        sizes.extend([tensor.numel()] * (".experts." in name))
        return tensor

    monkeypatch.setattr(TensorFiles, "read", noting)
    LLM(folder, dtype="bfloat16")
    assert sizes == [HIDDEN * HIDDEN // 2] * 3 * EXPERTS * 3


def test_adapters_share_a_step_with_the_base_and_do_not_depend_on_it(llm, oracle, adapters):
    together = assert_adapters_match(llm, oracle, adapters)
    for request, output in zip([None, *(request for request, _ in adapters)], together, strict=True):
        (alone,) = llm.generate({"prompt_token_ids": PROMPTS[1]}, GREEDY, lora_request=request, use_tqdm=False)
        assert alone.outputs[0].cumulative_logprob == output.outputs[0].cumulative_logprob


def test_two_ranks_sum_once_for_each_block(oracle, folder, adapters, monkeypatch):
    from omnizoo.parallel.collectives import Collectives

    with LLM(folder, tensor_parallel_size=2, **OPTIONS) as llm:
        assert_adapters_match(llm, oracle, adapters)
        sums, sum_ = [], Collectives.sum_
        monkeypatch.setattr(Collectives, "sum_", lambda self, x: sums.append(x.shape) or sum_(self, x))
        llm.generate({"prompt_token_ids": PROMPTS[1]}, SamplingParams(max_tokens=1), use_tqdm=False)
        assert sum(shape[-1] == HIDDEN for shape in sums) == 1 + 2 * 4  # the embedding too


def test_updates_that_cannot_be_placed_are_refused(llm, oracle, tmp_path):
    def ask(name):
        llm.generate("w1", GREEDY, lora_request=LoRARequest(name, 9, tmp_path / name), use_tqdm=False)

    transposed(oracle, tmp_path / "square", BOTH[:1])
    with pytest.raises(InputError, match=r"model\.layers\.1\.mlp\.experts are square"):
        ask("square")
    transposed(random_model(12), tmp_path / "other")
    with pytest.raises(InputError, match="have other sizes"):
        ask("other")
    by_hand(oracle, tmp_path / "bias", {}, {}, target_parameters=["q_proj.bias"])
    with pytest.raises(InputError, match=r"sets target_parameters to \['q_proj\.bias'\]"):
        ask("bias")


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantised_answers_follow_their_own_model(oracle, folder, adapters, quantization):
    """Rounding moves the scores far less than the adapter does, with it and without."""
    llm, (adapter, adapted) = LLM(folder, quantization=quantization, **OPTIONS), adapters[0]
    for request, models in ((None, (oracle, adapted)), (adapter, (adapted, oracle))):
        (output,) = llm.generate({"prompt_token_ids": PROMPTS[3]}, GREEDY, lora_request=request, use_tqdm=False)
        own, other = (torch.sub(*scores(model, output)[:2]).abs().median() for model in models)
        assert 0 < own < other / 2


def test_the_plan_counts_every_expert_with_or_without_weights(oracle, folder, tmp_path):
    oracle.config.save_pretrained(tmp_path)
    for model in (folder, tmp_path):
        plan = configure(EngineArgs(model=str(model), dtype="float32"), needs_weights=False).plan
        assert plan.weight_bytes == sum(t.nbytes for t in load_file(folder / "model.safetensors").values())


SIZES = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2}
SIZES |= {"max_position_embeddings": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
SIZES |= {f"linear_{key}": 2 for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
SIZES |= {"linear_conv_kernel_dim": 4}


def layers_from(**changes):
    return DecoderSpec.from_config(SIZES | changes, hybrid=True).layers


def test_layers_follow_the_config():
    layers = layers_from(full_attention_interval=2, decoder_sparse_step=2, mlp_only_layers=[3], intermediate_size=8)
    assert [isinstance(mixer, GatedDeltaNet) for mixer, _ in layers] == [True, False, True, False]
    assert [isinstance(part, Experts) for _, part in layers] == [False, True, False, False]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": ["full_attention", "chunked_attention"] * 2}, "'chunked_attention' are not supported"),
        ({"layer_types": ["full_attention"]}, "layer_types lists 1"),
        ({"mlp_only_layers": [2]}, "needs an intermediate_size"),
        ({"num_experts": 5}, "num_experts and num_local_experts differ"),
        ({"num_experts_per_tok": 5}, "cannot take 5 of 4"),
    ],
)
def test_configs_that_cannot_work_are_refused(changes, message):
    with pytest.raises(CheckpointError, match=message):
        layers_from(**changes)
