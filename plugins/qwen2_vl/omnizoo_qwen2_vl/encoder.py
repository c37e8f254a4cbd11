"""The vision tower: rotary attention over one time step's patches, then a merger that joins them into tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import torch
from einops import rearrange
from torch import Tensor

from omnizoo.layers import (
    MLP,
    Block,
    BlockNames,
    BlockSpec,
    Linear,
    RMSNorm,
    Weights,
    activation_named,
    separate_windows,
)
from omnizoo.plugin import Encoder, Piece, Rotary, Rotation

_NAMES = BlockNames(attention_norm="norm1", qkv=("attn.qkv",), output="attn.proj", mlp_norm="norm2")
_GATED_NAMES = replace(_NAMES, up=("mlp.gate_proj", "mlp.up_proj"), down="mlp.down_proj")


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    block: BlockSpec
    num_layers: int
    patch_size: int
    merge_size: int
    """A square of this many patches a side becomes one token."""
    frames_per_step: int
    rotary_base: float
    output_width: int
    window_side: int | None = None
    """In tokens."""
    windowed_layers: frozenset[int] = frozenset()
    """The others attend over a whole time step."""
    positions_per_second: float | None = None
    """On a video's time axis. None: each time step is one position on, whatever the frame rate."""

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.patch_size * self.merge_size

    @classmethod
    def of_qwen2(cls, vision: Mapping[str, Any], output_width: int) -> Self:
        width = vision.get("embed_dim", 1280)
        block = BlockSpec(
            width=width,
            num_heads=vision.get("num_heads", 16),
            mlp_width=int(width * vision.get("mlp_ratio", 4)),
            activation=activation_named(vision.get("hidden_act", "quick_gelu")),
            eps=1e-6,
            names=_NAMES,
        )
        return cls._around(block, vision, output_width)

    @classmethod
    def of_qwen2_5(cls, vision: Mapping[str, Any], output_width: int) -> Self:
        block = BlockSpec(
            width=vision.get("hidden_size", 1280),
            num_heads=vision.get("num_heads", 16),
            mlp_width=vision.get("intermediate_size", 3420),
            activation=activation_named(vision.get("hidden_act", "silu")),
            eps=1e-6,
            norm=RMSNorm,
            names=_GATED_NAMES,
        )
        spec = cls._around(block, vision, output_width)
        full_layers = vision.get("fullatt_block_indexes", (7, 15, 23, 31))
        return replace(
            spec,
            window_side=vision.get("window_size", 112) // spec.token_side,
            windowed_layers=frozenset(range(spec.num_layers)).difference(full_layers),
            positions_per_second=vision.get("tokens_per_second", 2),
        )

    @classmethod
    def _around(cls, block: BlockSpec, vision: Mapping[str, Any], output_width: int) -> Self:
        return cls(
            block=block,
            num_layers=vision.get("depth", 32),
            patch_size=vision.get("patch_size", 14),
            merge_size=vision.get("spatial_merge_size", 2),
            frames_per_step=vision.get("temporal_patch_size", 2),
            rotary_base=(vision.get("rope_parameters") or {}).get("rope_theta", 10000.0),
            output_width=output_width,
        )


class VisionEncoder(Encoder):
    """A piece is one time step, `[frames, 3, height, width]`. A single frame stands for all frames of its step."""

    def __init__(self, spec: VisionSpec, weights: Weights) -> None:
        block, weights = spec.block, weights / "visual"
        self.spec = spec
        patch_shape = (3, spec.frames_per_step, spec.patch_size, spec.patch_size)
        self.embedding = Linear(weights / "patch_embed.proj", patch_shape, block.width, bias=False)
        self.blocks = [Block(weights / "blocks" / index, block) for index in range(spec.num_layers)]
        self.norm = block.norm(weights / "merger.ln_q", block.width, block.eps)
        merged = block.width * spec.merge_size**2
        self.merger = MLP(weights / "merger.mlp", ["0"], "2", (merged, merged, spec.output_width), "gelu")
        # Half of the rotating channels follow a patch's row, and half its column.
        frequencies = Rotary.plain(block.head_size // 2, spec.rotary_base).inverse_frequencies
        self.frequencies = torch.tensor(frequencies, device=weights.kernels.device)

    def encode(self, pieces: Sequence[Piece]) -> list[Tensor]:
        group = self.spec.merge_size**2
        counts = [piece.values.shape[-2:].numel() // self.spec.token_side**2 for piece in pieces]
        # Attention takes runs of patches, so tokens are sorted by window here and put back at the end.
        window_of_token = self._windows(pieces)
        order = window_of_token.argsort(stable=True).to(self.frequencies.device, non_blocking=True)
        whole_steps = separate_windows(count * group for count in counts)
        windows = separate_windows((window_of_token.unique(return_counts=True)[1] * group).tolist())

        def by_window(parts: list[Tensor]) -> Tensor:
            return torch.cat(parts).view(len(order), group, -1)[order].flatten(0, 1)

        angles_of = cache(self._angles)
        angles = by_window([angles_of(piece.values.shape[-2:]) for piece in pieces])
        rotation = Rotation(cos=angles.cos(), sin=angles.sin())
        x = by_window([self.embedding(self._patches(piece.values)) for piece in pieces])
        for index, block in enumerate(self.blocks):
            x = block(x, windows if index in self.spec.windowed_layers else whole_steps, rotation)
        tokens = self.merger(self.norm(x).view(len(x) // group, -1))
        return list(tokens[order.argsort()].split(counts))

    def _windows(self, pieces: Sequence[Piece]) -> Tensor:
        """A number for each token that it shares with the rest of its window, rising from piece to piece."""
        numbers, first = [], 0
        for piece in pieces:
            down, across = (length // self.spec.token_side for length in piece.values.shape[-2:])
            side = self.spec.window_side or max(down, across)
            numbers.append(first + torch.arange(down)[:, None] // side * across + torch.arange(across) // side)
            first += down * across
        return torch.cat([grid.flatten() for grid in numbers])

    def _patches(self, frames: Tensor) -> Tensor:
        """`[patches, values]`, with the patches of one token next to each other."""
        frames = frames.expand(self.spec.frames_per_step, -1, -1, -1)
        patch, merge = self.spec.patch_size, self.spec.merge_size
        return rearrange(frames, "t c (h i y) (w j x) -> (h w i j) (c t y x)", i=merge, j=merge, y=patch, x=patch)

    def _angles(self, size: tuple[int, ...]) -> Tensor:
        """`[patches, head_size / 2]`, in the same order."""
        axes = [torch.arange(length // self.spec.patch_size, device=self.frequencies.device) for length in size]
        angles = torch.stack(torch.meshgrid(axes, indexing="ij"))[..., None] * self.frequencies
        merge = self.spec.merge_size
        return rearrange(angles, "a (h i) (w j) f -> (h w i j) (a f)", i=merge, j=merge)
