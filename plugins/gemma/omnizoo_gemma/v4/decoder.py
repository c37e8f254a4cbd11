"""From a text config to each layer's blocks."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from torch import Tensor

from omnizoo.plugin import CheckpointError, DecoderBlock, DecoderSpec, Rotary, StackedExperts, require_values
from omnizoo_gemma.common import FULL, SLIDING, decoder_names
from omnizoo_gemma.v4.attention import NormedAttention
from omnizoo_gemma.v4.mixture import MLPAndExperts
from omnizoo_gemma.v4.per_layer import LayerScalar, PerLayerEmbedding, PerLayerInput

BODY = "model.language_model"
DEFAULTS = {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
_OWN_KEYS = (
    *("global_head_dim", "attention_k_eq_v", "num_kv_shared_layers"),
    *("enable_moe_block", "num_experts", "hidden_size_per_layer_input"),
)


def decoder_spec(text: Mapping[str, Any]) -> DecoderSpec:
    if sees_ahead := bool(text.get("use_bidirectional_attention")):
        require_values(text, "the text config", use_bidirectional_attention="vision")
    types = _layer_types(text)
    spec = DecoderSpec.from_config(
        {**text, "layer_types": types},
        handles=_OWN_KEYS,
        names=decoder_names(BODY, head="lm_head"),
        qk_norm=True,
        embedding_scale=text["hidden_size"] ** 0.5,
        attention_scale=1.0,
        sees_ahead=sees_ahead,
    )
    embedding, layers = _per_layer_embedding(text, spec), []
    for index, (attention, mlp) in enumerate(spec.expand_layers()):
        lender = _lender(text, types, index)
        inputs = [PerLayerInput(layer=index, embedding=embedding, activation=spec.activation)] if embedding else []
        mixer = _attention(text, attention, index, types[index], lender)
        layers.append((mixer, _feed_forward(text, mlp, is_shared=lender is not None), *inputs, LayerScalar()))
    return replace(spec, layers=tuple(layers), before_layers=(embedding,) if embedding else ())


def dead_tensors(spec: DecoderSpec) -> tuple[str, ...]:
    """A layer that reads another's keys and values may still store what would make its own."""
    sharing = [index for index, layer in enumerate(spec.expand_layers()) if layer[0].borrows_from is not None]
    return tuple(f"{spec.names.layers}.{index}.self_attn.[kv]_*" for index in sharing)


def _layer_types(text: Mapping[str, Any]) -> list[str]:
    count = text["num_hidden_layers"]
    types = text.get("layer_types") or [SLIDING if (index + 1) % 6 else FULL for index in range(count)]
    if len(types) != count or not set(types) <= {FULL, SLIDING}:
        raise CheckpointError(f"layer_types must list {FULL} or {SLIDING} for each of the {count} layers.")
    return [*types[:-1], FULL]  # whatever the config says, as in transformers


def _lender(text: Mapping[str, Any], types: list[str], index: int) -> int | None:
    """The last layers read the keys and values of the last one of their type before them."""
    first_sharing = len(types) - (text.get("num_kv_shared_layers") or 0)
    if index < first_sharing:
        return None
    if not (alike := [earlier for earlier in range(first_sharing) if types[earlier] == types[index]]):
        raise CheckpointError(f"num_kv_shared_layers leaves layer {index} no {types[index]} layer to share with.")
    return alike[-1]


def _attention(text: Mapping[str, Any], plain: Any, index: int, kind: str, lender: int | None) -> NormedAttention:
    own = {**text, **_overrides(text, index, kind)}
    changes = {
        "head_size": own["head_dim"],
        "num_kv_heads": own["num_key_value_heads"],
        "rotary": Rotary.from_config(text, own["head_dim"], kind),
        "rule": replace(plain.rule, sees_ahead=plain.rule.sees_ahead and kind == SLIDING),
        "shares_layer": lender,
        "keys_give_values": kind == FULL and bool(text.get("attention_k_eq_v")),
    }
    return NormedAttention(**_fields_of(plain) | changes)


def _overrides(text: Mapping[str, Any], index: int, kind: str) -> Mapping[str, int]:
    """The heads of global layers have keys of their own in published configs, and are listed in re-saved ones."""
    if (listed := text.get("per_layer_config")) is not None:
        own: Mapping[str, int] = {int(layer): values for layer, values in listed.items()}.get(index, {})
        if others := sorted(own.keys() - {"head_dim", "num_key_value_heads"}):
            raise CheckpointError(f"per_layer_config sets {others[0]}, but only the heads may differ between layers.")
        return own
    if kind == SLIDING:
        return {}
    num_heads = text.get("attention_k_eq_v") and text.get("num_global_key_value_heads")
    return {"head_dim": text["global_head_dim"], "num_key_value_heads": num_heads or text["num_key_value_heads"]}


def _feed_forward(text: Mapping[str, Any], plain: Any, *, is_shared: bool) -> DecoderBlock[Tensor]:
    mlp: DecoderBlock[Tensor] = replace(
        plain, width=plain.width * (2 if is_shared and text.get("use_double_wide_mlp") else 1)
    )
    if not text.get("enable_moe_block"):
        return mlp
    if missing := [key for key in ("num_experts", "top_k_experts", "moe_intermediate_size") if not text.get(key)]:
        raise CheckpointError(f"The config sets enable_moe_block, so it needs {missing[0]}.")
    experts = StackedExperts(
        name="experts",
        num_experts=text["num_experts"],
        num_taken=text["top_k_experts"],
        width=text["moe_intermediate_size"],
        activation=plain.activation,
    )
    return MLPAndExperts(**_fields_of(mlp), experts=experts)


def _per_layer_embedding(text: Mapping[str, Any], spec: DecoderSpec) -> PerLayerEmbedding | None:
    if not (width := text["hidden_size_per_layer_input"]):
        return None
    if (vocab_size := text["vocab_size_per_layer_input"]) < spec.vocab_size:
        raise CheckpointError(f"vocab_size_per_layer_input is {vocab_size}, but there are {spec.vocab_size} tokens.")
    return PerLayerEmbedding(
        body=BODY,
        vocab_size=vocab_size,
        pad_token_id=text.get("pad_token_id") or 0,
        num_layers=spec.num_layers,
        width=width,
        eps=spec.norm_eps,
    )


def _fields_of(block: Any) -> dict[str, Any]:
    return {field.name: getattr(block, field.name) for field in fields(block)}
