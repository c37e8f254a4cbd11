"""A GGUF, with the settings and the tokenizer of the model that it was made from."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from omnizoo.checkpoint.checkpoint import Checkpoint
from omnizoo.checkpoint.files import Files
from omnizoo.checkpoint.gguf.mapping import GgufMapping
from omnizoo.log import logger
from omnizoo.types import CheckpointError

if TYPE_CHECKING:
    from omnizoo.checkpoint.gguf.source import Gguf

REMEDY = "Pass hf_config_path= with the folder or hub name of the model that the GGUF was made from"


class GgufCheckpoint(Checkpoint):
    def __init__(
        self, gguf: "Gguf", files: Files, origin: str, config: dict[str, Any], tokenizer: Files | None
    ) -> None:
        super().__init__(files, config=config, tokenizer_files=tokenizer)
        self.gguf, self._origin = gguf, origin
        self.tensors = gguf.tensors()
        """Under the files' own names until `adopt`."""
        logger.info(
            "Reading %s, with settings from %s and the tokenizer of %s.",
            *(" and ".join(filter(None, (gguf.name, gguf.mmproj))), origin, self.tokenizer_files.name),
        )
        self._warn_of_other_settings()

    def __getstate__(self) -> dict[str, Any]:
        """A mapping may not pickle, and whoever receives this asks the plugin again."""
        return vars(self) | {"tensors": self.gguf.tensors()}

    def chat_template(self) -> str | None:
        """The GGUF's own comes last, since the converter prefers a template that may be for text alone."""
        return super().chat_template() or self.gguf.metadata.get("tokenizer.chat_template")

    def adopt(self, mapping: GgufMapping, sizes: Mapping[str, int], *, has_encoders: bool) -> None:
        """`sizes` are the config's, under the metadata's keys. The tensors' shapes tell the rest."""
        if (architecture := self.gguf.metadata.get("general.architecture")) not in mapping.architectures:
            raise self._mismatch(f"its architecture is {architecture}, not {' or '.join(mapping.architectures)}")
        for key, size in sizes.items():
            own = self._setting(key)
            if key == "block_count" and own:
                own -= self._setting("nextn_predict_layers") or 0
            if isinstance(own, int) and own != size:
                raise self._mismatch(f"its {key} is {own}, not {size}")
        self.tensors = self.gguf.tensors(mapping, with_mmproj=has_encoders)

    def _setting(self, key: str) -> Any:
        return self.gguf.metadata.get(f"{self.gguf.metadata.get('general.architecture')}.{key}")

    def _mismatch(self, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.gguf.name} does not fit the settings from {self._origin}: {fault}. {REMEDY}.")

    def _warn_of_other_settings(self) -> None:
        """A model and its parent have the same sizes, but may differ in these."""
        stated, base = set(_values_of("rope_theta", self.config)), self._setting("rope.freq_base")
        if base and stated and not any(abs(base / theta - 1) < 1e-5 for theta in stated):
            logger.warning("%s", self._mismatch(f"its rotary base is {base:g}, not {max(stated):g}, which is used"))
        factor = self._setting("rope.scaling.factor")
        if factor and not any(abs(factor / other - 1) < 1e-5 for other in (1, *_values_of("factor", self.config))):
            logger.warning("%s", self._mismatch(f"its rotary positions are scaled by {factor:g}, which is not applied"))
        own = self.gguf.metadata.get("tokenizer.chat_template")
        plain = self.tokenizer_files.json("tokenizer_config.json").get("chat_template")
        if own and self.files is not self.gguf.found.files and own not in (self.chat_template(), plain):
            logger.warning(
                "%s has another chat template than %s, whose own is used. If that is not the very model that the GGUF "
                "was made from, pass that one as hf_config_path=.",
                *(self.gguf.name, self.files.name),
            )


def _values_of(key: str, config: Mapping[str, Any]) -> Iterator[float]:
    for name, value in config.items():
        if isinstance(value, Mapping) and name != "vision_config":
            yield from _values_of(key, value)
        elif name == key and value:
            yield value
