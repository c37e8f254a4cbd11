"""What sets each model apart, and which one a config describes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from omnizoo.plugin import CheckpointError, PromptFormat
from omnizoo_minicpm.pictures import Images, NumberedImages
from omnizoo_minicpm.prompts import GroundingFormat, OmniFormat, PlainFormat
from omnizoo_minicpm.towers import GridTower, LineTower, TimmTower

Config = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Variant:
    name: str
    tower: type[GridTower]
    images: type[Images] = Images
    query_positions: bool = False
    """The resampler's queries have stored position embeddings."""
    has_processor: bool = True
    """It is published with a preprocessor_config.json."""
    video: bool = False
    audio: bool = False
    prompt_format: type[PromptFormat] = GroundingFormat
    stop_tokens: tuple[str, ...] = ()
    decoder: Callable[[Config], dict[str, Any]] = lambda config: {}
    """The fields of `DecoderSpec` in which the decoder departs from Llama's."""
    unused_tensors: tuple[str, ...] = ()


def _minicpm_scales(config: Config) -> dict[str, Any]:
    return {
        "embedding_scale": config["scale_emb"],
        "branch_scale": config["scale_depth"] / math.sqrt(config["num_hidden_layers"]),
        "logit_scale": config["dim_model_base"] / config["hidden_size"],
    }


_V_2_0 = Variant(
    name="MiniCPM-V 2.0",
    tower=TimmTower,
    query_positions=True,
    has_processor=False,
    prompt_format=PlainFormat,
    decoder=_minicpm_scales,
)
_V_2_5 = Variant(name="MiniCPM-V 2.5", tower=LineTower, stop_tokens=("<|eot_id|>", "<|end_of_text|>"))
_V_2_6 = Variant(
    name="MiniCPM-V 2.6",
    tower=GridTower,
    images=NumberedImages,
    video=True,
    stop_tokens=("<|im_end|>", "<|endoftext|>"),
    decoder=lambda config: {"qkv_bias": True},
)
_O_2_6 = replace(_V_2_6, name="MiniCPM-o 2.6", audio=True, prompt_format=OmniFormat, unused_tensors=("tts.*",))

VARIANTS = {
    ("minicpmv", "2.0"): _V_2_0,
    ("minicpmv", "2.5"): _V_2_5,
    ("minicpmv", "2.6"): _V_2_6,
    ("minicpmo", "2.6"): _O_2_6,
}
"""By `model_type` and `version`."""


def variant_of(config: Config) -> Variant | None:
    model_type = str(config.get("model_type"))
    if model_type not in {known for known, _ in VARIANTS}:
        return None
    # The configs of 2.0, and the first ones of 2.5, have no version.
    version = str(config.get("version") or ("2.0" if "vision_encoder" in config else "2.5"))
    if (model_type, version) not in VARIANTS:
        served = ", ".join(variant.name for variant in VARIANTS.values())
        raise CheckpointError(
            f"Version {config.get('version')} of {model_type} is not supported. Supported: {served}, MiniCPM-V 4.6."
        )
    return VARIANTS[model_type, version]
