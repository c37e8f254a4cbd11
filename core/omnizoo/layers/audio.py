"""Whisper's encoder, run on just the frames that it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from omnizoo.kernels import Window
from omnizoo.layers.activations import activation_named
from omnizoo.layers.linear import Linear
from omnizoo.layers.norms import LayerNorm
from omnizoo.layers.transformer import Block, BlockNames, BlockSpec
from omnizoo.layers.weights import Weights

_TAPS = 3


@dataclass(frozen=True, kw_only=True)
class AudioTowerSpec:
    block: BlockSpec
    num_layers: int
    num_bins: int
    num_positions: int
    """Rows of the position table. Each stands for two frames of the spectrogram."""

    @property
    def cache_shape(self) -> tuple[int, ...]:
        """Of the keys and values that `AudioTower.resume` keeps."""
        return (self.num_layers, 2, self.num_positions, self.block.num_heads, self.block.head_size)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "AudioTowerSpec":
        """Read a transformers config of a Whisper encoder."""
        block = BlockSpec(
            width=config["d_model"],
            num_heads=config["encoder_attention_heads"],
            mlp_width=config["encoder_ffn_dim"],
            activation=activation_named(config.get("activation_function", "gelu")),
            eps=1e-5,
            key_bias=False,
            names=BlockNames(
                attention_norm="self_attn_layer_norm", mlp_norm="final_layer_norm", up=("fc1",), down="fc2"
            ),
        )
        return cls(
            block=block,
            num_layers=config["encoder_layers"],
            num_bins=config.get("num_mel_bins", 80),
            num_positions=config.get("max_source_positions", 1500),
        )


class AudioTower:
    """`stem` for each sound, then the tower on all of them end to end, then `norm`, before or after any pooling."""

    def __init__(self, weights: Weights, spec: AudioTowerSpec) -> None:
        width = spec.block.width
        self.spec = spec
        self.first_convolution = Linear(weights / "conv1", (spec.num_bins, _TAPS), width)
        self.second_convolution = Linear(weights / "conv2", (width, _TAPS), width)
        self.positions = weights.tensor("embed_positions.weight", spec.num_positions, width)
        self.blocks = [Block(weights / "layers" / index, spec.block) for index in range(spec.num_layers)]
        self.norm = LayerNorm(weights / "layer_norm", width, spec.block.eps)

    def stem(self, spectrogram: Tensor, first_position: int = 0) -> Tensor:
        """One sound's `[bins, frames]` as `[ceil(frames / 2), width]`, with its positions added."""
        x = self.first_convolution(_neighbourhoods(spectrogram.T, stride=1), "gelu")
        x = _neighbourhoods(x, stride=2)
        return self.second_convolution(x, "gelu", residual=self.positions[first_position : first_position + len(x)])

    def __call__(self, x: Tensor, windows: Sequence[Window]) -> Tensor:
        """Run the blocks on `[tokens, width]`. The final norm is left to the caller."""
        for block in self.blocks:
            x = block(x, windows)
        return x

    def resume(self, x: Tensor, cache: Tensor, first_position: int) -> Tensor:
        """Like a call, for one sound that also hears the `first_position` tokens in `cache`, and is added to them."""
        for block, layer in zip(self.blocks, cache, strict=True):
            x = block.resume(x, layer[:, : first_position + len(x)])
        return x


def _neighbourhoods(x: Tensor, stride: int) -> Tensor:
    """Every `stride`-th row of `[frames, channels]` with the rows on both sides, in a convolution's order."""
    return pad(x, (0, 0, 1, 1)).unfold(0, _TAPS, stride).flatten(1).contiguous()
