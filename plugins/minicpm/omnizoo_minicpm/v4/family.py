"""Reads a MiniCPM-V 4.6 checkpoint, and refuses the settings that no published one has."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from omnizoo.plugin import (
    Checkpoint,
    CheckpointError,
    DecoderNames,
    DecoderSpec,
    Family,
    ReasoningFormat,
    TaggedParameters,
    ToolFormat,
    require_values,
)
from omnizoo_minicpm.prompts import GroundingFormat
from omnizoo_minicpm.towers import GridTower
from omnizoo_minicpm.v4.encoder import MergingEncoder, MergingSpec
from omnizoo_minicpm.v4.pictures import Images, Videos

NAME = "MiniCPM-V 4.6"
_SAMPLING = {"temperature": 0.7}
_TEXT_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
# Other values would change the result in ways that nothing has checked.
_FIXED_PROCESSING = {
    **dict.fromkeys(("slice_mode", "do_resize", "do_rescale", "do_normalize"), True),
    "rescale_factor": 1 / 255,
    "stack_frames": 1,
}


class ThinkingFormat(GroundingFormat):
    tool_format = ToolFormat(parameters=TaggedParameters())
    reasoning_format = ReasoningFormat(opening="<think>", closing="</think>")


def family_of_v4(checkpoint: Checkpoint) -> Family | None:
    if checkpoint.model_type == "minicpmv4_7":
        raise CheckpointError(f"MiniCPM-V 4.7 (minicpmv4_7) is not supported: its positions differ. Use {NAME}.")
    if checkpoint.model_type != "minicpmv4_6":
        return None
    config = checkpoint.config
    require_values(config, "config.json", merger_times=1, merge_kernel_size=[2, 2], drop_vision_last_layer=False)
    decoder = _decoder(config)
    vision = _vision(checkpoint, decoder.hidden_size)
    encoder, patch_size = partial(MergingEncoder, vision), vision.tower.patch_size
    images, videos = (_settings(checkpoint, kind, patch_size) for kind in ("image", "video"))
    # transformers numbers videos if it numbers pictures.
    videos["use_image_id"] = images.get("use_image_id")
    generation = checkpoint.files.json("generation_config.json")
    return Family(
        name=NAME,
        decoder=decoder,
        modalities=[Images(images, patch_size, encoder), Videos(videos, patch_size, encoder)],
        prompt_format=ThinkingFormat(checkpoint),
        stop_tokens=("<|im_end|>", "<|endoftext|>"),
        unused_tensors=("mtp.*",),
        sampling={} if generation.keys() & {"do_sample", *_SAMPLING} else _SAMPLING,
    )


def _decoder(config: Mapping[str, Any]) -> DecoderSpec:
    """Qwen3.5's, but media count their positions as text does."""
    text = {**_TEXT_DEFAULTS, **config["text_config"]}
    require_values(text, "text_config", model_type="qwen3_5_text", attn_output_gate=True)
    return DecoderSpec.from_config(
        text,
        qk_norm=True,
        norm_offset=1.0,
        output_gate=True,
        tied=bool(config.get("tie_word_embeddings")),
        names=DecoderNames.under("model.language_model", head="lm_head"),
        hybrid=True,
    )


def _vision(checkpoint: Checkpoint, output_width: int) -> MergingSpec:
    vision, last_unmerged = checkpoint.config["vision_config"], checkpoint.config.get("insert_layer_id", 6)
    require_values(vision, "vision_config", window_kernel_size=[2, 2])
    tower = replace(GridTower.read_spec(checkpoint), num_layers=vision["num_hidden_layers"])
    if last_unmerged not in range(tower.num_layers):
        raise CheckpointError(f"insert_layer_id is {last_unmerged}, but the tower has {tower.num_layers} layers.")
    return MergingSpec(tower=tower, layers_before_merging=last_unmerged + 1, output_width=output_width)


def _settings(checkpoint: Checkpoint, kind: str, patch_size: int) -> dict[str, Any]:
    settings = checkpoint.processor_config(f"{kind}_processor")
    require_values(settings, f"the {kind} processor's settings", **_FIXED_PROCESSING, patch_size=patch_size)
    return {"downsample_mode": checkpoint.config.get("downsample_mode"), **settings}
