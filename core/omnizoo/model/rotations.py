"""The rotary angles of a step's tokens."""

from collections import deque

import torch
from torch import Tensor

from omnizoo.kernels import Rotation
from omnizoo.plugin import Rotary

_STEPS_AHEAD = 32


class Rotations:
    def __init__(self, rotary: Rotary, device: torch.device) -> None:
        self._rotary = rotary
        tables = [rotary.inverse_frequencies, rotary.long_inverse_frequencies or rotary.inverse_frequencies]
        self._inverse_frequencies = torch.tensor(tables, dtype=torch.float32, device=device)
        self._axes = torch.tensor(rotary.axes or [0], device=device)
        self._expected = b"", b""
        self._ahead: deque[tuple[Tensor, Tensor]] = deque()

    def __call__(self, positions: Tensor, long: Tensor) -> Rotation:
        """For `[tokens, axes]`. `long` is 1 for the tokens that use the long table, and 0 for the others."""
        cos, sin = self._looking_ahead(positions, long) if positions.is_cpu else self._compute(positions, long)
        return Rotation(cos=cos, sin=sin, style=self._rotary.style)

    def _looking_ahead(self, positions: Tensor, long: Tensor) -> tuple[Tensor, Tensor]:
        """A step leaves the CPU's caches cold, which makes tiny operations dear. So decoding computes steps ahead."""
        places, tables = positions.numpy(), long.numpy().tobytes()
        is_expected = (places.tobytes(), tables) == self._expected
        if not (is_expected and self._ahead):
            steps = torch.arange(_STEPS_AHEAD if is_expected else 1)[:, None, None] + positions
            self._ahead = deque(zip(*self._compute(steps, long), strict=True))
        self._expected = (places + 1).tobytes(), tables
        return self._ahead.popleft()

    def _compute(self, positions: Tensor, long: Tensor) -> tuple[Tensor, Tensor]:
        angles = (positions.index_select(-1, self._axes) * self._inverse_frequencies.index_select(0, long)).contiguous()
        cos, sin, amplitude = angles.cos(), angles.sin(), self._rotary.amplitude
        return (cos, sin) if amplitude == 1 else (cos * amplitude, sin * amplitude)
