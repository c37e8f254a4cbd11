"""The vision tower, and the merger that makes a token of each square of patches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from einops import rearrange
from torch import Tensor

from omnizoo.layers import (
    MLP,
    BlockNames,
    BlockSpec,
    LayerNorm,
    Linear,
    RMSNorm,
    RotaryTower,
    RotaryTowerSpec,
    Weights,
    activation_named,
)
from omnizoo.plugin import Encoder, Piece

PREFIX = "model.visual"
_BLOCK_NAMES = BlockNames(
    attention_norm="norm1",
    qkv=("attn.qkv",),
    qk_norms=("attn.q_norm", "attn.k_norm"),
    output="attn.proj",
    mlp_norm="norm2",
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
)
_MERGER_EPS = 1e-5


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    tower: RotaryTowerSpec
    has_position_table: bool
    merger_width: int
    output_width: int

    @classmethod
    def from_config(cls, vision: Mapping[str, Any], *, is_ocr: bool) -> Self:
        """GLM-OCR's tower has no position table, norms each head, and swaps the roles of the two widths."""
        biased, output_width = vision.get("attention_bias", is_ocr), vision["out_hidden_size"]
        block = BlockSpec(
            width=vision["hidden_size"],
            num_heads=vision["num_heads"],
            mlp_width=vision["intermediate_size"] if is_ocr else output_width,
            activation=activation_named(vision.get("hidden_act", "silu")),
            eps=vision.get("rms_norm_eps", 1e-5),
            norm=RMSNorm,
            qk_norm="head" if is_ocr else None,
            qkv_bias=biased,
            output_bias=biased and is_ocr,
            mlp_bias=biased and is_ocr,
            names=_BLOCK_NAMES,
        )
        patch_size = vision.get("patch_size", 14)
        tower = RotaryTowerSpec(
            block=block,
            num_layers=vision["depth"],
            patch_size=patch_size,
            merge_size=vision.get("spatial_merge_size", 2),
            frames_per_step=vision.get("temporal_patch_size", 2),
            num_positions=(vision.get("image_size", 336) // patch_size) ** 2,
            rotary_base=(vision.get("rope_parameters") or {}).get("rope_theta", 10000.0),
            interpolation="bicubic",
            align_corners=False,
        )
        merger_width = 3 * output_width if is_ocr else vision["intermediate_size"]
        return cls(tower=tower, has_position_table=not is_ocr, merger_width=merger_width, output_width=output_width)


class VisionEncoder(Encoder):
    def __init__(self, spec: VisionSpec, weights: Weights) -> None:
        weights, block, width = weights / PREFIX, spec.tower.block, spec.output_width
        self.kernels = weights.kernels
        self.merge_size = side = spec.tower.merge_size
        self.tower = RotaryTower(
            weights,
            spec.tower,
            patches="patch_embed.proj",
            patch_norm="post_conv_layernorm" if spec.has_position_table else None,
            positions="embeddings.position_embedding.weight" if spec.has_position_table else None,
            blocks="blocks",
        )
        self.post_norm = RMSNorm(weights / "post_layernorm", block.width, block.eps)
        self.downsample = Linear(weights / "downsample", (block.width, side, side), width)
        merger, widths = weights / "merger", (width, spec.merger_width, width)
        self.projection = Linear(merger / "proj", width, width, bias=False)
        self.norm = LayerNorm(merger / "post_projection_norm", width, _MERGER_EPS)
        self.mlp = MLP(merger, ["gate_proj", "up_proj"], "down_proj", widths, block.activation, bias=False)

    def encode(self, pieces: Sequence[Piece]) -> list[Tensor]:
        return self.tower([piece.values for piece in pieces], self._merge)

    def _merge(self, patches: Tensor) -> Tensor:
        squares = rearrange(self.post_norm(patches), "(n p) c -> n (c p)", p=self.merge_size**2).contiguous()
        return self.mlp(self.kernels.activation(self.norm(self.projection(self.downsample(squares))), "gelu"))
