"""LFM2-VL: pictures through SigLIP 2, into a decoder most of whose layers convolve instead of attending."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from omnizoo import plugin
from omnizoo_lfm2_vl.convolution import ShortConvolution
from omnizoo_lfm2_vl.encoder import Encoder
from omnizoo_lfm2_vl.images import Images

# transformers' values for the keys that a config leaves out.
TOP = {"downsample_factor": 2, "projector_hidden_size": 2560, "projector_hidden_act": "gelu"}
TOP |= {"projector_bias": True, "projector_use_layernorm": True, "tie_word_embeddings": True}
TEXT = {"rope_theta": 1e6, "norm_eps": 1e-5, "max_position_embeddings": 128_000, "num_key_value_heads": 8}
TEXT |= {"conv_L_cache": 3, "block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256}
VISION = {"patch_size": 16, "num_patches": 256, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
NAMES = plugin.DecoderNames(
    embedding="model.language_model.embed_tokens",
    final_norm="model.language_model.embedding_norm",
    layers="model.language_model.layers",
    attention_norm="operator_norm",
    query_norm="self_attn.q_layernorm",
    key_norm="self_attn.k_layernorm",
    output="self_attn.out_proj",
    mlp_norm="ffn_norm",
    gate_up=("feed_forward.w1", "feed_forward.w3"),
    down="feed_forward.w2",
)


def mlp_size(text: Mapping[str, Any]) -> int:
    size: int = text.get("block_ff_dim") or text["intermediate_size"]
    if not text["block_auto_adjust_ff_dim"]:
        return size
    multiple: int = text["block_multiple_of"]
    return multiple * math.ceil(int(text["block_ffn_dim_multiplier"] * (2 * size // 3)) / multiple)


def convolves(text: Mapping[str, Any], layer: int) -> bool:
    if types := text.get("layer_types"):
        return bool(types[layer] == "conv")
    return layer not in (text.get("full_attn_idxs") or [layer])


def decoder(text: Mapping[str, Any], tied: bool) -> plugin.DecoderSpec:
    plugin.require_values(text, "text_config", model_type="lfm2", conv_bias=False)
    own = {"names": NAMES, "qk_norm": True, "norm_eps": text["norm_eps"], "mlp_size": mlp_size(text), "tied": tied}
    spec = plugin.DecoderSpec.from_config(text, handles=["layer_types"], **own)
    norm = plugin.Norm(NAMES.attention_norm, spec.norm_eps)
    convolution = ShortConvolution(norm=norm, width=spec.hidden_size, num_taps=text["conv_L_cache"])
    dense = enumerate(spec.expand_layers())
    return replace(spec, layers=tuple((convolution if convolves(text, i) else mixer, mlp) for i, (mixer, mlp) in dense))


@plugin.hookimpl
def omnizoo_plugin() -> plugin.PluginInfo:
    return plugin.PluginInfo(contract=(1, 1), models=("LFM2-VL",))


@plugin.hookimpl
def omnizoo_family(checkpoint: plugin.Checkpoint) -> plugin.Family | None:
    if checkpoint.model_type != "lfm2_vl":
        return None
    config: dict[str, Any] = TOP | checkpoint.config
    vision = config["vision_config"] = VISION | config["vision_config"]
    plugin.require_values(vision, "vision_config", model_type="siglip2_vision_model")
    processor = checkpoint.files.json("processor_config.json")
    plugin.require_values(processor, "processor_config.json", use_image_special_tokens=True)
    spec = decoder(TEXT | config["text_config"], config.get("tie_embedding", config["tie_word_embeddings"]))
    images = Images(vision["patch_size"], config["downsample_factor"], checkpoint.processor_config("image_processor"))
    images.encoder = partial(Encoder, config, spec.hidden_size)
    return plugin.Family(
        name="LFM2-VL",
        decoder=spec,
        modalities=[images],
        prompt_format=plugin.PromptFormat(checkpoint),
        aliases=plugin.usual_aliases(NAMES, "model.vision_tower", "model.multi_modal_projector"),
        unused_tensors=("model.vision_tower.head.*",),
    )
