"""What llama.cpp's converter does to the tensors."""

from collections.abc import Mapping
from functools import partial

import torch

from omnizoo.plugin import DecoderSpec, GgufMapping, GgufTensor, gguf_decoder, gguf_experts
from omnizoo_gemma.v4 import conformer, vision
from omnizoo_gemma.v4.decoder import BODY

_LAYER = {
    "layer_scalar": "layer_output_scale.weight",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
_QKV = {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"}
_VISION_LINEARS = {
    **_QKV,
    "self_attn.o_proj": "attn_out",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_VISION_NORMS = {
    "input_layernorm": "ln1",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_AUDIO_LINEARS = {
    **_QKV,
    "self_attn.post": "attn_out",
    "feed_forward1.ffw_layer_1": "ffn_up",
    "feed_forward1.ffw_layer_2": "ffn_down",
    "feed_forward2.ffw_layer_1": "ffn_up_1",
    "feed_forward2.ffw_layer_2": "ffn_down_1",
    "lconv1d.linear_start": "conv_pw1",
    "lconv1d.linear_end": "conv_pw2",
}
_AUDIO_OTHERS = {
    "self_attn.relative_k_proj": "attn_k_rel",
    "norm_pre_attn": "attn_pre_norm",
    "norm_post_attn": "attn_post_norm",
    "norm_out": "ln2",
    "feed_forward1.pre_layer_norm": "ffn_norm",
    "feed_forward1.post_layer_norm": "ffn_post_norm",
    "feed_forward2.pre_layer_norm": "ffn_norm_1",
    "feed_forward2.post_layer_norm": "ffn_post_norm_1",
    "lconv1d.pre_layer_norm": "conv_norm",
    "lconv1d.conv_norm": "norm_conv",
}
_STEM = {"layer{}.conv": "conv1d.{}", "layer{}.norm": "conv1d.{}.norm", "input_proj_linear": "input_projection"}
_RANGES = ("input_min", "input_max", "output_min", "output_max")


def gguf_mapping(decoder: DecoderSpec, expert_width: int) -> GgufMapping:
    layer = f"{decoder.names.layers}.{{}}"
    tensors = [
        *gguf_decoder(decoder),
        GgufTensor(decoder.names.embedding, "token_embd", num_rows=decoder.vocab_size),
        GgufTensor(f"{BODY}.embed_tokens_per_layer", "per_layer_token_embd"),
        GgufTensor(f"{BODY}.per_layer_model_projection", "per_layer_model_proj"),
        GgufTensor(f"{BODY}.per_layer_projection_norm", "per_layer_proj_norm"),
        *GgufTensor.under(layer, "blk.{}", _LAYER),
        *gguf_experts(f"{layer}.experts", expert_width),
        *_vision(),
        *_audio(),
    ]
    return GgufMapping(architectures=("gemma4",), tensors=tensors, unused=("rope_freqs.weight",))


def _vision() -> list[GgufTensor]:
    under, block = partial(GgufTensor.under, vision.TOWER, "v"), f"{vision.TOWER}.encoder.layers.{{}}"
    return [
        *under({"patch_embedder.input_proj": "patch_embd"}, undo=lambda weight: weight.movedim(1, -1).flatten(1)),
        *under({"patch_embedder.position_embedding_table": "position_embd.weight"}),
        *under({"std_bias": "std_bias", "std_scale": "std_scale"}),
        *GgufTensor.under(block, "v.blk.{}", _VISION_NORMS),
        *_clipped_linears(block, "v.blk.{}", _VISION_LINEARS),
        GgufTensor(f"{vision.EMBEDDER}.embedding_projection", "mm.input_projection"),
    ]


def _audio() -> list[GgufTensor]:
    block = f"{conformer.TOWER}.layers.{{}}"
    under = partial(GgufTensor.under, block, "a.blk.{}")
    return [
        *GgufTensor.under(f"{conformer.TOWER}.subsample_conv_projection", "a", _STEM),
        *under(_AUDIO_OTHERS),
        *under({"self_attn.per_dim_scale": "per_dim_scale.weight"}, undo=lambda softplus: softplus.expm1().log()),
        *under({"lconv1d.depthwise_conv1d": "conv_dw"}, undo=lambda taps: taps[:, None]),
        *_clipped_linears(block, "a.blk.{}", _AUDIO_LINEARS),
        GgufTensor(f"{conformer.TOWER}.output_proj", "a.pre_encode.out"),
        GgufTensor(f"{conformer.EMBEDDER}.embedding_projection", "mm.a.input_projection"),
    ]


def _clipped_linears(block: str, stored_block: str, names: Mapping[str, str]) -> list[GgufTensor]:
    linears = {f"{name}.linear": source for name, source in names.items()}
    ranges = {f"{name}.{end}": f"{source}.{end}" for name, source in names.items() for end in _RANGES}
    under = partial(GgufTensor.under, block, stored_block)
    return [*under(linears), *under(ranges, undo=torch.squeeze)]
