"""What llama.cpp's converter did to a family's tensors, as data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class GgufTensor:
    """Where a GGUF keeps a tensor, or a module's weight and bias. In both names `{}` stands for a layer's number."""

    name: str
    """As the family asks for it. With `{expert}`, one for each index of the source's first axis."""
    source: str | tuple[str, ...]
    """Several are joined by rows."""
    _: KW_ONLY
    stack_axis: int | None = None
    """Several sources are instead stacked, along this new axis."""
    rows: Sequence[int] | None = None
    columns: Sequence[int] | None = None
    """Those of the source, in the original's order. A bias follows the rows."""
    num_rows: int | None = None
    """The original's, if the converter drops the last ones. They come back as zeros."""
    undo: Callable[[Tensor], Tensor] | None = None
    """Any other change, applied last and in float32, so not for large matrices."""

    @classmethod
    def under(cls, prefix: str, source_prefix: str, names: Mapping[str, str], **changes: Any) -> list["GgufTensor"]:
        """One for each name and its source, after these prefixes and a dot."""
        return [cls(f"{prefix}.{name}", f"{source_prefix}.{source}", **changes) for name, source in names.items()]


@dataclass(frozen=True, kw_only=True)
class GgufMapping:
    architectures: tuple[str, ...]
    """The values of `general.architecture` that it is for."""
    tensors: Sequence[GgufTensor]
    """Of both files. Those whose source is absent do nothing, and of two that give one name the later counts."""
    unused: tuple[str, ...] = ()
    """Glob patterns of the files' tensors that play no part."""
