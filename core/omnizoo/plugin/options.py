"""Processor options: what `mm_processor_kwargs` may set."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from omnizoo.fields import Checked


@dataclass(frozen=True, kw_only=True)
class Options(Checked):
    """Subclass as a frozen dataclass whose fields are made by `option`. Types and ranges are checked for you.

    Values come from the checkpoint, then the engine's `mm_processor_kwargs`, the request's, and a chat part's own
    keys. A key reaches every `Options` of the family that declares it; one that none declares is an error.
    """

    spellings: ClassVar[tuple[str, ...]] = ()
    """Further keys, which `normalize` turns into fields."""

    @classmethod
    def normalize(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Replace the other spellings in one layer of values by fields. Runs before the layers merge."""
        return values

    @classmethod
    def keys(cls) -> set[str]:
        return {*(field.name for field in fields(cls)), *cls.spellings}

    def updated(self, *layers: Mapping[str, Any]) -> Self:
        """These options with each layer's values on top. Keys that belong to others, and None, are passed over."""
        keys = self.keys()
        changes: dict[str, Any] = {}
        for layer in layers:
            changes |= self.normalize({key: value for key, value in layer.items() if key in keys and value is not None})
        return replace(self, **changes) if changes else self
