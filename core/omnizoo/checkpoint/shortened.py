"""The shorter form in which a pack keeps a checkpoint: settings compressed, and random weights as their seeds."""

import hashlib
import json
import lzma
import math
import shutil
from pathlib import Path
from typing import TypedDict

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from omnizoo.types import CheckpointError

WEIGHTS_FILE, SEEDS_FILE = "model.safetensors", "seeds.json"
SEEDED_FILE, UNSEEDED_FILE = "seeded.json", "unseeded.safetensors"
"""These stand for the other two."""


class Seed(TypedDict):
    text: str
    shape: list[int]
    mean: float
    spread: float


def grown(seed: Seed) -> Tensor:
    """Evenly within `spread` of `mean`. Stored packs depend on every bit of this."""
    noise = hashlib.shake_128(seed["text"].encode()).digest(math.prod(seed["shape"]))
    steps = torch.frombuffer(bytearray(noise), dtype=torch.int8).view(seed["shape"])
    return steps.float().mul_(seed["spread"] / 128).add_(seed["mean"])


def expand(folder: Path, target: Path) -> None:
    """Write the ordinary checkpoint into an empty folder."""
    try:
        for path in filter(Path.is_file, folder.iterdir()):
            if path.name == SEEDED_FILE:
                tensors = {name: grown(seed) for name, seed in json.loads(path.read_bytes()).items()}
                save_file(tensors | load_file(folder / UNSEEDED_FILE), target / WEIGHTS_FILE, {"format": "pt"})
                shutil.copyfile(path, target / SEEDS_FILE)
            elif path.suffix == ".xz":
                (target / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
            elif path.name != UNSEEDED_FILE:
                shutil.copyfile(path, target / path.name)
    except (FileNotFoundError, KeyError, lzma.LZMAError, SafetensorError, TypeError, ValueError) as error:
        raise CheckpointError(f"The checkpoint {folder} is damaged ({error!r}). Record its pack again.") from None
