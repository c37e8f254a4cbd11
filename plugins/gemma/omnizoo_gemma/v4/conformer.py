"""The audio tower: two convolutions that leave a row for every four frames, then causal Conformer blocks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import glu, pad, softplus

from omnizoo.layers import Linear, RMSNorm, Weights, activation_named
from omnizoo.plugin import Encoder, Piece, require_values
from omnizoo_gemma.v4.layers import ClippedLinear, Embedder

TOWER, EMBEDDER = "model.audio_tower", "model.embed_audio"
FRAMES_PER_ROW = 4
_EPS = 1e-6  # of the norms that do not follow the config
_FRAMES_AT_ONCE = 256  # cut into patches for the second convolution, 30 s would take over 100 MB


@dataclass(frozen=True, kw_only=True)
class AudioSpec:
    """With the config's keys and defaults."""

    hidden_size: int = 1024
    num_hidden_layers: int = 12
    num_attention_heads: int = 8
    hidden_act: str = "silu"
    subsampling_conv_channels: Sequence[int] = (128, 32)
    conv_kernel_size: int = 5
    residual_weight: float = 0.5
    attention_context_left: int = 13
    attention_logit_cap: float = 50.0
    use_clipped_linears: bool = True
    rms_norm_eps: float = 1e-6
    gradient_clipping: float = 1e10
    output_proj_dims: int = 1536

    @classmethod
    def from_config(cls, audio: Mapping[str, Any]) -> Self:
        spec = cls(**{field.name: audio[field.name] for field in fields(cls) if field.name in audio})
        # With chunks of any other size, the authors' code shifts the relative positions.
        require_values(audio, "audio_config", attention_context_right=0, attention_chunk_size=spec.num_keys)
        return spec

    @property
    def num_keys(self) -> int:
        """That a query sees: its own and those just before."""
        return self.attention_context_left - 1

    @property
    def num_bins(self) -> int:
        """The authors size the stem's output by this."""
        return self.subsampling_conv_channels[0]


class SoundEncoder(Encoder):
    def __init__(self, spec: AudioSpec, hidden_size: int, weights: Weights) -> None:
        tower = weights / TOWER
        self.stem = _Stem(tower / "subsample_conv_projection", spec)
        self.blocks = [_Block(tower / "layers" / index, spec) for index in range(spec.num_hidden_layers)]
        self.output = Linear(tower / "output_proj", spec.hidden_size, spec.output_proj_dims)
        self.embedder = Embedder(weights / EMBEDDER, spec.output_proj_dims, hidden_size, spec.rms_norm_eps)
        pairs = spec.hidden_size // 2
        rates = torch.exp(torch.arange(pairs) * -(math.log(10000) / max(pairs - 1, 1)))
        angles = torch.arange(spec.num_keys)[:, None] * rates
        self.distances = torch.cat([angles.sin(), angles.cos()], 1).to(weights.kernels.device, weights.kernels.dtype)

    def encode(self, pieces: Sequence[Piece]) -> list[Tensor]:
        return [self._encode(piece.values) for piece in pieces]

    def _encode(self, spectrogram: Tensor) -> Tensor:
        x = self.stem(spectrogram)
        for block in self.blocks:
            x = block(x, self.distances)
        return self.embedder(self.output(x))


class _Stem:
    def __init__(self, weights: Weights, spec: AudioSpec) -> None:
        self.kernels, self.eps = weights.kernels, spec.rms_norm_eps
        first, second = spec.subsampling_conv_channels
        self.layers = [
            (Linear(own / "conv", (inputs, 3, 3), outputs, bias=False), own.tensor("norm.weight", outputs))
            for own, inputs, outputs in ((weights / "layer0", 1, first), (weights / "layer1", first, second))
        ]
        self.output = Linear(weights / "input_proj_linear", spec.num_bins // 4 * second, spec.hidden_size, bias=False)

    def __call__(self, spectrogram: Tensor) -> Tensor:
        """`[frames, bins]` as `[rows, width]`. A row also hears three frames before its own, so parts overlap."""
        parts = [self._subsample(spectrogram[:_FRAMES_AT_ONCE])]
        for start in range(_FRAMES_AT_ONCE, len(spectrogram), _FRAMES_AT_ONCE):
            parts.append(self._subsample(spectrogram[start - FRAMES_PER_ROW : start + _FRAMES_AT_ONCE])[1:])
        return self.output(torch.cat(parts))

    def _subsample(self, frames: Tensor) -> Tensor:
        x = frames[..., None]
        for convolution, weight in self.layers:
            patches = pad(x, (0, 0, 1, 1, 1, 1)).unfold(0, 3, 2).unfold(1, 3, 2)
            y = convolution(rearrange(patches, "t f c i j -> (t f) (c i j)").contiguous())
            y = self.kernels.layer_norm(y, weight, torch.zeros_like(weight), self.eps)
            x = y.relu_().unflatten(0, patches.shape[:2])
        return x.flatten(1)


class _BoundedNorm(RMSNorm):
    """Its input is clamped, at the widest to what the type holds, so that an overflow does not spread."""

    def __init__(self, weights: Weights, spec: AudioSpec, eps: float = _EPS) -> None:
        super().__init__(weights, spec.hidden_size, eps)
        self.bound = min(spec.gradient_clipping, torch.finfo(weights.kernels.dtype).max)

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x.clamp(-self.bound, self.bound))


class _Block:
    def __init__(self, weights: Weights, spec: AudioSpec) -> None:
        self.first, self.last = (_FeedForward(weights / f"feed_forward{number}", spec) for number in (1, 2))
        self.attention = _Attention(weights / "self_attn", spec)
        self.convolution = _Convolution(weights / "lconv1d", spec)
        self.before_attention, self.after_attention, self.norm = (
            _BoundedNorm(weights / f"norm_{place}", spec) for place in ("pre_attn", "post_attn", "out")
        )

    def __call__(self, x: Tensor, distances: Tensor) -> Tensor:
        x += self.first(x)
        x += self.after_attention(self.attention(self.before_attention(x), distances))
        x += self.convolution(x)
        return self.norm(x.add_(self.last(x)))


class _FeedForward:
    def __init__(self, weights: Weights, spec: AudioSpec) -> None:
        width, clips = spec.hidden_size, spec.use_clipped_linears
        self.kernels, self.activation, self.scale = (
            weights.kernels,
            activation_named(spec.hidden_act),
            spec.residual_weight,
        )
        self.before, self.after = (_BoundedNorm(weights / f"{place}_layer_norm", spec) for place in ("pre", "post"))
        self.up = ClippedLinear(weights / "ffw_layer_1", width, 4 * width, clips=clips)
        self.down = ClippedLinear(weights / "ffw_layer_2", 4 * width, width, clips=clips)

    def __call__(self, x: Tensor) -> Tensor:
        return self.after(self.down(self.kernels.activation(self.up(self.before(x)), self.activation))).mul_(self.scale)


class _Attention:
    """A query sees so few keys that each distance is one product of whole tensors, in float32."""

    def __init__(self, weights: Weights, spec: AudioSpec) -> None:
        width, clips = spec.hidden_size, spec.use_clipped_linears
        self.head_size, self.cap = width // spec.num_attention_heads, spec.attention_logit_cap
        self.qkv = [ClippedLinear(weights / f"{name}_proj", width, width, clips=clips) for name in "qkv"]
        self.relative = Linear(weights / "relative_k_proj", width, width, bias=False)
        self.output = ClippedLinear(weights / "post", width, width, clips=clips)
        learned = softplus(weights.tensor("per_dim_scale", self.head_size, dtype=torch.float32))
        self.query_scale = learned * (self.head_size**-0.5 / math.log(2))

    def __call__(self, x: Tensor, distances: Tensor) -> Tensor:
        queries, keys, values = (self._heads(linear(x)) for linear in self.qkv)
        queries *= self.query_scale
        keys *= math.log2(1 + math.e)
        relative, length = self._heads(self.relative(distances))[: len(x)], len(x)
        scores = queries.new_full((len(relative), *queries.shape[:2], 1), -math.inf)
        for distance, offset in enumerate(relative):
            products = (queries[distance:] * (keys[: length - distance] + offset)).sum(-1, keepdim=True)
            scores[distance, distance:] = torch.tanh(products / self.cap) * self.cap
        attended = torch.zeros_like(values)
        for distance, shares in enumerate(scores.softmax(0)):
            attended[distance:].addcmul_(shares[distance:], values[: length - distance])
        return self.output(attended.flatten(1).to(x.dtype))

    def _heads(self, x: Tensor) -> Tensor:
        return x.float().view(len(x), -1, self.head_size)


class _Convolution:
    def __init__(self, weights: Weights, spec: AudioSpec) -> None:
        width, clips = spec.hidden_size, spec.use_clipped_linears
        self.kernels, self.activation = weights.kernels, activation_named(spec.hidden_act)
        self.before = RMSNorm(weights / "pre_layer_norm", width, spec.rms_norm_eps)
        self.start = ClippedLinear(weights / "linear_start", width, 2 * width, clips=clips)
        taps = weights.tensor("depthwise_conv1d.weight", width, 1, spec.conv_kernel_size, dtype=torch.float32)
        self.taps = taps[:, 0].T.flip(0).contiguous()
        """By distance."""
        self.norm = _BoundedNorm(weights / "conv_norm", spec, spec.rms_norm_eps)
        self.end = ClippedLinear(weights / "linear_end", width, width, clips=clips)

    def __call__(self, x: Tensor) -> Tensor:
        gated = glu(self.start(self.before(x))).float()
        mixed = torch.zeros_like(gated)
        for distance, tap in enumerate(self.taps[: len(x)]):
            mixed[distance:].addcmul_(gated[: len(x) - distance], tap)
        return self.end(self.kernels.activation(self.norm(mixed.to(x.dtype)), self.activation))
