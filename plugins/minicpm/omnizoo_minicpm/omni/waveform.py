"""From frames of codes to sound: the DVAE gives a mel spectrogram, and Vocos its samples. Time is the first axis."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from omnizoo.layers import LayerNorm, Linear, Weights

SAMPLE_RATE = 24000
_HOP, _FFT_SIZE, _MELS = 256, 1024, 100
SAMPLES_PER_FRAME = 2 * _HOP
_EPS = 1e-6
_DEPTHWISE_TAPS = 7


def _patches(x: Tensor, taps: int) -> Tensor:
    """The input of a convolution that keeps the length, as a linear layer takes it."""
    return F.pad(x, (0, 0, taps // 2, taps // 2)).unfold(0, taps, 1).flatten(1).contiguous()


class _ConvNeXt:
    def __init__(self, weights: Weights, width: int, mlp_width: int, dilation: int, scale: str) -> None:
        self._taps = weights.tensor("dwconv.weight", width, 1, _DEPTHWISE_TAPS)[:, 0].T.contiguous()
        self._bias = weights.tensor("dwconv.bias", width)
        self._norm = LayerNorm(weights / "norm", width, _EPS)
        self._up = Linear(weights / "pwconv1", width, mlp_width)
        self._down = Linear(weights / "pwconv2", mlp_width, width)
        self._scale = weights.tensor(scale, width)
        self._dilation = dilation

    def __call__(self, x: Tensor) -> Tensor:
        reach = self._dilation * (_DEPTHWISE_TAPS // 2)
        padded, y = F.pad(x, (0, 0, reach, reach)), self._bias.repeat(len(x), 1)
        for index, tap in enumerate(self._taps):
            y.addcmul_(padded[index * self._dilation :][: len(x)], tap)
        return torch.addcmul(x, self._down(self._up(self._norm(y), "gelu")), self._scale)


class Dvae:
    def __init__(self, weights: Weights) -> None:
        self._kernels, decoder = weights.kernels, weights / "decoder"
        self._groups = [Linear(weights / f"vq_layer.quantizer.rvqs.{group}.project_out", 4, 512) for group in (0, 1)]
        self._narrow = Linear(decoder / "conv_in.0", (512, 3), 128)
        self._widen = Linear(decoder / "conv_in.2", (128, 3), 256)
        self._blocks = [_ConvNeXt(decoder / "decoder_block" / index, 256, 1024, 2, "coef") for index in range(12)]
        self._output = Linear(decoder / "conv_out", (256, 1), 512, bias=False)
        self._to_mel = Linear(weights / "out_conv", (512, 3), _MELS, bias=False)
        self._scale = weights.tensor("coef", 1, _MELS, 1).flatten()

    def __call__(self, frames: Sequence[Sequence[int]]) -> Tensor:
        """Two rows of mels for each frame."""
        # A code is four digits in base 5, and each group's second code refines its first.
        levels = (torch.tensor(frames)[:, :, None] // 5 ** torch.arange(4) % 5 - 2) / 2
        points = (levels[:, 0::2] + levels[:, 1::2] / 4).to(self._kernels.device, self._kernels.dtype)
        x = torch.stack([group(points[:, index]) for index, group in enumerate(self._groups)], dim=1).flatten(0, 1)
        x = self._widen(_patches(self._narrow(_patches(x, 3), "gelu"), 3))
        for block in self._blocks:
            x = block(x)
        return self._to_mel(_patches(self._output(x), 3)) * self._scale


class Vocos:
    def __init__(self, weights: Weights, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """No config has the sizes. Without `shapes`, they are the published ones."""
        mlp_width, width = shapes.get("backbone.convnext.0.pwconv1.weight", (1536, 512))
        depth = sum(name.endswith(".gamma") for name in shapes) or 8
        backbone = weights / "backbone"
        self._embed = Linear(backbone / "embed", (_MELS, 7), width)
        self._first_norm = LayerNorm(backbone / "norm", width, _EPS)
        self._blocks = [_ConvNeXt(backbone / "convnext" / i, width, mlp_width, 1, "gamma") for i in range(depth)]
        self._final_norm = LayerNorm(backbone / "final_layer_norm", width, _EPS)
        self._head = Linear(weights / "head.out", width, _FFT_SIZE + 2)
        self._window = torch.hann_window(_FFT_SIZE, device=weights.kernels.device)

    def __call__(self, mel: Tensor) -> Tensor:
        x = self._first_norm(self._embed(_patches(mel.float(), 7)))
        for block in self._blocks:
            x = block(x)
        log_magnitude, phase = self._head(self._final_norm(x)).chunk(2, dim=1)
        pieces = torch.fft.irfft(torch.polar(log_magnitude.exp().clamp(max=100), phase), _FFT_SIZE) * self._window
        return _overlap_add(pieces) / _overlap_add(self._window.square().expand_as(pieces))


def _overlap_add(pieces: Tensor) -> Tensor:
    """Trimmed to one hop for each piece."""
    margin, length = (_FFT_SIZE - _HOP) // 2, len(pieces) * _HOP
    return F.fold(pieces.T, (1, length + 2 * margin), (1, _FFT_SIZE), stride=(1, _HOP)).flatten()[margin:-margin]
