"""How tokens and the features of media enter the stream."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from omnizoo.blocks.adapters import Modules
from omnizoo.blocks.block import DecoderBlock, Step
from omnizoo.kernels import Cache
from omnizoo.layers import Weights


@dataclass(frozen=True, kw_only=True)
class Embedding(DecoderBlock[Tensor]):
    """The first block, which is given token ids. Features take the place of their tokens' rows, and are not scaled."""

    name: str
    vocab_size: int
    scale: float
    positions: tuple[str, int] | None = None
    """A learned table, by its module and its number of rows, that is added to all."""

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        kernels, table = weights.kernels, weights / self.name
        matrix = table.matrix("weight", self.vocab_size, hidden_size)
        update = weights.source.update(table.prefix, hidden_size, self.vocab_size)

        def look_up(token_ids: Tensor) -> Tensor:
            x = kernels.gather(matrix, token_ids)
            return kernels.linear(kernels.gather(update.down, token_ids), update.up, residual=x) if update else x

        # Models are trained with the scale in their own type, where the root of 2560 may be 50.5.
        modules = {"table": look_up, "scale": _rounded(self.scale, kernels.dtype)}
        if self.positions:
            name, count = self.positions
            modules["positions"] = weights.tensor(f"{name}.weight", count, hidden_size)
        return modules

    def forward(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        stream: Tensor = modules["table"](x)
        if self.scale != 1:
            stream.mul_(modules["scale"])
        for start, features in step.media_rows:
            stream[start : start + len(features)] = features[:, : stream.shape[1]]
        return stream.add_(modules["positions"].index_select(0, step.positions[:, 0])) if self.positions else stream


@dataclass(frozen=True)
class DeepStack(DecoderBlock[Tensor]):
    """Adds a further level of the features to their tokens. Level 0 is what the embedding takes."""

    acts_without_media = False
    level: int

    def load(self, weights: Weights, hidden_size: int) -> Modules:
        return {}

    def forward(self, modules: Modules, x: Tensor, step: Step, cache: Cache) -> Tensor:
        for start, features in step.media_rows:
            x[start : start + len(features)] += features.split(x.shape[1], dim=1)[self.level].to(x)
        return x


@cache  # so that all adapters have the same one
def _rounded(value: float, dtype: torch.dtype) -> float:
    return torch.tensor(value, dtype=dtype).item()
