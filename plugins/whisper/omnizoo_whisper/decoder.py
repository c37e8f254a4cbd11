"""The text decoder: LayerNorms, learned positions, and in each layer attention to the sound."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from omnizoo.layers import activation_named
from omnizoo.plugin import Attention, CrossAttention, DecoderNames, DecoderSpec, Norm, PlainMLP, Rotary

_EPS = 1e-5
_NAMES = DecoderNames(
    embedding="model.decoder.embed_tokens",
    positions="model.decoder.embed_positions",
    layers="model.decoder.layers",
    final_norm="model.decoder.layer_norm",
    head="proj_out",
)


def decoder_spec(config: Mapping[str, Any]) -> DecoderSpec:
    """`scale_embedding` is not read: neither the authors' decoder nor that of transformers applies it."""
    width, num_heads, num_layers = config["d_model"], config["decoder_attention_heads"], config["decoder_layers"]
    heads = {"num_heads": num_heads, "num_kv_heads": num_heads, "head_size": width // num_heads}
    attention = {**heads, "qkv_bias": True, "key_bias": False, "output_bias": True}
    norm = partial(Norm, eps=_EPS, centered=True)
    mlp = PlainMLP(
        norm=norm("final_layer_norm"),
        width=config["decoder_ffn_dim"],
        activation=activation_named(config["activation_function"]),
        up="fc1",
        down="fc2",
        bias=True,
    )
    layer = (
        Attention(norm=norm("self_attn_layer_norm"), output="self_attn.out_proj", **attention),
        CrossAttention(norm=norm("encoder_attn_layer_norm"), **attention),
        mlp,
    )
    return DecoderSpec(
        vocab_size=config["vocab_size"],
        hidden_size=width,
        mlp_size=mlp.width,
        num_layers=num_layers,
        context_length=config["max_target_positions"],
        rotary=Rotary(inverse_frequencies=()),
        norm_eps=_EPS,
        norm_centered=True,
        tied=config["tie_word_embeddings"],
        names=_NAMES,
        layers=(layer,) * num_layers,
        **heads,
    )
