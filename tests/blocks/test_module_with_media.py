"""Qwen2-VL with its decoder written as a module still gives its authors' outputs, for media and adapters alike."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import omnizoo_qwen2_vl
from conformance import BACK_ENDS, pack
from omnizoo.layers import MLP, Linear, RMSNorm
from omnizoo.plugin import CheckpointError, Rotation, hookimpl, register_plugin

QWEN = pack("qwen2-vl")


class Layer:
    def __init__(self, spec, weights):
        hidden, keys = spec.hidden_size, spec.num_kv_heads * spec.head_size
        widths = {"q": hidden, "k": keys, "v": keys}
        self.attention_norm = RMSNorm(weights / "input_layernorm", hidden, spec.norm_eps)
        self.qkv = [Linear(weights / f"self_attn.{name}_proj", hidden, width) for name, width in widths.items()]
        self.output = Linear(weights / "self_attn.o_proj", hidden, hidden, bias=False)
        self.mlp_norm = RMSNorm(weights / "post_attention_layernorm", hidden, spec.norm_eps)
        self.mlp = MLP(
            weights, spec.names.gate_up, spec.names.down, (hidden, spec.mlp_size, hidden), "silu", bias=False
        )


class Module:
    def __init__(self, spec, weights):
        self.spec, self.kernels = spec, weights.kernels
        self.layers = [Layer(spec, weights / spec.names.layers / index) for index in range(spec.num_layers)]
        self.norm = RMSNorm(weights / spec.names.final_norm, spec.hidden_size, spec.norm_eps)
        self.head = Linear(weights / spec.names.head, spec.hidden_size, spec.vocab_size, bias=False)

    def __call__(self, x, step):
        # Keys turn by angles worked out here, so that `positions` is put to the test as well as `rotation`.
        angles = step.positions[:, self.spec.rotary.axes] * torch.tensor(self.spec.rotary.inverse_frequencies)
        for index, layer in enumerate(self.layers):
            y = layer.attention_norm(x)
            queries, keys, values = (linear(y).view(len(x), -1, self.spec.head_size) for linear in layer.qkv)
            self.kernels.rotate_(queries, step.rotation)
            self.kernels.rotate_(keys, Rotation(cos=angles.cos(), sin=angles.sin()))
            x = layer.output(step.attend(index, queries, keys, values), residual=x)
            x = layer.mlp(layer.mlp_norm(x), residual=x)
        return x

    def logits(self, x):
        return self.head(self.norm(x))


@pytest.fixture
def offer():
    def offer(**changes):
        @hookimpl
        def omnizoo_family(checkpoint):
            family = omnizoo_qwen2_vl.omnizoo_family(checkpoint)
            spec = replace(family.decoder, **changes)
            return replace(family, decoder=spec, decoder_module=partial(Module, spec))

        hooks = type("Hooks", (), {"omnizoo_family": staticmethod(omnizoo_family)})()
        hooks.omnizoo_plugin = omnizoo_qwen2_vl.omnizoo_plugin
        register_plugin("own", hooks)

    yield offer
    register_plugin("own", None)


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_media_and_several_adapters_share_a_batch(offer, kernels):
    offer()
    cases = [QWEN.cases[name] for name in ("text-only", "lora", "one-image", "lora-rslora-patterns", "video-even")]
    outputs = QWEN.llm(plugin="own", kernels=kernels).generate(
        [case.prompt for case in cases],
        [case.sampling for case in cases],
        lora_request=[case.lora_request for case in cases],
        use_tqdm=False,
    )
    for case, output in zip(cases, outputs, strict=True):
        case.check(output)


def test_feature_levels_are_refused(offer):
    offer(feature_levels=1)
    with pytest.raises(CheckpointError, match="cannot take feature_levels"):
        QWEN.llm(plugin="own")
