"""What tiny checkpoints and packs copy, and where they may be written."""

import os
from pathlib import Path

from omnizoo.types import CheckpointError, InputError

SETTINGS_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
)


def require_empty(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists and is not an empty folder. Remove it, or name another.")
    return path


def local_folder(folder: str | os.PathLike[str]) -> Path:
    if not (path := Path(folder).expanduser()).is_dir():
        raise CheckpointError(f"{path} is not a folder. Download the model, or use make_tiny_checkpoint.")
    return path
