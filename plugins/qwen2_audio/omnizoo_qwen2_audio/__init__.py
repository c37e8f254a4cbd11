"""Qwen2-Audio: sounds of up to 30 seconds, heard by a Whisper encoder."""

from typing import Any

from omnizoo.plugin import (
    Checkpoint,
    DecoderNames,
    DecoderSpec,
    Family,
    Item,
    PluginInfo,
    PromptFormat,
    hookimpl,
    usual_aliases,
)
from omnizoo_qwen2_audio.sounds import Sounds

# Configs leave out whatever equals transformers' default, and the published one relies on that.
_TEXT_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}


class QwenAudioFormat(PromptFormat):
    part_separator = ""

    def part(self, part: str | Item) -> dict[str, Any]:
        # The template that fine-tunes carry knows a sound by this key.
        return super().part(part) | ({"audio": ""} if isinstance(part, Item) else {})


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 1), models=("Qwen2-Audio",))


@hookimpl
def omnizoo_family(checkpoint: Checkpoint) -> Family | None:
    if checkpoint.model_type != "qwen2_audio":
        return None
    decoder = DecoderSpec.from_config(
        _TEXT_DEFAULTS | checkpoint.config["text_config"],
        qkv_bias=True,
        names=DecoderNames.under("language_model.model", head="language_model.lm_head"),
    )
    return Family(
        name="Qwen2-Audio",
        decoder=decoder,
        modalities=[Sounds(checkpoint, decoder.hidden_size)],
        prompt_format=QwenAudioFormat(checkpoint),
        stop_tokens=("<|im_end|>", "<|endoftext|>"),
        aliases=usual_aliases(decoder.names, "audio_tower", "multi_modal_projector"),
    )
