"""An adapter's folder: its tensors, and whatever else a fine-tuning tool left there that bears on the result."""

import re
from collections.abc import Iterator
from pathlib import Path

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
    *("chat_template.jinja", "chat_template.json", "tokenizer_config.json", "tokenizer.json"),
    *("preprocessor_config.json", "processor_config.json", "generation_config.json"),
)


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
    own = Files(files.name, files.folder)  # as downloaded by now; most adapters have no settings
    if (template := chat_template_in(own)) and template.strip() != (base.chat_template() or "").strip():
        yield "its chat template differs from the model's, and is not used. Pass it as chat_template."
    if own.has("tokenizer.json") and (new := _added_tokens(own) - _added_tokens(base.tokenizer_files)):
        yield f"its tokenizer adds {min(new)!r}, and is not used. Pass the adapter as tokenizer."
    for modality in family.modalities:
        saved = processor_settings(own, "image_processor") if modality.kind == "image" else {}
        if (options := modality.options.updated(saved)) != modality.options:
            yield f"its processor has {vars(options)}, unlike the model's. Pass those as mm_processor_kwargs."
    if saved := own.json("generation_config.json"):
        sampling = generation.sampling_defaults(saved)
        if sampling != generation.sampling_defaults(base.files.json("generation_config.json")):
            yield f"its generation_config.json has {sampling}, unlike the model's. Pass those in SamplingParams."


def _added_tokens(files: Files) -> set[str]:
    listed = files.json("tokenizer_config.json").get("added_tokens_decoder", {}).values()
    return {token["content"] for token in (*listed, *files.json("tokenizer.json").get("added_tokens", ()))}
