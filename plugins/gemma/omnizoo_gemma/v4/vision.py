"""The vision tower: blocks like the decoder's over patches of any grid, which are then averaged in squares."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

import torch
from einops import rearrange, reduce
from torch import Tensor

from omnizoo.layers import RMSNorm, StackedLinear, Weights, activation_named, separate_windows
from omnizoo.plugin import Encoder, Piece, Rotary, Rotation, Window
from omnizoo_gemma.v4.layers import ClippedLinear, Embedder, UnitNorm

TOWER, EMBEDDER = "model.vision_tower", "model.embed_vision"


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """With the config's keys and defaults."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 16
    num_attention_heads: int = 12
    head_dim: int = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    rope_theta: float = 100.0
    patch_size: int = 16
    pooling_kernel_size: int = 3
    position_embedding_size: int = 10240
    use_clipped_linears: bool = False
    standardize: bool = False

    @classmethod
    def from_config(cls, vision: Mapping[str, Any]) -> Self:
        given = {**vision, **(vision.get("rope_parameters") or {})}
        return cls(**{field.name: given[field.name] for field in fields(cls) if field.name in given})


class VisionEncoder(Encoder):
    def __init__(self, spec: VisionSpec, hidden_size: int, weights: Weights) -> None:
        tower, width = weights / TOWER, spec.hidden_size
        self.spec = spec
        pixels = 3 * spec.patch_size**2
        self.patches = StackedLinear(tower, pixels, {"patch_embedder.input_proj": width}, quantizable=False)
        self.positions = tower.tensor("patch_embedder.position_embedding_table", 2, spec.position_embedding_size, width)
        self.blocks = [_Block(tower / "encoder.layers" / index, spec) for index in range(spec.num_hidden_layers)]
        names = ("std_bias", "std_scale") if spec.standardize else ()
        self.standard = [tower.tensor(name, width, dtype=torch.float32) for name in names]
        self.embedder = Embedder(weights / EMBEDDER, width, hidden_size, spec.rms_norm_eps)
        frequencies = Rotary.plain(spec.head_dim // 2, spec.rope_theta).inverse_frequencies
        self.frequencies = torch.tensor(frequencies, device=weights.kernels.device)

    def encode(self, pieces: Sequence[Piece]) -> list[Tensor]:
        """The authors pad each picture to the budget and mask the padding. Leaving it out gives the same rows."""
        side, images = self.spec.patch_size, [piece.values for piece in pieces]
        grids = [(image.shape[1] // side, image.shape[2] // side) for image in images]
        lengths = [math.prod(grid) for grid in grids]
        x = torch.cat([self._embed(image, *grid) for image, grid in zip(images, grids, strict=True)])
        places = torch.cat([torch.cartesian_prod(*(torch.arange(n, device=x.device) for n in grid)) for grid in grids])
        angles = (places[:, axis, None] * self.frequencies for axis in (1, 0))
        rotations, windows = [Rotation(cos=a.cos(), sin=a.sin()) for a in angles], separate_windows(lengths)
        for block in self.blocks:
            x = block(x, windows, rotations)
        return [self._project(patches, across) for patches, (_, across) in zip(x.split(lengths), grids, strict=True)]

    def _embed(self, image: Tensor, down: int, across: int) -> Tensor:
        x = self.patches(rearrange(image, "c (h y) (w x) -> (h w) (y x c)", h=down, w=across))
        return x.add_((self.positions[0, None, :across] + self.positions[1, :down, None]).flatten(0, 1))

    def _project(self, patches: Tensor, across: int) -> Tensor:
        pool = self.spec.pooling_kernel_size
        # In float32: scaled up like this, the averages can pass the range of float16.
        x = reduce(patches.float(), "(h y w x) c -> (h w) c", "mean", y=pool, w=across // pool, x=pool)
        x *= self.spec.hidden_size**0.5
        if self.standard:
            bias, scale = self.standard
            x = (x - bias) * scale
        return self.embedder(x)


class _Block:
    def __init__(self, weights: Weights, spec: VisionSpec) -> None:
        width, inner, eps = spec.hidden_size, spec.intermediate_size, spec.rms_norm_eps
        heads, linear = spec.num_attention_heads * spec.head_dim, partial(ClippedLinear, clips=spec.use_clipped_linears)
        self.kernels, self.head_size = weights.kernels, spec.head_dim
        self.activation = activation_named(spec.hidden_activation)
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            RMSNorm(weights / f"{place}_layernorm", width, eps)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self.qkv = [linear(weights / f"self_attn.{name}_proj", width, heads) for name in "qkv"]
        query_norm, key_norm = (RMSNorm(weights / f"self_attn.{name}_norm", spec.head_dim, eps) for name in "qk")
        self.head_norms = (query_norm, key_norm, UnitNorm(weights, spec.head_dim, eps))
        self.output = linear(weights / "self_attn.o_proj", heads, width)
        self.gate, self.up = (linear(weights / f"mlp.{name}_proj", width, inner) for name in ("gate", "up"))
        self.down = linear(weights / "mlp.down_proj", inner, width)

    def __call__(self, x: Tensor, windows: Sequence[Window], rotations: Sequence[Rotation]) -> Tensor:
        x += self.after_attention(self._attend(self.before_attention(x), windows, rotations))
        normed = self.before_mlp(x)
        gated = self.kernels.activation(self.gate(normed), self.activation).mul_(self.up(normed))
        return x.add_(self.after_mlp(self.down(gated)))

    def _attend(self, x: Tensor, windows: Sequence[Window], rotations: Sequence[Rotation]) -> Tensor:
        queries, keys, values = (
            self.head_norms[index](linear(x).view(-1, self.head_size)).view(len(x), -1, self.head_size)
            for index, linear in enumerate(self.qkv)
        )
        for heads in (queries, keys):  # each half of a head rotates on its own: by column, then by row
            for half, rotation in zip(heads.chunk(2, dim=-1), rotations, strict=True):
                self.kernels.rotate_(half, rotation)
        queries *= self.head_size**0.5  # the scores are not scaled, so undo what the kernels do
        return self.output(self.kernels.attention(queries, keys, values, windows))
