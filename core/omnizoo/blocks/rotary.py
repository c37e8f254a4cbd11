"""A decoder's rotary positions, as data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from omnizoo.kernels import RotaryStyle
from omnizoo.types import CheckpointError

_FULL = "full_attention"


@dataclass(frozen=True, kw_only=True)
class Rotary:
    inverse_frequencies: tuple[float, ...]
    """One for each pair of channels that rotates; the rest of the head stays as it is."""
    style: RotaryStyle = "neox"
    amplitude: float = 1.0
    axes: tuple[int, ...] | None = None
    """The position axis that each frequency follows. None: there is one axis."""
    long_inverse_frequencies: tuple[float, ...] | None = None
    """Used at every position of a sequence that is longer than `long_after` tokens."""
    long_after: int | None = None

    def __post_init__(self) -> None:
        pairs = len(self.inverse_frequencies)
        for name in ("axes", "long_inverse_frequencies"):
            if (values := getattr(self, name)) is not None and len(values) != pairs:
                raise CheckpointError(f"The rotary {name} cover {len(values)} pairs of channels, but {pairs} rotate.")
        if (self.long_inverse_frequencies is None) != (self.long_after is None):
            raise CheckpointError("Rotary needs long_inverse_frequencies and long_after together.")

    @property
    def num_axes(self) -> int:
        return max(self.axes) + 1 if self.axes else 1

    @classmethod
    def plain(cls, channels: int, base: float, style: RotaryStyle = "neox") -> "Rotary":
        """The usual geometric frequencies, over the first `channels` of a head."""
        return cls(inverse_frequencies=tuple((1 / _periods(channels, base)).tolist()), style=style)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], head_size: int, layer_type: str = _FULL) -> "Rotary":
        """Read a transformers text config, old (`rope_scaling`) or new (`rope_parameters`, perhaps by layer type)."""
        rope, kind = _settings(config, layer_type)
        channels = int(head_size * rope.get("partial_rotary_factor", 1.0))
        periods = _periods(channels, rope.get("rope_theta", 10000.0))
        if kind == "longrope":
            rotary = _two_tables(periods, rope)
        elif kind == "yarn":
            rotary = _yarn(periods, rope)
        elif kind == "llama3":
            rotary = cls(inverse_frequencies=tuple(_slow_ones_slowed(periods, rope).tolist()))
        elif kind == "proportional":  # the pairs that rotate keep the places and the rates of a whole head's
            rates = 1 / _periods(head_size, rope.get("rope_theta", 10000.0)) / rope.get("factor", 1.0)
            rates[channels // 2 :] = 0
            rotary = cls(inverse_frequencies=tuple(rates.tolist()))
        elif kind in ("default", "linear"):
            factor = rope["factor"] if kind == "linear" else 1.0
            rotary = cls(inverse_frequencies=tuple((1 / periods / factor).tolist()))
        else:
            raise CheckpointError(
                f"Rotary scaling of type {kind!r} is not supported. Supported: default, mrope, linear, llama3, "
                "longrope, proportional, yarn. To run within the unscaled context, remove it from the config with "
                "hf_overrides."
            )
        if sections := rope.get("mrope_section"):
            axes = tuple(axis for axis, count in enumerate(sections) for _ in range(count))
            rotary = replace(rotary, axes=_in_turns(sections, len(periods)) if rope.get("mrope_interleaved") else axes)
        return rotary


def context_length_of(config: Mapping[str, Any]) -> int:
    """YaRN is often switched on without a word on `max_position_embeddings`, so its own reach counts too."""
    rope, kind = _settings(config)
    stated: int = config["max_position_embeddings"]
    return max(stated, int(math.prod(_yarn_stretch(rope)))) if kind == "yarn" else stated


def tables_by_layer_type(config: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Empty where one table serves all layers."""
    tables = {**(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})}
    return {name: table for name, table in tables.items() if isinstance(table, Mapping)}


def _settings(config: Mapping[str, Any], layer_type: str = _FULL) -> tuple[dict[str, Any], str]:
    """With the kind of scaling. One that a user adds in the old form is not hidden by a plain table in the new."""
    old, new = config.get("rope_scaling") or {}, config.get("rope_parameters") or {}
    if tables := tables_by_layer_type(config):
        if layer_type not in tables and len(tables) > 1:
            raise CheckpointError(f"The config's rope_parameters have no table for layers of type {layer_type!r}.")
        old, new = old if layer_type == _FULL else {}, tables.get(layer_type) or next(iter(tables.values()))
    rope, kinds = {**config, **old, **new}, (part.get("rope_type") or part.get("type") for part in (new, old, config))
    kind = next((kind for kind in kinds if kind not in (None, "default", "mrope")), "default")
    # Two tables have gone by both of these names.
    return rope, "longrope" if kind in ("su", "yarn") and "short_factor" in rope else kind


def _in_turns(sections: list[int], num_pairs: int) -> tuple[int, ...]:
    """The axes take the pairs in turn. Once an axis has had its share, its turns go to the first."""
    turns = (divmod(pair, len(sections)) for pair in range(num_pairs))
    return tuple(axis if taken < sections[axis] else 0 for taken, axis in turns)


def _periods(channels: int, base: float) -> Tensor:
    # In float32, as the models were trained: at position 100,000 the last bit shows.
    periods: Tensor = base ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)
    return periods


def _slow_ones_slowed(periods: Tensor, rope: Mapping[str, Any]) -> Tensor:
    """Frequencies that turn few times in the original context are divided by `factor`, with a ramp to the others."""
    turns = rope["original_max_position_embeddings"] / (2 * math.pi * periods)
    few, many = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - few) / (many - few)).clamp(0, 1)
    frequencies: Tensor = torch.lerp(1 / periods / rope["factor"], 1 / periods, kept)
    return frequencies


def _yarn_stretch(rope: Mapping[str, Any]) -> tuple[int, float]:
    """The original context, and the factor."""
    original = rope.get("original_max_position_embeddings") or rope["max_position_embeddings"]
    return original, rope.get("factor") or rope["max_position_embeddings"] / original


def _yarn(periods: Tensor, rope: Mapping[str, Any]) -> Rotary:
    """Slow frequencies are slowed here too, but the ramp is over the pairs' numbers, and attention is sharpened."""
    (original, factor), pairs = _yarn_stretch(rope), len(periods)
    # The pairs that turn so many times in the original context.
    first, last = (
        pairs * math.log(original / (2 * math.pi * turns), rope.get("rope_theta", 10000.0))
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((torch.arange(pairs) - first) / (last - first or 1e-3)).clamp(0, 1)
    frequencies = torch.lerp(1 / periods, 1 / (factor * periods), slowed)
    growth, above, below = 0.1 * math.log(max(factor, 1)), rope.get("mscale"), rope.get("mscale_all_dim")
    amplitude = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    return Rotary(inverse_frequencies=tuple(frequencies.tolist()), amplitude=rope.get("attention_factor") or amplitude)


def _two_tables(periods: Tensor, rope: Mapping[str, Any]) -> Rotary:
    original = rope["original_max_position_embeddings"]
    stretch = rope.get("factor") or rope["max_position_embeddings"] / original
    amplitude = math.sqrt(1 + math.log(stretch) / math.log(original)) if stretch > 1 else 1.0
    short, long = ((1 / (torch.tensor(rope[key]) * periods)).tolist() for key in ("short_factor", "long_factor"))
    return Rotary(
        inverse_frequencies=tuple(short),
        long_inverse_frequencies=tuple(long),
        long_after=original,
        amplitude=rope.get("attention_factor") or amplitude,
    )
