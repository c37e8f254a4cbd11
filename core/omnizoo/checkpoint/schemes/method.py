"""What each `quant_method` states: the settings that it takes, and how it finds its layers among the tensors."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar

from omnizoo.checkpoint.schemes.layer import Layer
from omnizoo.checkpoint.tensors import TensorFiles
from omnizoo.kernels import WeightScheme
from omnizoo.kernels.prequantized import MIN_GROUP
from omnizoo.types import CheckpointError

OTHER_FORMATS = (
    'Choose an AWQ, GPTQ, FP8, compressed-tensors or GGUF checkpoint, or the original with quantization="int8".'
)


class Method(ABC):
    """The settings give the sizes of groups. Which layers are quantised, and to how many bits, their tensors say."""

    name: ClassVar[str]
    known_keys: ClassVar[Collection[str]]
    """Applied here, told by the tensors themselves, or of use only while quantising."""
    usual_scheme: WeightScheme
    """Of a layer, as far as the settings tell."""
    spared: list[str]
    """Modules that are said to stay unquantised: parts of names, or `re:` and a pattern."""

    def __init__(self, settings: Mapping[str, Any], model: str) -> None:
        self.model = model
        self.warnings: list[str] = []
        self._note_unknown(settings, {"quant_method", *self.known_keys})
        try:
            self._read(settings)
            self.sparing(str)("")
        except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
            raise CheckpointError(f"The quantization_config of {model} is malformed ({error}).") from None

    @abstractmethod
    def _read(self, settings: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def layers(self, files: TensorFiles) -> Iterator[Layer]: ...

    def sparing(self, canonical: Callable[[str], str]) -> Callable[[str], bool]:
        """Whether the settings spare a module. `canonical` turns a stored name into the family's."""
        patterns = [entry[3:] for entry in self.spared if entry.startswith("re:")]
        parts = [canonical(f"{entry}.") for entry in self.spared if not entry.startswith("re:")]
        return lambda module: any(part in f"{module}." for part in parts) or any(re.match(p, module) for p in patterns)

    def _choice(self, settings: Mapping[str, Any], key: str, *allowed: Any) -> Any:
        """The first that is allowed is the default."""
        value = allowed[0] if settings.get(key) is None else settings[key]
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise self._refusal(key, value)
        return value

    def _group_size(self, key: str, size: Any) -> int | None:
        if size in (None, -1):
            return None
        if not isinstance(size, int) or size < 1 or size % MIN_GROUP:
            raise self._refusal(key, size)
        return size

    def _refusal(self, key: str, value: Any) -> CheckpointError:
        return CheckpointError(
            f"{self.model} is quantised with {self.name} and {key}={value!r}, which cannot be read. {OTHER_FORMATS}"
        )

    def _note_unapplied(self, key: str, what: str) -> None:
        self._warn(f"{key} is not applied: {what} keep more bits than it asks for.")

    def _note_unknown(self, settings: Mapping[str, Any], known: Collection[str]) -> None:
        for key, value in settings.items():
            if value and key not in known:
                self._warn(f"{key} is unknown here, and is not applied.")

    def _warn(self, text: str) -> None:
        if (warning := f"In the quantization_config of {self.model}, {text}") not in self.warnings:
            self.warnings.append(warning)
