"""A tokenizer of single bytes, for a checkpoint whose own is not at hand."""

import itertools
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from omnizoo.checkpoint import Files, open_files
from omnizoo.testing.folders import local_folder
from omnizoo.types import InputError

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_GROUPS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")


def write_stand_in_tokenizer(folder: str | os.PathLike[str], tokens: Mapping[str, int] | Iterable[str] = ()) -> Path:
    """Write a tokenizer.json that reads text byte by byte, and has the special tokens at the checkpoint's own ids.

    `tokens` are those that the folder's settings do not name or give no id. One without an id gets a free one.
    """
    target = local_folder(folder)
    if (target / "tokenizer.json").exists():
        raise InputError(f"{target} has a tokenizer.json already. Remove it to use a stand-in.")
    if isinstance(tokens, str):
        raise InputError(f"tokens must be a list of tokens or a dict of their ids, such as {[tokens]}.")
    files = open_files(str(target), "config.json")
    config = files.json("config.json")
    config = (config.get("text_config") or {}) | config
    settings = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
    named = _named_tokens(settings)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    ids = _stated_ids(files, config, named, tokens if isinstance(tokens, Mapping) else {})
    added = [text for text in dict.fromkeys([*ids, *named.values(), *tokens]) if text not in alphabet]
    taken = set(ids.values())
    free = (number for number in itertools.count() if number not in taken)
    ids |= zip((text for text in [*alphabet, *added] if text not in ids), free, strict=False)
    size = max(ids.values()) + 1
    if size > config.get("vocab_size", size):
        raise InputError(f"The stand-in needs {size} ids, but vocab_size is {config['vocab_size']}. Raise it.")
    ids |= {f"<unused {number}>": number for number in sorted(set(range(size)) - set(ids.values()))}

    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    listed = {token["content"]: token for token in settings.get("added_tokens_decoder", {}).values()}
    flags = {text: {"special": True, "normalized": False} | listed.get(text, {}) for text in added}
    tokenizer.add_tokens([AddedToken(text, **{f: own[f] for f in _FLAGS if f in own}) for text, own in flags.items()])
    if settings.get("add_bos_token") and (start := named.get("bos_token")):
        tokenizer.post_processor = processors.TemplateProcessing(f"{start} $A", special_tokens=[(start, ids[start])])
    tokenizer.save(str(target / "tokenizer.json"), pretty=False)
    # A model's own class would put its own pipeline round these bytes.
    generic = files.json("tokenizer_config.json") | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (target / "tokenizer_config.json").write_text(json.dumps(generic, indent=2), encoding="utf-8")
    return target


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """By the key that names each, such as `image_token`."""
    entries = {key: value for key, value in settings.items() if key.endswith("_token")}
    for group in _GROUPS:
        members = settings.get(group) or {}
        entries |= members if isinstance(members, dict) else {f"{group}.{n}": text for n, text in enumerate(members)}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in entries.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _stated_ids(
    files: Files, config: Mapping[str, Any], named: Mapping[str, str], given: Mapping[str, int]
) -> dict[str, int]:
    listed = files.json("tokenizer_config.json").get("added_tokens_decoder", {})
    ids = files.json("added_tokens.json") | {token["content"]: int(number) for number, token in listed.items()}
    for text, number in given.items():
        if not isinstance(number, int) or number < 0:
            raise InputError(f"The id of {text!r} must be an integer from 0 on, not {number!r}.")
        if ids.setdefault(text, number) != number or list(ids.values()).count(number) > 1:
            raise InputError(f"{text!r} cannot have the id {number}: it has another, or another token has that one.")
    for key, text in named.items():
        stated = config.get(f"{key}_id", config.get(f"{key}_index"))
        number = stated[0] if isinstance(stated, list) and stated else stated
        if isinstance(number, int) and number >= 0 and number not in ids.values():
            ids.setdefault(text, number)
    return ids
