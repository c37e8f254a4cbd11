"""Llama, Mistral, Qwen2 and Qwen3 text models, with Qwen3's mixtures of experts."""

import logging

from omnizoo.plugin import Checkpoint, Family, PluginInfo, hookimpl
from omnizoo_text.prompts import TextFormat
from omnizoo_text.variants import VARIANTS, variant_of

_logger = logging.getLogger("omnizoo")


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 1), models=tuple(variant.name for variant in VARIANTS.values()))


@hookimpl
def omnizoo_family(checkpoint: Checkpoint) -> Family | None:
    if (variant := variant_of(checkpoint.config)) is None:
        return None
    if "AutoModelForCausalLM" in (checkpoint.config.get("auto_map") or {}):
        _logger.warning(
            "%s brings code of its own (auto_map), which is never run. It is served as a plain %s.",
            *(checkpoint.files.name, variant.name),
        )
    decoder = variant.decoder(checkpoint.config)
    return Family(
        name=variant.name,
        decoder=decoder,
        modalities=[],
        prompt_format=TextFormat(checkpoint),
        stop_tokens=variant.stop_tokens,
        unused_tensors=("*.rotary_emb.inv_freq",),
        gguf=variant.gguf_mapping(decoder),
    )
