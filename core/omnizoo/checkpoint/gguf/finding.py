"""Which files a model's name means, if it means a GGUF."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from omnizoo.checkpoint.files import Files
from omnizoo.types import CheckpointError

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_TYPE = re.compile(r"(?:^|(?<=[-._]))((?:UD-)?(?:[IT]?Q\d\w*|BF16|FP?16|FP?32|MXFP4\w*))$", re.IGNORECASE)
_MMPROJ_TYPES = ("F16", "BF16", "F32", "Q8_0")
"""By preference."""
_OTHER_WEIGHTS = re.compile(r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?")


class Found(NamedTuple):
    files: Files
    name: str
    """Of the language model's file, or its first shard."""

    def shards(self) -> list[str]:
        if not (match := _SHARD.search(self.name)):
            return [self.name]
        return [_SHARD.sub(f"-{index + 1:05}-of-{match[2]}", self.name) for index in range(int(match[2]))]

    def vouches_for(self, mmproj: str) -> bool:
        """By names, since the towers of a model and of one that was tuned from it have the same shapes."""
        own, named = _model_of(self.name), _model_of(mmproj)
        if not named or named.startswith("model"):
            return {_model_of(name) for name in _models(self.files)} <= {own}
        return own in named or named in own

    def mmproj(self) -> str | None:
        """A folder may hold several models, so one that is named after this model comes first."""
        places = PurePosixPath(self.name).parents
        names = [n for n in _ggufs(self.files) if _is_mmproj(n) and PurePosixPath(n).parent in places]
        models = {_model_of(name) for name in _models(self.files)}
        own = _model_of(self.name)
        names = [n for n in names if _model_of(n) == own] or [n for n in names if _model_of(n) not in models]
        if len(set(map(_model_of, names))) > 1:
            raise CheckpointError(
                f"Any of {', '.join(names)} may belong to {self.name}. Choose one with mmproj=, "
                "or none with language_model_only=True."
            )
        ranks = {kind: rank for rank, kind in enumerate(_MMPROJ_TYPES)}
        return min(names, key=lambda name: ranks.get(_type_of(name), len(ranks)), default=None)


def find_gguf(model: str, open_files: Callable[[str], Files], *, is_certain: bool) -> Found | None:
    """`model` is a file, or a folder or hub repository with an optional `:TYPE` or `:FILE`.

    A repository is looked at only if something says that it holds GGUFs: a type, its name, or `is_certain`.
    """
    path = Path(model).expanduser()
    if path.suffix.lower() == ".gguf" and (path.is_file() or ":" not in model[2:]) and not path.is_dir():
        if not path.is_file():
            raise CheckpointError(f"There is no file {model}. For one on the hub, give REPOSITORY:{path.name}.")
        if _is_mmproj(path.name):
            raise CheckpointError(f"{model} holds only the encoders. Give the language model's GGUF, beside it.")
        return Found(open_files(str(path.parent)), path.name)
    tagged = None if path.exists() else re.fullmatch(r"(.{2,}):(\w[\w./-]*)", model)
    place, tag = tagged.groups() if tagged else (model, "")
    is_certain = is_certain or bool(tag)
    if not (is_certain or (any(path.glob("*.gguf")) if path.is_dir() else "gguf" in path.name.lower())):
        return None
    files = open_files(place)
    names = _models(files)
    is_original = any(map(_OTHER_WEIGHTS.fullmatch, files.names())) or (not names and files.has("config.json"))
    return None if is_original and not is_certain else Found(files, _choose(files.name, names, tag))


def _choose(place: str, names: Sequence[str], tag: str) -> str:
    if not names:
        raise CheckpointError(f"{place} has no GGUF of a language model.")
    exact = [name for name in names if not tag or tag == name or tag.upper() == _type_of(name)]
    chosen = exact or [name for name in names if f"UD-{tag.upper()}" == _type_of(name)]
    if len(chosen) == 1:
        return chosen[0]
    types = [_type_of(name) for name in names]
    choices = chosen or names if not all(types) or len(set(types)) < len(types) else types
    fault = "several GGUFs" if chosen else f"no GGUF of the type {tag}"
    raise CheckpointError(f"{place} has {fault}. End its name with a colon and one of {', '.join(choices)}.")


def _ggufs(files: Files) -> list[str]:
    """Not the hidden ones, such as those that macOS puts beside each file on a foreign drive."""
    return [name for name in files.ending_in(".gguf") if "/." not in f"/{name}"]


def _models(files: Files) -> list[str]:
    """Each by its first shard, even if that is missing."""
    names = (name for name in _ggufs(files) if not _is_mmproj(name) and "imatrix." not in name)
    return list(dict.fromkeys(_SHARD.sub(r"-00001-of-\2", name) for name in names))


def _is_mmproj(name: str) -> bool:
    return "mmproj" in _stem(name).lower()


def _stem(name: str) -> str:
    return PurePosixPath(_SHARD.sub("", name)).stem


def _type_of(name: str) -> str:
    return match[1].upper() if (match := _TYPE.search(_stem(name))) else ""


def _model_of(name: str) -> str:
    return re.sub(r"mmproj|[-._]", "", _TYPE.sub("", _stem(name)).lower())
