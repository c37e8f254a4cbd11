"""The parts of a `GgufMapping` that families share: GGUF's standard names for a decoder and a tower."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from omnizoo.blocks.experts import Experts
from omnizoo.checkpoint.gguf.checkpoint import GgufCheckpoint
from omnizoo.checkpoint.gguf.mapping import GgufTensor
from omnizoo.layers import BlockNames
from omnizoo.log import logger
from omnizoo.plugin.decoder import DecoderSpec
from omnizoo.plugin.family import Family
from omnizoo.types import CheckpointError

_QKV = ("attn_q", "attn_k", "attn_v")


def gguf_decoder(decoder: DecoderSpec, *, pairs_rotary_rows: bool = False, norm_shift: float = 0) -> list[GgufTensor]:
    """The embedding, the head, attention, and gated MLPs or `Experts`.

    With `pairs_rotary_rows`, the converter interleaved the two halves of each query and key head. `norm_shift` is what
    it added to the norms' weights.
    """
    names, layer = decoder.names, f"{decoder.names.layers}.{{}}"
    undo = partial(torch.sub, other=norm_shift) if norm_shift else None
    linears = dict(zip(names.qkv, _QKV if len(names.qkv) > 1 else ["attn_qkv"], strict=True))
    linears |= {names.output: "attn_output", **_mlp(names.gate_up), names.down: "ffn_down"}
    norms = {
        names.attention_norm: "attn_norm",
        names.query_norm: "attn_q_norm",
        names.key_norm: "attn_k_norm",
        names.attention_post_norm: "post_attention_norm",
        names.mlp_norm: "ffn_norm",
        names.mlp_post_norm: "post_ffw_norm",
    }
    tensors = [
        GgufTensor(names.embedding, "token_embd"),
        GgufTensor(names.final_norm, "output_norm", undo=undo),
        GgufTensor(names.head, "output"),
        *GgufTensor.under(layer, "blk.{}", linears),
        *GgufTensor.under(layer, "blk.{}", {name: source for name, source in norms.items() if name}, undo=undo),
    ]
    if pairs_rotary_rows:
        for name, num_heads in zip(names.qkv, (decoder.num_heads, decoder.num_kv_heads), strict=False):
            rows = torch.arange(num_heads * decoder.head_size).view(num_heads, -1, 2).mT.flatten().tolist()
            tensors += GgufTensor.under(layer, "blk.{}", {name: linears[name]}, rows=rows)
    blocks = (block for blocks in decoder.layers or () for block in blocks)
    if experts := next((block for block in blocks if isinstance(block, Experts)), None):
        mlp = f"{layer}.{experts.name}"
        shared = {f"shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")}
        tensors += gguf_experts(f"{mlp}.experts", experts.width)
        tensors += GgufTensor.under(mlp, "blk.{}", {"gate": "ffn_gate_inp", **shared})
        tensors.append(GgufTensor(f"{mlp}.shared_expert_gate", "blk.{}.ffn_gate_inp_shexp", undo=torch.atleast_2d))
    return tensors


def gguf_experts(module: str, width: int) -> list[GgufTensor]:
    """The experts under `module`, whose gates and values a file keeps apart or together."""
    under = partial(GgufTensor.under, f"{module}.{{expert}}", "blk.{}")
    return [
        *under({f"{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")}),
        *under({"gate_proj": "ffn_gate_up_exps"}, rows=range(width)),
        *under({"up_proj": "ffn_gate_up_exps"}, rows=range(width, 2 * width)),
    ]


def gguf_blocks(module: str, names: BlockNames) -> list[GgufTensor]:
    """A vision tower's `Block`s under `module`. A fused `qkv` may be stored whole or in three."""
    block = f"{module}.{{}}"
    sources = dict(zip(names.qkv, _QKV if len(names.qkv) > 1 else ["attn_qkv"], strict=True))
    sources |= {names.attention_norm: "ln1", names.output: "attn_out", names.mlp_norm: "ln2", names.down: "ffn_down"}
    tensors = GgufTensor.under(block, "v.blk.{}", sources | _mlp(names.up))
    if len(names.qkv) == 1:
        tensors.append(GgufTensor(f"{block}.{names.qkv[0]}", tuple(f"v.blk.{{}}.{part}" for part in _QKV)))
    return tensors


def fit_to_gguf(family: Family, checkpoint: GgufCheckpoint) -> Family:
    """Has the checkpoint adopt the family's mapping. Without an mmproj the family takes only text."""
    gguf, decoder = checkpoint.gguf, family.decoder
    if (mapping := family.gguf) is None:
        raise CheckpointError(f"{family.name} has no GGUF mapping yet. Give the original model instead of {gguf.name}.")
    if family.modalities and not gguf.mmproj:
        if not gguf.is_text_only:
            logger.warning("%s has no mmproj beside it, so it takes only text. Name one with mmproj=.", gguf.name)
        family = replace(family, modalities=())
    elif gguf.mmproj and gguf.is_mmproj_given and not family.modalities:
        raise CheckpointError(f"{family.name} takes only text. Leave mmproj out, or pass hf_config_path= too.")
    elif gguf.mmproj and family.modalities and not (gguf.is_mmproj_given or gguf.found.vouches_for(gguf.mmproj)):
        logger.warning("%s is used with %s, but may be another model's. Name one with mmproj=.", gguf.mmproj, gguf.name)
    sizes = {
        "block_count": decoder.num_layers,
        "embedding_length": decoder.hidden_size,
        "attention.head_count": decoder.num_heads,
    }
    checkpoint.adopt(mapping, sizes, has_encoders=bool(family.modalities))
    return family


def _mlp(modules: Sequence[str]) -> dict[str, str]:
    return dict(zip(modules, ("ffn_gate", "ffn_up")[-len(modules) :], strict=True))
