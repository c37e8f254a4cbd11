"""A config's sizes, shrunk so that all that sets its layers apart is still there, within reach of a short prompt."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

Section = Mapping[str, Any]

_LEAST_LAYERS, _LONGEST_PERIOD, _WINDOW, _HEAD_SIZE = 3, 8, 8, 16
_DEPTHS = ("num_hidden_layers", "depth", "encoder_layers", "decoder_layers")
_HEADS = ("num_attention_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads")
_WIDTHS = ("embed_dim", "d_model", "hidden_size")
_MLP_WIDTHS = ("intermediate_size", "intermediate_size_mlp", "block_ff_dim", "encoder_ffn_dim", "decoder_ffn_dim")
_STREAM_WIDTHS = ("hidden_size", "out_hidden_size", "output_proj_dims", "block_dim", "conv_dim")
_ROPES = ("rope_parameters", "rope_scaling")
_WINDOWS = ("sliding_window", "attention_chunk_size", "floor_scale", "mamba_chunk_size")
_OTHER_SIZES = {
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), 3),
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
}
_GLOBAL = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
_UPPER_BOUNDS = {"n_group": 2, "topk_group": 1, "insert_layer_id": 1, "projector_hidden_size": 96}
# The ways in which a config sets some layers apart, beside a list with an entry for each.
_LAYER_NUMBERS = ("mlp_only_layers", "moe_layers", "full_attn_idxs", "cross_attention_layers")
_FIRST_LAYERS = ("first_k_dense_replace", "num_dense_layers")
_PERIODS = ("decoder_sparse_step", "moe_layer_freq")
_LAST_LAYERS = "num_kv_shared_layers"
_PER_LAYER = ("_types", "_pattern", "no_rope_layers", "intermediate_size")


def tiny_changes(stated: Section, filled: Section, overrides: Section) -> dict[str, Any]:
    """The keys to change in the `stated` config. `filled` is the same with transformers' defaults."""
    stated_text = stated.get("text_config") or stated
    text = _merged(stated_text, filled.get("text_config") or filled)
    width, own_overrides = _first(text, _WIDTHS), overrides.get("text_config") or overrides
    head_size, rotary = _head_size(text, stated_text, own_overrides)
    decoder = _stack(text, 4, head_size) | rotary | _layers(text, stated_text, own_overrides)

    def around(section: Section) -> dict[str, Any]:
        return {key: _first(decoder, _WIDTHS) for key in _STREAM_WIDTHS if section.get(key) == width}

    decoder = around(text) | decoder
    changes = _bounded(filled) | _feature_layers(filled)
    if "text_config" not in filled or ("hidden_size" in stated and "text_config" not in stated):
        changes |= {key: value for key, value in decoder.items() if key in stated or "text_config" not in filled}
    else:  # some have the decoder's keys twice
        twice = {key: value for key, value in decoder.items() if key in stated and "hidden_size" in stated}
        changes |= twice | {"text_config": decoder}
    for name, part in filled.items():
        if name != "text_config" and isinstance(part, Mapping) and part.keys() & set(_HEADS):
            own = stated.get(name) or {}
            # Towers and decoder get different widths, so that taking one for the other fails.
            tower = _merged(own, part)
            changes[name] = around(tower) | _stack(tower, 2, _HEAD_SIZE)
            changes[name] |= _layers(tower, own, overrides.get(name) or {})
    return changes


def _merged(stated: Section, filled: Section) -> Section:
    """transformers drops the keys that it turns into others."""
    return {**{key: value for key, value in stated.items() if not key.endswith("_config")}, **filled}


def _first(section: Section, keys: Sequence[str]) -> int:
    return next((int(section[key]) for key in keys if section.get(key)), 0)


def _head_size(text: Section, stated: Section, overrides: Section) -> tuple[int, dict[str, Any]]:
    """Lists among the rotary settings have an entry for each pair of a head's channels, or add up to their number."""
    filled = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if not any(isinstance(value, list) for value in filled.values()):
        return _HEAD_SIZE, {}
    size = text.get("head_dim") or _first(text, _WIDTHS) // _first(text, _HEADS)
    ropes = {key: stated[key] for key in _ROPES if "mrope_section" in (stated.get(key) or ())}
    if text.get("head_dim") or not ropes or overrides.keys() & {*_ROPES, *_WIDTHS, "head_dim"}:
        return size, {}
    factor = math.gcd(size // _HEAD_SIZE, *filled["mrope_section"])
    sections = {"mrope_section": [pairs // factor for pairs in filled["mrope_section"]]}
    return size // factor, {key: rope | sections for key, rope in ropes.items()}


def _stack(section: Section, num_heads: int, head_size: int) -> dict[str, Any]:
    # Where the head size has a key of its own, large heads need no wide stream.
    width = num_heads * (_HEAD_SIZE if section.get("head_dim") else head_size)
    sizes = _OTHER_SIZES | dict.fromkeys(_HEADS, num_heads) | dict.fromkeys(_MLP_WIDTHS, 3 * width)
    sizes |= {"head_dim": head_size, next((key for key in _WIDTHS if key in section), ""): width}
    is_grouped = section.get("num_key_value_heads") != _first(section, _HEADS)
    sizes["num_key_value_heads"] = num_heads // 2 if is_grouped else num_heads
    if "spatial_merge_size" in section and "patch_size" in section:  # such a tower's window is in pixels
        sizes["window_size"] = 2 * section["spatial_merge_size"] * section["patch_size"]
    # A window as long as the context is none, and a short one may be tied to other keys.
    context = section.get("max_position_embeddings") or float("inf")
    windows = {key: _WINDOW for key in _WINDOWS if 2 * _WINDOW < (section.get(key) or 0) < context}
    return {key: size for key, size in sizes.items() if section.get(key)} | windows | _bounded(section)


def _bounded(section: Section) -> dict[str, Any]:
    return {key: most for key, most in _UPPER_BOUNDS.items() if (section.get(key) or 0) > most}


def _feature_layers(config: Section) -> dict[str, Any]:
    """Which of a tower's states are read, counted from either end."""
    chosen = config.get("vision_feature_layer")
    if isinstance(chosen, list) and len(chosen) > 1:
        return {"vision_feature_layer": list(range(-min(len(chosen), _LEAST_LAYERS), 0))}
    return {"vision_feature_layer": -2} if isinstance(chosen, int) and abs(chosen) > _LEAST_LAYERS else {}


def _layers(section: Section, stated: Section, overrides: Section) -> dict[str, Any]:
    """Keeps a layer of each kind, and restates all that speaks of layers for those that are kept."""
    if not (depth := _first(section, _DEPTHS)):
        return {}
    lists = {
        key: value
        for key, value in section.items()
        if key.endswith(_PER_LAYER) and isinstance(value, list) and len(value) == depth
    }
    numbers = {key: section[key] for key in _LAYER_NUMBERS if section.get(key)}
    first_shared = depth - (section.get(_LAST_LAYERS) or 0)
    kinds = [
        (
            [value[layer] for value in lists.values()],
            [layer in value for value in numbers.values()],
            [layer < (section.get(key) or 0) for key in _FIRST_LAYERS],
            [(layer + 1) % section[key] == 0 for key in _PERIODS if section.get(key) in range(2, depth)],
            layer < first_shared,
        )
        for layer in range(depth)
    ]
    kept = _kept(kinds, _first(overrides, _DEPTHS) or len(overrides.get("layer_types") or ()))
    changes: dict[str, Any] = {key: [value[layer] for layer in kept] for key, value in lists.items()}
    changes.pop("intermediate_size", None)  # one width for all has been set
    changes |= {key: [new for new, old in enumerate(kept) if old in value] for key, value in numbers.items()}
    if kept == list(range(len(kept))):  # what the original leaves to a rule or a default, a plugin must still work out
        changes = {key: value for key, value in changes.items() if stated.get(key)}
    changes |= {key: len(kept) for key in _DEPTHS if section.get(key)}
    for key in (*_FIRST_LAYERS, "max_window_layers"):
        if section.get(key):
            changes[key] = sum(layer < section[key] for layer in kept)
    if first_shared < depth:
        changes[_LAST_LAYERS] = sum(layer >= first_shared for layer in kept)
    if stated.get("per_layer_config"):
        own = {int(layer): value for layer, value in stated["per_layer_config"].items()}
        changes["per_layer_config"] = {
            str(new): own[old] | {key: _OTHER_SIZES[name] for key, name in _GLOBAL.items() if key in own[old]}
            for new, old in enumerate(kept)
            if old in own
        }
    for key, value in section.items():
        if key.endswith("_indexes") and value:  # of a tower's layers that do something more than the others
            changes[key] = list(range(len(kept) - 1))[: len(value)]
    return changes


def _kept(kinds: Sequence[object], count: int) -> list[int]:
    """A pattern that repeats is kept whole once, so that the rule behind it still holds. `count` may be 0, for any."""
    firsts = [layer for layer, kind in enumerate(kinds) if kinds.index(kind) == layer]
    period = max(_LEAST_LAYERS, *(layer + 1 for layer in firsts if layer < _LONGEST_PERIOD))
    kept = list(dict.fromkeys([*firsts, *range(count or period)]))[: count or None]
    return sorted(min(layer, len(kinds) - 1) for layer in kept)
