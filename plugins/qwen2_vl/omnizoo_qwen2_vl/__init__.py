"""Qwen2-VL and Qwen2.5-VL: pictures and video at their own resolution, with positions on three axes."""

from functools import partial

from omnizoo.plugin import (
    Checkpoint,
    CheckpointError,
    DecoderSpec,
    Family,
    PluginInfo,
    PromptFormat,
    ToolFormat,
    hookimpl,
    usual_aliases,
)
from omnizoo_qwen2_vl.encoder import VisionEncoder, VisionSpec
from omnizoo_qwen2_vl.gguf import gguf_mapping
from omnizoo_qwen2_vl.modalities import Images
from omnizoo_qwen2_vl.videos import Videos

_GENERATIONS = {"qwen2_vl": ("Qwen2-VL", VisionSpec.of_qwen2), "qwen2_5_vl": ("Qwen2.5-VL", VisionSpec.of_qwen2_5)}


class QwenFormat(PromptFormat):
    part_separator = ""
    typed_tokens = tuple(f"<|{name}_{end}|>" for name in ("object_ref", "box", "quad") for end in ("start", "end"))


class ToolCallingFormat(QwenFormat):
    tool_format = ToolFormat()


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 1), models=tuple(name for name, _ in _GENERATIONS.values()))


@hookimpl
def omnizoo_family(checkpoint: Checkpoint) -> Family | None:
    if checkpoint.model_type not in _GENERATIONS:
        return None
    name, read_vision = _GENERATIONS[checkpoint.model_type]
    decoder = _decoder(checkpoint)
    vision = read_vision(checkpoint.config["vision_config"], decoder.hidden_size)
    encoder = partial(VisionEncoder, vision)
    return Family(
        name=name,
        decoder=decoder,
        modalities=[Images(checkpoint, vision, encoder), Videos(checkpoint, vision, encoder)],
        prompt_format=(ToolCallingFormat if checkpoint.model_type == "qwen2_5_vl" else QwenFormat)(checkpoint),
        stop_tokens=("<|im_end|>", "<|endoftext|>"),
        aliases=usual_aliases(decoder.names, "visual"),
        gguf=gguf_mapping(decoder, vision.block.names),
    )


def _decoder(checkpoint: Checkpoint) -> DecoderSpec:
    """Its settings are at the top of the config, in `text_config`, or both, by the release that saved it."""
    levels = (checkpoint.config, checkpoint.config.get("text_config") or {})
    text = {key: value for level in levels for key, value in level.items() if value is not None}
    decoder = DecoderSpec.from_config(
        text, qkv_bias=True, tied=any(level.get("tie_word_embeddings") for level in levels)
    )
    if decoder.rotary.num_axes != 3:
        raise CheckpointError("The config's rotary settings need an mrope_section of three numbers.")
    return decoder
