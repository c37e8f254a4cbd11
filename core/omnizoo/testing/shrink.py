"""A published model's settings, shrunk into a tiny checkpoint with random weights."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from omnizoo.checkpoint import open_files
from omnizoo.checkpoint.shortened import SEEDS_FILE, grown
from omnizoo.startup.hf_overrides import apply_overrides
from omnizoo.testing.folders import SETTINGS_FILES, require_empty
from omnizoo.testing.seeds import seeds_for
from omnizoo.testing.tiny_config import tiny_changes
from omnizoo.types import InputError

_MOST_PARAMETERS = 200_000_000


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
    from omnizoo.testing.transformers_trace import read_config

    target = require_empty(folder)
    files = open_files(os.fspath(model), "config.json")
    original, overrides = files.json("config.json"), dict(overrides or {})
    # Only what changes is written, so that keys which the original leaves to their defaults stay out.
    changes = tiny_changes(original, read_config(files.folder).to_dict(), overrides)
    config = apply_overrides(_amended(original, changes), overrides)
    with TemporaryDirectory() as temporary:
        draft = Path(temporary)
        (draft / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        tensors = _stored_tensors(read_config(draft))
        seeds = seeds_for(tensors, seed)
        tensors |= {name: grown(own) for name, own in seeds.items()}
        save_file(tensors, draft / "model.safetensors", {"format": "pt"})
        (draft / SEEDS_FILE).write_text(json.dumps(seeds), encoding="utf-8")
        for name in filter(files.can_open, SETTINGS_FILES):
            shutil.copyfile(files.path(name), draft / name)
        shutil.copytree(draft, target, dirs_exist_ok=True, copy_function=shutil.copyfile)
    return target


def _amended(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Within the sections too, but no deeper."""
    names = (name for name in changes if isinstance(config.get(name), dict) and name != "per_layer_config")
    sections = {name: config[name] | changes[name] for name in names}
    return {**config, **changes, **sections}


def _stored_tensors(config: Any) -> dict[str, torch.Tensor]:
    """By the names and shapes that transformers saves, which are not always those of its modules."""
    from omnizoo.testing.transformers_trace import model_class

    def build() -> Any:
        return model_class(config).from_config(config, trust_remote_code=False)

    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in build().parameters())
    if count > _MOST_PARAMETERS:
        raise InputError(f"The shrunk model still has {count:,} parameters. Name its other sizes in overrides.")
    with torch.random.fork_rng(devices=[]), TemporaryDirectory() as folder:
        torch.manual_seed(0)
        build().float().save_pretrained(folder)
        return {name: tensor.clone() for name, tensor in load_file(Path(folder, "model.safetensors")).items()}
