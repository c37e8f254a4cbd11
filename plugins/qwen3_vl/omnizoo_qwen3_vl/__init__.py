"""Qwen3-VL: pictures and timestamped video, whose features join the decoder at several depths."""

from functools import partial

from omnizoo.layers import RotaryTowerSpec
from omnizoo.plugin import (
    Checkpoint,
    CheckpointError,
    DecoderNames,
    DecoderSpec,
    Family,
    GridImages,
    GridVideos,
    PluginInfo,
    PromptFormat,
    ToolFormat,
    hookimpl,
    usual_aliases,
)
from omnizoo_qwen3_vl.encoder import BLOCK_NAMES, VisionEncoder
from omnizoo_qwen3_vl.gguf import gguf_mapping

_IMAGE = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
_VIDEO = ("<|vision_start|>", "<|video_pad|>", "<|vision_end|>")


class Qwen3Format(PromptFormat):
    part_separator = ""
    typed_tokens = tuple(f"<|{name}_{end}|>" for name in ("object_ref", "box", "quad") for end in ("start", "end"))
    tool_format = ToolFormat()


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 1), models=("Qwen3-VL",))


@hookimpl
def omnizoo_family(checkpoint: Checkpoint) -> Family | None:
    if checkpoint.model_type not in ("qwen3_vl", "qwen3_vl_moe"):
        return None
    vision = checkpoint.config["vision_config"]
    tower = RotaryTowerSpec.from_config(vision, BLOCK_NAMES)
    tapped_layers = vision.get("deepstack_visual_indexes", (8, 16, 24))
    decoder = _decoder(checkpoint, feature_levels=len(tapped_layers))
    encoder = partial(VisionEncoder, tower, tapped_layers, decoder.hidden_size)
    return Family(
        name="Qwen3-VL",
        decoder=decoder,
        modalities=[
            GridImages(checkpoint, tower, encoder, markers=_IMAGE),
            GridVideos(checkpoint, tower, encoder, markers=_VIDEO, time_format="<{:.1f} seconds>"),
        ],
        prompt_format=Qwen3Format(checkpoint),
        stop_tokens=("<|im_end|>", "<|endoftext|>"),
        aliases=usual_aliases(decoder.names, "model.visual"),
        gguf=gguf_mapping(decoder, tapped_layers),
    )


def _decoder(checkpoint: Checkpoint, feature_levels: int) -> DecoderSpec:
    text, is_mixture = checkpoint.config["text_config"], checkpoint.model_type == "qwen3_vl_moe"
    rope = {"mrope_section": [24, 20, 20], **(text.get("rope_scaling") or {}), **(text.get("rope_parameters") or {})}
    if len(rope["mrope_section"]) != 3:
        raise CheckpointError("The config's rotary settings need an mrope_section of three numbers.")
    # A mixture's re-saved text_config says that the head is tied when it is not.
    tying_levels = [checkpoint.config] if is_mixture else [checkpoint.config, text]
    # The model interleaves its axes whether or not the config says so.
    return DecoderSpec.from_config(
        {"head_dim": 128, "rope_theta": 500_000.0, **text, "rope_parameters": rope | {"mrope_interleaved": True}},
        hybrid=is_mixture,
        handles=("norm_topk_prob",),  # the chosen experts' weights always sum to 1
        qk_norm=True,
        feature_levels=feature_levels,
        tied=any(level.get("tie_word_embeddings") for level in tying_levels),
        names=DecoderNames.under("model.language_model", head="lm_head"),
    )
