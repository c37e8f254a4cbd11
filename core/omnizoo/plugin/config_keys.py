"""The keys of transformers' text configs that change a decoder's arithmetic: those that are read, and the others."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from omnizoo.blocks.rotary import Rotary, context_length_of, tables_by_layer_type
from omnizoo.layers import activation_named
from omnizoo.plugin.layer_config import FULL, SLIDING, num_experts

caller_contract: ContextVar[tuple[int, ...] | None] = ContextVar("caller_contract", default=None)
"""That of the plugin whose hook is running."""

_NOT_READ: dict[str, tuple[str, ...]] = {
    "activation": ("activation_function",),
    "attention_scale": ("query_pre_attn_scalar", "attention_multiplier"),
    "branch_scale": ("residual_multiplier", "scale_depth"),
    "embedding_scale": ("embedding_multiplier", "scale_emb", "scale_embedding"),
    "logit_scale": ("logit_scale", "logits_scaling", "lm_head_multiplier", "dim_model_base"),
    "norm_eps": ("norm_eps", "norm_epsilon", "layer_norm_eps", "layer_norm_epsilon", "layernorm_epsilon"),
    "output_gate": ("attn_output_gate",),
    "qk_norm": ("qk_norm", "use_qk_norm", "qk_layernorm"),
    "rotary": ("rotary_pct", "rotary_dim", "rotary_emb_base", "rope_ratio", "rope_interleave"),
    "sees_ahead": ("use_bidirectional_attention",),
    "sliding_rotary": ("rope_local_base_freq", "local_rope_theta"),
    "layers": (
        *("layer_types", "full_attention_interval", "num_experts", "num_local_experts"),
        *("n_routed_experts", "enable_moe_block", "no_rope_layers", "no_rope_layer_interval", "num_kv_shared_layers"),
        *("global_head_dim", "attention_k_eq_v", "hidden_size_per_layer_input", "kv_lora_rank", "clip_qkv", "alibi"),
        *("attention_chunk_size", "dual_chunk_attention_config", "use_parallel_residual", "parallel_attn"),
        "cross_attention_layers",
    ),
}
"""By the field of `DecoderSpec` that can say the same."""
HYBRID_KEYS = _NOT_READ["layers"][:4]
_FACTORS = (
    *("residual_multiplier", "embedding_multiplier", "scale_emb", "logit_scale", "logits_scaling"),
    *("lm_head_multiplier", "rope_ratio", "rotary_pct", "full_attention_interval"),
)


def read_fields(config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a `DecoderSpec`. The keys for those that are given are not looked at."""
    spec = _as_under_1_0(config, given) if caller_contract.get() == (1, 0) else dict(given)
    tables = tables_by_layer_type(config)
    has_two_tables = SLIDING in tables and tables[SLIDING] != tables.get(FULL)
    readers: dict[str, Callable[[], Any]] = {
        "vocab_size": lambda: config["vocab_size"],
        "hidden_size": lambda: config["hidden_size"],
        "mlp_size": lambda: _mlp_size(config),
        "num_layers": lambda: config["num_hidden_layers"],
        "num_heads": lambda: config["num_attention_heads"],
        "num_kv_heads": lambda: config.get("num_key_value_heads") or spec["num_heads"],
        "head_size": lambda: config.get("head_dim") or spec["hidden_size"] // spec["num_heads"],
        "context_length": lambda: context_length_of(config),
        "rotary": lambda: Rotary.from_config(config, spec["head_size"]),
        "norm_eps": lambda: config.get("rms_norm_eps", 1e-6),
        "activation": lambda: activation_named(config.get("hidden_activation") or config.get("hidden_act", "silu")),
        "qkv_bias": lambda: bool(config.get("attention_bias")),
        "output_bias": lambda: bool(config.get("attention_bias")),
        "mlp_bias": lambda: bool(config.get("mlp_bias")),
        "tied": lambda: bool(config.get("tie_word_embeddings")),
        "attention_soft_cap": lambda: config.get("attn_logit_softcapping") or None,
        "logit_soft_cap": lambda: config.get("final_logit_softcapping") or None,
        "sliding_window": lambda: _window(config, spec["context_length"]),
        "sliding_layers": lambda: _sliding_layers(config, spec["num_layers"]),
        "sliding_rotary": lambda: Rotary.from_config(config, spec["head_size"], SLIDING) if has_two_tables else None,
    }
    for name, read in readers.items():
        if name not in spec:
            spec[name] = read()
    return spec


def _as_under_1_0(config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """There, no other field followed one that was given, and a given rotary table served every layer."""
    spec: dict[str, Any] = {}
    if given.keys() & {"hidden_size", "num_heads", "head_size"} and {"hidden_size", "num_attention_heads"} <= {*config}:
        heads = config["num_attention_heads"]
        size = config.get("head_dim") or config["hidden_size"] // heads
        spec = {"num_kv_heads": config.get("num_key_value_heads") or heads, "head_size": size}
        if "rotary" not in given:
            spec["rotary"] = Rotary.from_config(config, size)
    if "rotary" in given:
        spec["sliding_rotary"] = None
        if "max_position_embeddings" in config:
            spec["context_length"] = config["max_position_embeddings"]
    return {**spec, **given}


def unread_keys(config: Mapping[str, Any], given: Mapping[str, Any], spec: Mapping[str, Any]) -> dict[str, str]:
    """Those that would change the result, each with the field that can say the same."""
    fields = {key: field for field, keys in _NOT_READ.items() if field not in given for key in keys}
    return {key: field for key, field in fields.items() if config.get(key) and not _changes_nothing(key, config, spec)}


def _changes_nothing(key: str, config: Mapping[str, Any], spec: Mapping[str, Any]) -> bool:
    value, size = config[key], spec["head_size"]
    if key == "layer_types":
        return set(value) <= {FULL, SLIDING}
    if key in _NOT_READ["norm_eps"]:
        return "rms_norm_eps" in config or bool(value == spec["norm_eps"])
    assumed = {
        **dict.fromkeys(_FACTORS, 1),
        **dict.fromkeys(("query_pre_attn_scalar", "rotary_dim", "global_head_dim"), size),
        "attention_multiplier": size**-0.5,
        "activation_function": spec["activation"],
        "dim_model_base": spec["hidden_size"],
    }
    return bool(value == assumed.get(key))


def _mlp_size(config: Mapping[str, Any]) -> int:
    size: int = (config.get("intermediate_size") or 0) if num_experts(config) else config["intermediate_size"]
    return size


def _window(config: Mapping[str, Any], context_length: int) -> int | None:
    # Configs that count `max_window_layers` have a switch too, which is off unless it is stated.
    is_on = config.get("use_sliding_window", "max_window_layers" not in config)
    window: int | None = config.get("sliding_window")
    return window if is_on and window and window < context_length else None


def _sliding_layers(config: Mapping[str, Any], num_layers: int) -> tuple[int, ...] | None:
    if types := config.get("layer_types"):
        return tuple(index for index, kind in enumerate(types) if kind == SLIDING)
    if pattern := config.get("sliding_window_pattern") or config.get("_sliding_window_pattern"):
        if isinstance(pattern, str):  # such as LLLG, for local and global
            return tuple(index for index in range(num_layers) if pattern[index % len(pattern)] == "L")
        return tuple(index for index in range(num_layers) if (index + 1) % pattern)
    first = config.get("max_window_layers")
    return None if first is None else tuple(range(first, num_layers))
