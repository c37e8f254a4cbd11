"""A published model's settings, shrunk into a tiny checkpoint with random weights."""

import json
import math
import os
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from omnizoo.checkpoint import open_files
from omnizoo.startup.hf_overrides import apply_overrides
from omnizoo.testing.folders import SETTINGS_FILES, require_empty
from omnizoo.types import InputError

_NUM_LAYERS = 3
_MOST_PARAMETERS = 200_000_000
_DEPTHS = ("num_hidden_layers", "depth", "encoder_layers")
_HEADS = ("num_attention_heads", "num_heads", "encoder_attention_heads")
_WIDTHS = ("embed_dim", "d_model", "hidden_size")
_MLP_WIDTHS = ("intermediate_size", "encoder_ffn_dim")
_OUTPUT_WIDTHS = ("hidden_size", "out_hidden_size")
_OTHER_SIZES = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "num_experts": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
}


def make_tiny_checkpoint(
    model: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Path:
    """Write a narrow, shallow copy of a model that transformers knows, with random weights, into a new folder.

    `model` is a folder or a hub name; its weights are not needed. `overrides` go into the config after shrinking.
    """
    from omnizoo.testing.transformers_trace import model_class, read_config

    target = require_empty(folder)
    files = open_files(os.fspath(model), "config.json")
    original, changes = files.json("config.json"), _shrunk(read_config(files.folder).to_dict())
    if "hidden_size" in original:  # older configs have the decoder's keys at the top, and some have them twice
        decoder = changes["text_config"] if "text_config" in original else changes.pop("text_config", {})
        changes |= {key: value for key, value in decoder.items() if key in original}
    # Only what changes is written, so that keys which the original leaves to their defaults stay out.
    config = apply_overrides(apply_overrides(original, changes), dict(overrides or {}))
    with TemporaryDirectory() as temporary:
        draft = Path(temporary)
        (draft / "config.json").write_text(text := json.dumps(config, indent=2), encoding="utf-8")
        shrunk = read_config(draft)
        _random_model(partial(model_class(shrunk).from_config, shrunk, trust_remote_code=False), seed).save_pretrained(
            draft
        )
        (draft / "config.json").write_text(text, encoding="utf-8")
        (draft / "generation_config.json").unlink(missing_ok=True)
        for name in filter(files.can_open, SETTINGS_FILES):
            shutil.copyfile(files.path(name), draft / name)
        shutil.copytree(draft, target, dirs_exist_ok=True, copy_function=shutil.copyfile)
    return target


def _shrunk(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys to change. Towers and decoder get different widths, so that taking one for the other fails."""
    text = config.get("text_config") or config
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    # Lists among the rotary settings have an entry for each pair of a head's channels, or add up to their number.
    keeps_heads = any(isinstance(value, list) for value in rope.values())
    head_size = (text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]) if keeps_heads else 16
    decoder = _shrunk_stack(text, 4, head_size)
    if text.get("num_key_value_heads") not in (None, text["num_attention_heads"]):
        decoder["num_key_value_heads"] = 2
    elif "num_key_value_heads" in text:
        decoder["num_key_value_heads"] = 4
    changes = {"text_config": decoder} if "text_config" in config else decoder
    for name, tower in config.items():
        if name != "text_config" and isinstance(tower, Mapping) and tower.keys() & set(_HEADS):
            outputs = {key: decoder["hidden_size"] for key in _OUTPUT_WIDTHS if tower.get(key) == text["hidden_size"]}
            changes[name] = outputs | _shrunk_stack(tower, 2, 16)
    return changes


def _shrunk_stack(section: Mapping[str, Any], num_heads: int, head_size: int) -> dict[str, Any]:
    # Where the head size has a key of its own, large heads need no wide stream.
    width = num_heads * (16 if section.get("head_dim") else head_size)
    sizes = (
        _OTHER_SIZES | dict.fromkeys(_DEPTHS, _NUM_LAYERS) | dict.fromkeys(_HEADS, num_heads) | {"head_dim": head_size}
    )
    sizes |= dict.fromkeys(_MLP_WIDTHS, 3 * width) | {next((key for key in _WIDTHS if key in section), ""): width}
    changes: dict[str, Any] = {key: size for key, size in sizes.items() if section.get(key)}
    for key, value in section.items():
        if key == "layer_types" and value:
            changes[key] = (list(dict.fromkeys(value)) * _NUM_LAYERS)[:_NUM_LAYERS]  # every kind of layer
        elif key.endswith("_indexes") and value:  # of the layers that do something more than the others
            changes[key] = list(range(_NUM_LAYERS - 1))[: len(value)]
    return changes


def _random_model(build: Callable[[], Any], seed: int) -> Any:
    """transformers starts norms at one and biases at zero, which would hide a plugin that forgets them."""
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in build().parameters())
    if count > _MOST_PARAMETERS:
        raise InputError(f"The shrunk model still has {count:,} parameters. Name its other sizes in overrides.")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = build().float()
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 1 / math.sqrt(parameter[0].numel()))
            else:
                parameter.normal_(1 if name.endswith("weight") else 0, 0.2)
    return model
