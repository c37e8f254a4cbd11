"""Reads a checkpoint. Its config says which network it is, and its processor's class how prompts are written."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from omnizoo.plugin import (
    Checkpoint,
    CheckpointError,
    DecoderNames,
    DecoderSpec,
    DocumentFormat,
    Family,
    require_values,
    usual_aliases,
)
from omnizoo_glm4v.v4_1.encoder import PREFIX, VisionEncoder, VisionSpec
from omnizoo_glm4v.v4_1.media import Images, Videos, WholeSecondVideos
from omnizoo_glm4v.v4_1.prompts import AlwaysThinkingFormat, ToolCallingFormat

_NAMES = replace(
    DecoderNames.under("model.language_model", head="lm_head"),
    gate_up=("mlp.gate_up_proj",),
    attention_post_norm="post_self_attn_layernorm",
    mlp_post_norm="post_mlp_layernorm",
)
_STOP_TOKENS = ("<|endoftext|>", "<|user|>", "<|observation|>")


def family_of_v4_1(checkpoint: Checkpoint) -> Family | None:
    config = checkpoint.config
    if checkpoint.model_type not in ("glm4v", "glm46v", "glm_ocr", "glm4v_moe"):
        return None
    # The first releases have the decoder's keys at the top. A config that was saved again may have them in both places.
    text = {**config, **(config.get("text_config") or {})}
    if str(text["model_type"]).startswith("glm4v_moe") or checkpoint.model_type == "glm4v_moe":
        raise CheckpointError(
            "GLM-4.5V and GLM-4.6V, the mixtures of experts (glm4v_moe), are not supported. Use GLM-4.6V-Flash."
        )
    is_ocr = str(text["model_type"]).startswith("glm_ocr") or checkpoint.model_type == "glm_ocr"
    decoder = _decoder(text, is_ocr=is_ocr, tied=any(level.get("tie_word_embeddings") for level in (config, text)))
    require_values(config["vision_config"], "vision_config", out_hidden_size=decoder.hidden_size, in_channels=3)
    vision = VisionSpec.from_config(config["vision_config"], is_ocr=is_ocr)
    media = checkpoint, vision.tower, partial(VisionEncoder, vision)
    drafting = range(decoder.num_layers, decoder.num_layers + (text.get("num_nextn_predict_layers") or 0))
    is_first = _has_first_processor(checkpoint)
    return Family(
        name="GLM-OCR" if is_ocr else "GLM-4.1V" if is_first else "GLM-4.6V-Flash",
        decoder=decoder,
        modalities=[Images(*media), (WholeSecondVideos if is_first else Videos)(*media)],
        prompt_format=(AlwaysThinkingFormat if is_first else ToolCallingFormat)(checkpoint),
        stop_tokens=(*_STOP_TOKENS, "</answer>") if is_first else _STOP_TOKENS,
        aliases=usual_aliases(_NAMES, PREFIX),
        unused_tensors=tuple(f"{_NAMES.layers}.{index}.*" for index in drafting),
        # It writes Markdown itself, with tables in HTML and formulas in LaTeX.
        document_format=DocumentFormat(prompt="Text Recognition:") if is_ocr else None,
    )


def _decoder(text: Mapping[str, Any], *, is_ocr: bool, tied: bool) -> DecoderSpec:
    # The biases do not depend on `attention_bias`.
    spec = DecoderSpec.from_config(
        {"rms_norm_eps": 1e-5, **text}, qkv_bias=not is_ocr, output_bias=False, tied=tied, names=_NAMES
    )
    if spec.rotary.num_axes != 3:
        raise CheckpointError("The config's rotary settings need an mrope_section of three numbers.")
    return replace(spec, rotary=replace(spec.rotary, style="interleaved"))


def _has_first_processor(checkpoint: Checkpoint) -> bool:
    """GLM-4.6V-Flash has GLM-4.1V's `model_type`, and only its processor tells them apart."""
    settings = checkpoint.processor_config("image_processor") | checkpoint.files.json("processor_config.json")
    stated = settings.get("processor_class") or settings.get("image_processor_type")
    if stated is None:
        return checkpoint.model_type == "glm4v"
    if not stated.startswith(("Glm4v", "Glm46V")):
        raise CheckpointError(f"The processor {stated} is not supported. Supported: Glm4vProcessor, Glm46VProcessor.")
    return bool(stated.startswith("Glm4v"))
