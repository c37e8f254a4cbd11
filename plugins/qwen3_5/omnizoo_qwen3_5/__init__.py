"""Qwen3.5, 3.6 and 3.8: delta nets between layers of gated attention, with pictures and timestamped video."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from omnizoo.layers import RotaryTowerSpec
from omnizoo.plugin import (
    AnyModality,
    Attention,
    Checkpoint,
    CheckpointError,
    DecoderNames,
    DecoderSpec,
    DraftingHead,
    Family,
    GridImages,
    GridVideos,
    PluginInfo,
    PromptFormat,
    ReasoningFormat,
    TaggedParameters,
    ToolFormat,
    hookimpl,
    require_values,
    usual_aliases,
)
from omnizoo_qwen3_5.encoder import BLOCK_NAMES, VisionEncoder
from omnizoo_qwen3_5.gguf import gguf_mapping

_SEEING = ("qwen3_5", "qwen3_5_moe")
_TEXT_ONLY = ("qwen3_5_text", "qwen3_5_moe_text")
_IMAGE = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
_VIDEO = ("<|vision_start|>", "<|video_pad|>", "<|vision_end|>")
_TEXT_DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
    "full_attention_interval": 4,
}
# The small models have no generation_config.json. Their model card gives these for pictures, without thinking.
_SAMPLING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}


class ThinkingFormat(PromptFormat):
    part_separator = ""
    typed_tokens = tuple(f"<|{name}_{end}|>" for name in ("object_ref", "box", "quad") for end in ("start", "end"))
    tool_format = ToolFormat(parameters=TaggedParameters())
    reasoning_format = ReasoningFormat(opening="<think>", closing="</think>")


@hookimpl
def omnizoo_plugin() -> PluginInfo:
    return PluginInfo(contract=(1, 1), models=("Qwen3.5", "Qwen3.6", "Qwen3.8"))


@hookimpl
def omnizoo_family(checkpoint: Checkpoint) -> Family | None:
    if checkpoint.model_type not in (*_SEEING, *_TEXT_ONLY):
        return None
    config, sees = checkpoint.config, checkpoint.model_type in _SEEING
    text = config["text_config"] if sees else config
    decoder = _decoder(text, tied=bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings"))))
    generation = checkpoint.files.json("generation_config.json")
    return Family(
        name="Qwen3.5",
        decoder=decoder,
        modalities=_modalities(checkpoint, decoder.hidden_size) if sees else [],
        prompt_format=ThinkingFormat(checkpoint),
        stop_tokens=("<|im_end|>", "<|endoftext|>"),
        aliases=usual_aliases(decoder.names, "model.visual"),
        unused_tensors=("mtp.*",) if sees else ("mtp.*", "model.visual.*"),
        sampling={} if generation.keys() & {"do_sample", *_SAMPLING} else _SAMPLING,
        gguf=gguf_mapping(decoder, text.get("mtp_num_hidden_layers") or 1),
        drafting_head=_drafting_head(text, decoder),
    )


def _modalities(checkpoint: Checkpoint, output_width: int) -> list[AnyModality]:
    tower = RotaryTowerSpec.from_config(checkpoint.config["vision_config"], BLOCK_NAMES)
    encoder = partial(VisionEncoder, tower, output_width)
    return [
        GridImages(checkpoint, tower, encoder, markers=_IMAGE),
        GridVideos(checkpoint, tower, encoder, markers=_VIDEO, time_format="<{:.1f} seconds>"),
    ]


def _decoder(text: Mapping[str, Any], *, tied: bool) -> DecoderSpec:
    require_values(text, "the config", attn_output_gate=True)
    if (gate := text.get("output_gate_type")) not in (None, "silu", "swish"):
        raise CheckpointError(f"output_gate_type {gate!r} is not supported: the delta nets' gate is silu.")
    # Whatever the config says, the axes are interleaved, and the chosen experts' weights sum to 1.
    rope = {**(text.get("rope_parameters") or {}), "mrope_interleaved": True}
    text = {**_TEXT_DEFAULTS, **text, "rope_parameters": rope, "norm_topk_prob": True}
    names = DecoderNames.under("model.language_model", head="lm_head")
    return DecoderSpec.from_config(
        text, hybrid=True, qk_norm=True, norm_offset=1.0, output_gate=True, tied=tied, names=names
    )


def _drafting_head(text: Mapping[str, Any], decoder: DecoderSpec) -> DraftingHead | None:
    """Its one layer is like the decoder's layers of attention."""
    if text.get("mtp_num_hidden_layers") != 1 or text.get("mtp_use_dedicated_embeddings"):
        return None
    return DraftingHead(
        embedding_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        projection="mtp.fc",
        layer=next(layer for layer in reversed(decoder.expand_layers()) if isinstance(layer[0], Attention)),
        layer_name="mtp.layers.0",
        final_norm="mtp.norm",
    )
