"""What pictures and video share: each time step is a grid of tokens, with positions of its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image, Resampling

from omnizoo.checkpoint import Checkpoint
from omnizoo.layers import RotaryTowerSpec, Weights, normalize_pixels
from omnizoo.plugin.embeddings import embedding_rows, embedding_sizes
from omnizoo.plugin.grids.geometry import squeezed
from omnizoo.plugin.modality import Budget, Embedded, Encoder, Features, Layout, Piece, Rows
from omnizoo.plugin.settings import require_values
from omnizoo.types import ImageSize, InputError

# To meet a budget, a video's frames shrink to this many tokens before any is dropped.
_FEWEST_TOKENS = 16


@dataclass(frozen=True, kw_only=True)
class GridLayout(Layout):
    steps: int
    down: int
    across: int
    seconds: tuple[float, ...] = ()
    """The time of each step of a video."""


class Grids:
    kind: ClassVar[Any]
    defaults: ClassVar[Any]

    def __init__(
        self,
        checkpoint: Checkpoint,
        tower: RotaryTowerSpec,
        encoder: Callable[[Weights], Encoder],
        *,
        markers: tuple[str, str, str],
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """`markers` are the tokens before a grid, at its rows and after it. Together they are the placeholder.

        `settings` are the processor's, where its file does not state them. The encoder's pieces are time steps,
        `[frames, 3, height, width]`.
        """
        self.processor = processor = {**(settings or {}), **checkpoint.processor_config(f"{self.kind}_processor")}
        require_values(
            processor,
            f"the {self.kind} processor's settings",
            **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
            rescale_factor=1 / 255,
            patch_size=tower.patch_size,
            merge_size=tower.merge_size,
            temporal_patch_size=tower.frames_per_step,
        )
        self.tower = tower
        self.encoder = encoder
        self.markers = markers
        self.placeholder = "".join(markers)
        # A checkpoint's own fps says how to sample files, not how fast given frames run.
        self.options = self.defaults.updated(processor | {"fps": None, "num_frames": None})
        self.resample = Resampling(processor.get("resample", Resampling.BICUBIC))

    def to_embeddings(self, items: Sequence[Embedded]) -> dict[str, Any]:
        layouts: list[Any] = [item.layout for item in items]
        merge = self.tower.merge_size
        return {
            f"{self.kind}_embeds": torch.cat([item.features.rows for item in items]),
            f"{self.kind}_grid_thw": torch.tensor([(at.steps, at.down * merge, at.across * merge) for at in layouts]),
        }

    def _embedded(self, data: Any, *other_keys: str) -> list[Embedded]:
        rows_key, grid_key, merge = f"{self.kind}_embeds", f"{self.kind}_grid_thw", self.tower.merge_size
        tensors = embedding_rows(data, rows_key, beside=(grid_key, *other_keys))
        grids = embedding_sizes(data, grid_key, 3)
        if any(h % merge or w % merge or (self.kind == "image" and t > 1) for t, h, w in grids):
            raise InputError(f"{grid_key} counts time steps (1 for an image), then patches in multiples of {merge}.")
        counts, given = [t * h * w // merge**2 for t, h, w in grids], [len(rows) for rows in tensors]
        if given == [sum(counts)]:
            tensors = list(tensors[0].split(counts))
        elif given != counts:
            raise InputError(f"{grid_key} describes items of {counts} rows, but {rows_key} has {given}.")
        return [
            Embedded(
                layout=self._grid(t, h // merge, w // merge),
                features=Features(rows=rows),
            )
            for (t, h, w), rows in zip(grids, tensors, strict=True)
        ]

    def _within(self, budget: Budget, name: object, steps: int, down: int, across: int) -> GridLayout:
        patches, tokens, warnings = self.tower.merge_size**2, down * across, []
        if budget.max_piece_cost is not None:
            tokens = max(min(tokens, budget.max_piece_cost // patches), 1)
        if budget.max_rows is not None:
            if (most_steps := max(budget.max_rows // min(tokens, _FEWEST_TOKENS), 1)) < steps:
                steps = most_steps
                warnings.append(f"{name} was thinned to {steps * self.tower.frames_per_step} frames to fit the limits.")
            tokens = max(min(tokens, budget.max_rows // steps), 1)
        if tokens < down * across:
            (down, across), unit = squeezed(down, across, tokens), self.tower.token_side
            warnings.append(f"{name} was scaled down to {across * unit}x{down * unit} to fit the limits.")
        costs = (down * across * patches,) * steps
        return replace(self._grid(steps, down, across), piece_costs=costs, warnings=tuple(warnings))

    def _grid(self, steps: int, down: int, across: int) -> GridLayout:
        return GridLayout(
            num_rows=steps * down * across,
            seen_size=ImageSize(width=across * self.tower.token_side, height=down * self.tower.token_side),
            steps=steps,
            down=down,
            across=across,
        )

    def _step(self, layout: GridLayout) -> list[str | Rows]:
        positions = torch.from_numpy(np.indices((1, layout.down, layout.across)).reshape(3, -1))
        opening, token, closing = self.markers
        return [opening, Rows(count=layout.down * layout.across, token=token, positions=positions), closing]

    def _piece(self, frames: Sequence[Image], layout: GridLayout) -> Piece:
        size = (layout.across * self.tower.token_side, layout.down * self.tower.token_side)
        pixels = np.stack([np.asarray(frame.resize(size, self.resample)) for frame in frames])
        mean, std = (self.processor.get(key, (0.5, 0.5, 0.5)) for key in ("image_mean", "image_std"))
        return Piece(values=normalize_pixels(pixels, mean, std))
