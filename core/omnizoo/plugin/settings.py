"""Refusing a checkpoint whose settings a plugin would otherwise pass over."""

from collections.abc import Mapping
from typing import Any

from omnizoo.types import CheckpointError


def require_values(settings: Mapping[str, Any], place: str, /, **supported: Any) -> None:
    """Each key is absent from `settings`, or has the supported value. `place` says where the user finds them."""
    for key, value in supported.items():
        if settings.get(key, value) != value:
            raise CheckpointError(f"{key} is {settings[key]!r} in {place}, and only {value!r} is supported.")
