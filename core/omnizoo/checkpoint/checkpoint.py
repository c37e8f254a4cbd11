"""What a plugin may know about a model before any weights are loaded."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from omnizoo.checkpoint.files import Files
from omnizoo.checkpoint.schemes import method_of, with_original_names
from omnizoo.checkpoint.tensors import Shape, TensorFiles
from omnizoo.log import logger
from omnizoo.types import CheckpointError


class Checkpoint:
    """A model's config, its other files, and its tensors' names and shapes."""

    def __init__(
        self,
        files: Files,
        *,
        config: dict[str, Any] | None = None,
        tokenizer_files: Files | None = None,
        weight_files: tuple[str, ...] = ("model.safetensors", "pytorch_model.bin"),
        needs_weights: bool = True,
    ) -> None:
        self.files = files
        self.tokenizer_files = tokenizer_files or files
        self.config = files.json("config.json") if config is None else config
        self._weight_files = weight_files
        self._needs_weights = needs_weights
        self._lacks_processor = False

    @property
    def model_type(self) -> str | None:
        return self.config.get("model_type")

    @cached_property
    def tensors(self) -> TensorFiles:
        """The weight files. Where no weights are needed none are downloaded, and there may be none."""
        return with_original_names(self._stored_tensors(), method_of(self.config, self.files.name))

    def _stored_tensors(self) -> TensorFiles:
        if not self._needs_weights:
            at_hand = Files(self.files.name, self.files.folder)
            with suppress(CheckpointError):
                return TensorFiles.find(at_hand, *self._weight_files) or TensorFiles([])
            return TensorFiles([])
        tensors = TensorFiles.find(self.files, *self._weight_files)
        if tensors is None:
            raise CheckpointError(
                f"{self.files.name} has no weights: looked for {' and '.join(self._weight_files)}, whole or sharded. "
                'For random weights, pass load_format="dummy".'
            )
        return tensors

    @property
    def tensor_shapes(self) -> Mapping[str, Shape]:
        """By stored name. This downloads the weights, so look at `config` first. May be empty for dummy weights."""
        return self.tensors.shapes

    def processor_config(self, section: str) -> dict[str, Any]:
        """Settings of the `image_processor`, `video_processor` or `feature_extractor`, in any release's layout."""
        settings = processor_settings(self.files, section)
        if not settings and not self._lacks_processor:
            self._lacks_processor = True
            logger.warning(
                "%s has no preprocessor_config.json, so media are prepared with the family's defaults, which may not "
                "be the model's. Copy that file from the original model.",
                self.files.name,
            )
        return settings

    def chat_template(self) -> str | None:
        """The processor's template comes before the tokenizer's, which may be for text alone."""
        return next(filter(None, map(chat_template_in, dict.fromkeys((self.files, self.tokenizer_files)))), None)


def processor_settings(files: Files, section: str) -> dict[str, Any]:
    combined = files.json("processor_config.json")
    settings = combined.get(section)
    if section == "video_processor":
        settings = settings or files.json("video_preprocessor_config.json")
    settings = settings or files.json("preprocessor_config.json")
    if not settings and section == "video_processor":
        settings = combined.get("image_processor", {})
    return {key: value for key, value in settings.items() if value is not None}


def chat_template_in(files: Files) -> str | None:
    if files.has_settings("chat_template.jinja"):
        if (source := files.text("chat_template.jinja")).strip():
            return source
        logger.warning("chat_template.jinja of %s is empty, and is passed over. Download it again.", files.name)
    for name in ("chat_template.json", "tokenizer_config.json"):
        template = files.json(name).get("chat_template")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
        if template:
            return str(template)
        if template is not None:
            logger.warning("The chat template in %s of %s is empty, and is passed over.", name, files.name)
    return None
