"""The rotary angles of a step's tokens."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from omnizoo.kernels import Rotation
from omnizoo.plugin import Rotary

_STEPS_AHEAD = 32


def rotation_by(angles: Tensor, rotary: Rotary) -> Rotation:
    cos, sin = angles.cos(), angles.sin()
    if rotary.amplitude != 1:
        cos, sin = cos * rotary.amplitude, sin * rotary.amplitude
    return Rotation(cos=cos, sin=sin, style=rotary.style)


class Rotations:
    """A step leaves the CPU's caches cold, which makes tiny operations dear. So decoding computes steps ahead."""

    def __init__(self, rotary: Rotary, device: torch.device) -> None:
        self._rotary = rotary
        self._device = device
        tables = [rotary.inverse_frequencies, rotary.long_inverse_frequencies or rotary.inverse_frequencies]
        self._inverse_frequencies = torch.tensor(tables, dtype=torch.float32, device=device)
        self._axes = torch.tensor(rotary.axes, device=device) if rotary.axes else None
        self._expected: tuple[Sequence[int], Sequence[bool]] = ([], [])
        self._ahead: deque[Rotation] = deque()

    def __call__(self, positions: Sequence[int], long: Sequence[bool]) -> Rotation:
        """`positions` has each token's axes in turn, and `long` says which tokens use the long table."""
        is_expected = (positions, long) == self._expected
        if not (is_expected and self._ahead):
            self._ahead = self._compute(positions, long, _STEPS_AHEAD if is_expected else 1)
        self._expected = ([position + 1 for position in positions], long)
        return self._ahead.popleft()

    def _compute(self, positions: Sequence[int], long: Sequence[bool], num_steps: int) -> deque[Rotation]:
        steps = torch.arange(num_steps, device=self._device)[:, None, None] + self._upload(positions).view(
            len(long), -1
        )
        steps = steps if self._axes is None else steps[..., self._axes]
        angles = (steps * self._inverse_frequencies[self._upload(long) if any(long) else 0]).contiguous()
        whole = rotation_by(angles, self._rotary)
        return deque(Rotation(cos=c, sin=s, style=whole.style) for c, s in zip(whole.cos, whole.sin, strict=True))

    def _upload(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)
