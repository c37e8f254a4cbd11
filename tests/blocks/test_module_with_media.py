"""Qwen2-VL and Qwen3-VL with their decoders written as a module still give their authors' outputs."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

import omnizoo_qwen2_vl
import omnizoo_qwen3_vl
from conformance import BACK_ENDS, pack
from omnizoo.layers import MLP, Linear, RMSNorm
from omnizoo.lora.request import LoRARequest
from omnizoo.plugin import Rotation, hookimpl, register_plugin

QWEN, DEEP = pack("qwen2-vl"), pack("qwen3-vl")


class Layer:
    def __init__(self, spec, weights):
        hidden, keys = spec.hidden_size, spec.num_kv_heads * spec.head_size
        widths = {"q": spec.num_heads * spec.head_size, "k": keys, "v": keys}
        self.attention_norm = RMSNorm(weights / "input_layernorm", hidden, spec.norm_eps)
        self.qkv = [Linear(weights / f"self_attn.{n}_proj", hidden, w, bias=spec.qkv_bias) for n, w in widths.items()]
        names = [f"self_attn.{name}_norm" for name in "qk" if spec.qk_norm]
        self.head_norms = [RMSNorm(weights / name, spec.head_size, spec.norm_eps) for name in names]
        self.output = Linear(weights / "self_attn.o_proj", widths["q"], hidden, bias=False)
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
            for heads, norm in zip((queries, keys), layer.head_norms, strict=False):
                heads[:] = norm(heads.flatten(0, 1)).view_as(heads)
            self.kernels.rotate_(queries, step.rotation)
            self.kernels.rotate_(keys, Rotation(cos=angles.cos(), sin=angles.sin()))
            x = layer.output(step.attend(index, queries, keys, values), residual=x)
            x = layer.mlp(layer.mlp_norm(x), residual=x)
            if index < self.spec.feature_levels:
                x += step.features(index + 1)
        return x

    def logits(self, x):
        return self.head(self.norm(x))


@pytest.fixture
def offer():
    def offer(plugin, **changes):
        """Only the module is told of the changes."""

        @hookimpl
        def omnizoo_family(checkpoint):
            family = plugin.omnizoo_family(checkpoint)
            return replace(family, decoder_module=partial(Module, replace(family.decoder, **changes)))

        hooks = type("Hooks", (), {"omnizoo_family": staticmethod(omnizoo_family)})()
        hooks.omnizoo_plugin = plugin.omnizoo_plugin
        register_plugin("own", hooks)

    yield offer
    register_plugin("own", None)


def check_together(own_pack, names, adapters=None, **options):
    cases = [own_pack.cases[name] for name in names]
    outputs = own_pack.llm(plugin="own", **options).generate(
        [case.prompt for case in cases],
        [case.sampling for case in cases],
        lora_request=adapters or [case.lora_request for case in cases],
        use_tqdm=False,
    )
    for case, output in zip(cases, outputs, strict=True):
        case.check(output)


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_media_and_several_adapters_share_a_batch(offer, kernels):
    offer(omnizoo_qwen2_vl)
    check_together(QWEN, ("text-only", "lora", "one-image", "lora-rslora-patterns", "video-even"), kernels=kernels)


def test_feature_levels_reach_each_adapters_own_rows(offer, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    text = json.loads((DEEP.model / "config.json").read_text())["text_config"]
    name = "base_model.model.model.language_model.layers.0.mlp.up_proj"
    shapes = {"A": (1, text["hidden_size"]), "B": (text["intermediate_size"], 1)}
    idle = {f"{name}.lora_{half}.weight": torch.zeros(shape) for half, shape in shapes.items()}
    save_file(idle, tmp_path / "adapter_model.safetensors")
    offer(omnizoo_qwen3_vl)
    names = ("text-only", "one-image", "video-odd-frames", "one-image")
    check_together(DEEP, names, [None, None, *[LoRARequest("idle", 1, str(tmp_path))] * 2], enable_lora=True)


def test_a_module_that_leaves_out_a_level_is_told_so(offer):
    offer(omnizoo_qwen3_vl, feature_levels=1)
    with pytest.raises(Exception, match="did not take level 2 of the features"):
        DEEP.cases["text-only"].run(DEEP.llm(plugin="own"))
