"""A pack's checkpoint. It is an ordinary one while its files are small; larger ones are stored in a shorter form."""

import json
import lzma
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from omnizoo.checkpoint.shortened import SEEDED_FILE, SEEDS_FILE, UNSEEDED_FILE, WEIGHTS_FILE, grown
from omnizoo.testing.folders import SETTINGS_FILES

_LARGEST_PLAIN_FILE = 2 << 20
_MODEL_FILES = ("config.json", *SETTINGS_FILES, "model*.safetensors*", "pytorch_model*.bin*")


def pack_model(source: Path, target: Path) -> None:
    target.mkdir(parents=True)
    for path in (path for pattern in _MODEL_FILES for path in source.glob(pattern)):
        is_large = path.stat().st_size > _LARGEST_PLAIN_FILE
        if is_large and path.name in SETTINGS_FILES:
            (target / f"{path.name}.xz").write_bytes(lzma.compress(path.read_bytes()))
        elif is_large and path.name == WEIGHTS_FILE and (source / SEEDS_FILE).is_file():
            tensors, seeds = load_file(path), json.loads((source / SEEDS_FILE).read_bytes())
            # The weights may have been edited since they were made.
            seeds = {name: own for name, own in seeds.items() if name in tensors and _same(grown(own), tensors[name])}
            (target / SEEDED_FILE).write_text(json.dumps(seeds), encoding="utf-8")
            save_file({name: tensor for name, tensor in tensors.items() if name not in seeds}, target / UNSEEDED_FILE)
        else:
            shutil.copyfile(path, target / path.name)


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)
