"""What llama.cpp's converter does to the tensors."""

from functools import partial

import torch

from omnizoo.plugin import DecoderSpec, GatedDeltaNet, GgufMapping, GgufTensor, gguf_blocks, gguf_decoder
from omnizoo_qwen3_5.encoder import BLOCK_NAMES

_TOWER = [
    *gguf_blocks("model.visual.blocks", BLOCK_NAMES),
    GgufTensor("model.visual.patch_embed.proj.weight", ("v.patch_embd.weight", "v.patch_embd.weight.1"), stack_axis=2),
    GgufTensor("model.visual.patch_embed.proj.bias", "v.patch_embd.bias"),
    *GgufTensor.under("model.visual", "v", {"pos_embed": "position_embd", "merger.norm": "post_ln"}),
    *GgufTensor.under("model.visual.merger", "mm", {"linear_fc1": "0", "linear_fc2": "2"}),
]


def gguf_mapping(decoder: DecoderSpec, num_draft_layers: int) -> GgufMapping:
    """The layers that predict further tokens follow the others."""
    layer = f"{decoder.names.layers}.{{}}"
    tensors = [
        *gguf_decoder(decoder, norm_shift=1),
        GgufTensor(f"{layer}.{decoder.names.mlp_norm}", "blk.{}.post_attention_norm", undo=lambda weight: weight - 1),
        *_TOWER,
    ]
    if net := next((mixer for mixer, *_ in decoder.expand_layers() if isinstance(mixer, GatedDeltaNet)), None):
        tensors += _delta_net(f"{layer}.{net.name}", net)
    unused = tuple(f"blk.{decoder.num_layers + index}.*" for index in range(num_draft_layers))
    return GgufMapping(architectures=("qwen35", "qwen35moe"), tensors=tensors, unused=unused)


def _delta_net(module: str, net: GatedDeltaNet) -> list[GgufTensor]:
    """The value heads of one key head lay together, and now take turns. Newer files also join pairs of inputs."""

    def by_head(size: int, start: int = 0) -> list[int]:
        places = torch.arange(net.num_value_heads * size).view(-1, net.num_key_heads, size)
        return (start + places.transpose(0, 1)).flatten().tolist()

    under, keys = partial(GgufTensor.under, module, "blk.{}"), 2 * net.num_key_heads * net.key_size
    channels = [*range(keys), *by_head(net.value_size, keys)]
    return [
        *under({"in_proj_qkv": "attn_qkv"}, rows=channels),
        *under({"in_proj_qkv": "attn_qkv_gate"}, rows=channels),
        *under({"in_proj_z": "attn_gate"}, rows=by_head(net.value_size)),
        *under({"in_proj_z": "attn_qkv_gate"}, rows=by_head(net.value_size, len(channels))),
        *under({"in_proj_b": "ssm_beta", "in_proj_a": "ssm_alpha", "dt_bias": "ssm_dt.bias"}, rows=by_head(1)),
        *under({"in_proj_b": "ssm_beta_alpha"}, rows=by_head(1)),
        *under({"in_proj_a": "ssm_beta_alpha"}, rows=by_head(1, net.num_value_heads)),
        *under({"A_log": "ssm_a"}, rows=by_head(1), undo=lambda rates: rates.neg().log()),
        *under({"conv1d": "ssm_conv1d"}, rows=channels, undo=lambda taps: taps[:, None]),
        *under({"norm": "ssm_norm"}),
        *under({"out_proj": "ssm_out"}, columns=by_head(net.value_size)),
    ]
