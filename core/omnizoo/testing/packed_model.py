"""A pack's checkpoint. It is an ordinary one while its files are small; larger ones are stored in a shorter form."""

import json
import lzma
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from omnizoo.testing.folders import SETTINGS_FILES
from omnizoo.testing.seeds import SEEDS_FILE, grown
from omnizoo.types import CheckpointError

_LARGEST_PLAIN_FILE = 2 << 20
_MODEL_FILES = ("config.json", *SETTINGS_FILES, "model*.safetensors*", "pytorch_model*.bin*")
_WEIGHTS, _SEEDED, _UNSEEDED = "model.safetensors", "seeded.json", "unseeded.safetensors"


def pack_model(source: Path, target: Path) -> None:
    target.mkdir(parents=True)
    for path in (path for pattern in _MODEL_FILES for path in source.glob(pattern)):
        is_large = path.stat().st_size > _LARGEST_PLAIN_FILE
        if is_large and path.name in SETTINGS_FILES:
            (target / f"{path.name}.xz").write_bytes(lzma.compress(path.read_bytes()))
        elif is_large and path.name == _WEIGHTS and (source / SEEDS_FILE).is_file():
            tensors, seeds = load_file(path), json.loads((source / SEEDS_FILE).read_bytes())
            # The weights may have been edited since they were made.
            seeds = {name: own for name, own in seeds.items() if name in tensors and _same(grown(own), tensors[name])}
            (target / _SEEDED).write_text(json.dumps(seeds), encoding="utf-8")
            save_file({name: tensor for name, tensor in tensors.items() if name not in seeds}, target / _UNSEEDED)
        else:
            shutil.copyfile(path, target / path.name)


@contextmanager
def unpacked_model(model: Any) -> Iterator[Any]:
    """A pack's checkpoint as an ordinary one. Any other model is given back as it is."""
    folder = Path(model).expanduser() if isinstance(model, str | os.PathLike) and model else None
    shortened = (_SEEDED, *(f"{name}.xz" for name in SETTINGS_FILES))
    if folder is None or not any(os.path.isfile(folder / name) for name in shortened):
        yield model
        return
    with TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        target = Path(temporary)
        try:
            for path in filter(Path.is_file, folder.iterdir()):
                if path.name == _SEEDED:
                    tensors = {name: grown(seed) for name, seed in json.loads(path.read_bytes()).items()}
                    save_file(tensors | load_file(folder / _UNSEEDED), target / _WEIGHTS, {"format": "pt"})
                elif path.name in shortened:
                    (target / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
                elif path.name != _UNSEEDED:
                    shutil.copyfile(path, target / path.name)
        except (FileNotFoundError, KeyError, lzma.LZMAError, SafetensorError, TypeError, ValueError) as error:
            raise CheckpointError(f"The checkpoint {folder} is damaged ({error!r}). Record its pack again.") from None
        yield temporary


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)
