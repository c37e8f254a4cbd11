"""A family's own say in which token comes next. Provisional."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor


class LogitRule(ABC):
    generation_keys: tuple[str, ...] = ()
    """Those of generation_config.json that it applies, so that the engine does not warn of them."""

    @abstractmethod
    def apply(self, logits: Tensor, prompt: Sequence[int], answer: Sequence[int]) -> None:
        """Change one row of logits in place, before the sampling options do.

        A step may run twice, so the result must depend on the arguments alone. The logits may be on a GPU, where
        reading a value back would make every request wait.
        """
