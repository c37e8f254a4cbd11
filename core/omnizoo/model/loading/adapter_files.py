"""An adapter's folder: its tensors, and whatever else a fine-tuning tool left there that bears on the result."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from omnizoo.checkpoint import Checkpoint, Files, generation
from omnizoo.checkpoint.checkpoint import chat_template_in, processor_settings
from omnizoo.plugin import Family
from omnizoo.types import CheckpointError

_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
# Modules that were trained whole, as ms-swift, LLaVA's trainer and its descendants save them.
_TRAINED_WHOLE = ("vit.safetensors", "non_lora_trainables.bin", "non_lora_state_dict.bin", "mm_projector.bin")
_TENSOR_FILE = re.compile(r".+\.(safetensors|bin|pt|pth|ckpt)")
# A trainer's own state, a base or merged model, or the adapter again.
_WITHOUT_EFFECT = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|adapter_model|(pytorch_)?model)([-_.].*)"
)
_SETTINGS = (
    *("chat_template.jinja", "chat_template.json", "tokenizer_config.json", "tokenizer.json", "added_tokens.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json", "generation_config.json"),
)
_PROCESSORS = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}


def tensor_paths(files: Files) -> list[Path]:
    if (adapter := next(filter(files.can_open, _ADAPTERS), None)) is None:
        raise CheckpointError(f"It has neither {' nor '.join(_ADAPTERS)}.")
    return [files.path(name) for name in (adapter, *filter(files.has, _TRAINED_WHOLE))]


def passed_over(files: Files, base: Checkpoint, family: Family) -> Iterator[str]:
    """A warning for each thing beside the adapter that is not applied, and could change its answers."""
    for name in files.names():
        if name in _SETTINGS and files.can_open(name):
            files.path(name)
        elif _TENSOR_FILE.fullmatch(name) and name not in _TRAINED_WHOLE and not _WITHOUT_EFFECT.fullmatch(name):
            yield f"its {name} is not read. If that holds trained weights, merge the whole into the model."
    try:
        yield from _other_settings(Files(files.name, files.folder), base, family)  # as downloaded by now
    except CheckpointError as error:
        yield f"its settings could not be compared with the model's. {error}"


def _other_settings(own: Files, base: Checkpoint, family: Family) -> Iterator[str]:
    if (template := chat_template_in(own)) and template.strip() != (base.chat_template() or "").strip():
        yield "its chat template differs from the model's, and is not used. Pass it as chat_template."
    if (tokens := _added_tokens(own)) and (new := tokens - _added_tokens(base.tokenizer_files)):
        yield f"its tokenizer adds {min(new)!r}, and is not used. Pass the adapter as tokenizer."
    changes: dict[str, Any] = {}
    for modality in family.modalities:
        saved, original = (processor_settings(files, _PROCESSORS[modality.kind]) for files in (own, base.files))
        # Saving adds keys at their defaults, and renames classes.
        shared = sorted(key for key in saved.keys() & original.keys() if not key.endswith(("_type", "_class")))
        changes |= {key: saved[key] for key in shared if saved[key] != original[key]}
        if modality.kind == "image" and modality.options.updated(saved) != modality.options:
            changes |= vars(modality.options.updated(saved))
    if changes:
        yield f"its processor has {changes}, unlike the model's. Pass those as mm_processor_kwargs, or merge it."
    if saved := own.json("generation_config.json"):
        sampling, original = map(_generating, (saved, base.files.json("generation_config.json")))
        if sampling != original:
            yield f"its generation_config.json has {sampling}, unlike the model's. Pass those in SamplingParams."


def _generating(config: Mapping[str, Any]) -> dict[str, Any]:
    others = {key: config[key] for key in ("eos_token_id", *generation.not_applied(config)) if key in config}
    return generation.sampling_defaults(config) | others


def _added_tokens(files: Files) -> set[str]:
    listed = files.json("tokenizer_config.json").get("added_tokens_decoder", {}).values()
    described = (*listed, *files.json("tokenizer.json").get("added_tokens", ()))
    return {*(token["content"] for token in described), *files.json("added_tokens.json")}
