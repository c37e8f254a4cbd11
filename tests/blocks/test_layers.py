"""Layers that differ, against transformers' modules, and what a back end is offered to fuse."""

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from conformance import pack
from omnizoo import LLM
from omnizoo.plugin import Attention, PluginInfo, ReferenceKernels, hookimpl, register_plugin

from . import uneven
from .test_decoder_module import VOCABULARY, assert_matches, generate


class NoAttention(torch.nn.Module):
    def forward(self, hidden_states, **_):
        return torch.zeros_like(hidden_states), None


@pytest.fixture(scope="module")
def oracle():
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "head_dim": uneven.HEAD_SIZE, "num_hidden_layers": 3}
    sizes |= {"max_position_embeddings": 96, "use_cache": False, "attn_implementation": "sdpa"}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, intermediate_size=8, is_uneven=True))
    for index, (heads, kv_heads, width, activation, eps) in enumerate(uneven.LAYERS):
        own = {"num_attention_heads": heads or 1, "num_key_value_heads": kv_heads or 1, "intermediate_size": width}
        layer = LlamaDecoderLayer(LlamaConfig(**sizes, **own, hidden_act=activation, rms_norm_eps=eps), index)
        if not heads:
            layer.self_attn, layer.input_layernorm = NoAttention(), torch.nn.Identity()
        model.model.layers[index] = layer
    for name, parameter in model.requires_grad_(False).named_parameters():
        parameter.normal_(float(name.endswith("norm.weight")), 0.2)
    return model.eval()


@pytest.fixture(scope="module")
def folder(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uneven")
    oracle.config.save_pretrained(folder)
    save_file(oracle.state_dict(), folder / "model.safetensors")
    Tokenizer(WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")).save(str(folder / "tokenizer.json"))
    register_plugin("uneven", uneven)
    yield folder
    register_plugin("uneven", None)


@pytest.mark.parametrize(
    "options", [{"kernels": "cpu"}, {"kernels": "reference"}, {"tensor_parallel_size": 2}], ids=str
)
def test_each_layer_has_its_own_sizes(oracle, folder, options):
    with LLM(folder, dtype="float32", max_num_batched_tokens=13, **options) as llm:
        assert_matches(oracle, generate(llm))


def test_a_subclass_of_a_block_is_not_fused_as_its_parent(folder, monkeypatch):
    class Deaf(Attention):
        def branch(self, *arguments):
            return super().branch(*arguments) * 0

    def tokens(kernels):
        return [output.outputs[0].token_ids for output in generate(LLM(folder, dtype="float32", kernels=kernels))]

    usual = tokens("cpu")
    monkeypatch.setattr(uneven, "Attention", Deaf)
    assert tokens("cpu") == tokens("reference") != usual


def test_the_plan_counts_the_cache_by_layer(oracle, folder):
    plan = LLM(folder, dtype="float32").memory_plan
    assert plan.kv_cache_bytes == plan.kv_cache_tokens * 2 * (2 + 1) * uneven.HEAD_SIZE * 4
    assert plan.weight_bytes >= 4 * oracle.num_parameters()


class Dense(ReferenceKernels):
    """As written for contract 1.0, which had only dense layers that are all alike."""

    num_steps = 0

    def fuse_decoder(self, weights):
        def project(x, projection):
            return self.linear(x, projection.matrix, projection.bias)

        def step(x, rotation, batch, cache, output_rows):
            self.num_steps += 1
            counts, eps = [weights.num_heads, weights.num_kv_heads, weights.num_kv_heads], weights.norm_eps
            for layer, pages in zip(weights.layers, cache.unbind(), strict=True):
                heads = project(self.rms_norm(x, layer.attention_norm, eps), layer.qkv).view(len(x), sum(counts), -1)
                self.rotate_(heads[:, : sum(counts[:2])], rotation)
                x = x + project(self.paged_attention(*heads.split(counts, 1), batch, pages), layer.output)
                gate_up = project(self.rms_norm(x, layer.mlp_norm, eps), layer.gate_up)
                x = x + project(self.gated_activation(gate_up, weights.activation), layer.down)
            hidden = self.rms_norm(x[output_rows], weights.final_norm, eps)
            return hidden, project(hidden, weights.head)

        return step


def started_on(kernels, model):
    class Plugin:
        @hookimpl
        def omnizoo_plugin(self):
            return PluginInfo(contract=(1, 0))

        @hookimpl
        def omnizoo_kernels(self, request):
            return kernels

    register_plugin("own", Plugin())
    try:
        return LLM(model, dtype="float32", kernels="own")
    finally:
        register_plugin("own", None)


def test_a_back_end_of_the_first_contract_fuses_dense_layers_and_is_spared_others(oracle, folder):
    assert_matches(oracle, generate(started_on(kernels := Dense(), folder)))
    assert kernels.num_steps == 0
    case = pack("qwen2-vl").cases["one-image"]
    case.check(case.run(started_on(kernels, pack("qwen2-vl").model)))
    assert kernels.num_steps > 0


@pytest.mark.parametrize(
    ("fusable", "offered"),
    [
        ({"attention": ("head_norms", "scale"), "gated_mlp": ("scale",)}, ["qwen2-vl", "qwen3-vl", "minicpm-v-2.0"]),
        ({"attention": ("head_norms",), "gated_mlp": ()}, ["qwen2-vl", "qwen3-vl"]),
        ({"attention": (), "gated_mlp": ()}, ["qwen2-vl"]),
        ({"attention": ("head_norms", "scale")}, []),
    ],
)
def test_a_back_end_is_offered_only_what_it_declares(fusable, offered):
    found = []
    for name in ("qwen2-vl", "qwen3-vl", "minicpm-v-2.0"):
        kernels = ReferenceKernels()
        kernels.fusable, kernels.fuse_blocks = fusable, lambda blocks, head, name=name: found.append(name)
        started_on(kernels, pack(name).model)
    assert found == offered
