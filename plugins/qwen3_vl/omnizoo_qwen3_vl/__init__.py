"""Qwen3-VL: pictures and timestamped video, whose features join the decoder at several depths."""

from functools import partial

from omnizoo.plugin import (
    Checkpoint,
    CheckpointError,
    DecoderNames,
    DecoderSpec,
    Family,
    PluginInfo,
    PromptFormat,
    ToolFormat,
    hookimpl,
)
from omnizoo_qwen3_vl.encoder import VisionEncoder, VisionSpec
from omnizoo_qwen3_vl.images import Images
from omnizoo_qwen3_vl.videos import Videos


class Qwen3Format(PromptFormat):
    part_separator = ""
    typed_tokens = tuple(f"<|{name}_{end}|>" for name in ("object_ref", "box", "quad") for end in ("start", "end"))
    tool_format = ToolFormat()


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 1), models=("Qwen3-VL",))


@hookimpl
def omnizoo_family(checkpoint: Checkpoint) -> Family | None:
    if checkpoint.model_type == "qwen3_vl_moe":
        raise CheckpointError(
            "This Qwen3-VL is a mixture of experts (qwen3_vl_moe), which is not supported. "
            "Use a dense one: 2B, 4B, 8B or 32B."
        )
    if checkpoint.model_type != "qwen3_vl":
        return None
    vision = VisionSpec.from_config(checkpoint.config["vision_config"])
    decoder = _decoder(checkpoint, feature_levels=len(vision.tapped_layers))
    encoder = partial(VisionEncoder, vision, decoder.hidden_size)
    return Family(
        name="Qwen3-VL",
        decoder=decoder,
        modalities=[Images(checkpoint, vision, encoder), Videos(checkpoint, vision, encoder)],
        prompt_format=Qwen3Format(checkpoint),
        stop_tokens=("<|im_end|>", "<|endoftext|>"),
    )


def _decoder(checkpoint: Checkpoint, feature_levels: int) -> DecoderSpec:
    text = checkpoint.config["text_config"]
    rope = {"mrope_section": [24, 20, 20], **(text.get("rope_scaling") or {}), **(text.get("rope_parameters") or {})}
    if len(rope["mrope_section"]) != 3:
        raise CheckpointError("The config's rotary settings need an mrope_section of three numbers.")
    # The model interleaves its axes whether or not the config says so.
    return DecoderSpec.from_config(
        {"head_dim": 128, "rope_theta": 500_000.0, **text, "rope_parameters": rope | {"mrope_interleaved": True}},
        qk_norm=True,
        feature_levels=feature_levels,
        tied=any(level.get("tie_word_embeddings") for level in (checkpoint.config, text)),
        names=DecoderNames.under("model.language_model", head="lm_head"),
    )
