"""What a GGUF and its mmproj say of themselves."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml  # type: ignore[import-untyped, unused-ignore]
from gguf import TokenType

from omnizoo.checkpoint.files import Files
from omnizoo.checkpoint.gguf.blocks import FLOAT_TYPES, block_type
from omnizoo.checkpoint.gguf.checkpoint import REMEDY
from omnizoo.checkpoint.gguf.finding import Found
from omnizoo.checkpoint.gguf.header import Entry, read_header
from omnizoo.checkpoint.gguf.mapping import GgufMapping
from omnizoo.checkpoint.gguf.tensors import GgufTensors
from omnizoo.log import logger
from omnizoo.types import CheckpointError

_HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"


class Gguf:
    """The headers of a language model's shards, and of its mmproj."""

    def __init__(self, found: Found, mmproj: str | None, *, text_only: bool, may_download: bool) -> None:
        def fetched(name: str) -> Path:
            if not may_download and found.files.has(name) and not (found.files.folder / name).is_file():
                raise CheckpointError(f"Only {name} tells its own sizes, and it is not downloaded. Run the model once.")
            return found.files.path(name)

        self.found, self.name = found, found.name
        headers = [read_header(fetched(name)) for name in found.shards()]
        self.metadata = headers[0].metadata
        self.entries = {name: entry for header in headers for name, entry in header.entries.items()}
        if len(self.entries) < self.metadata.get("split.tensors.count", 0):
            raise CheckpointError(f"{self.name} is one shard of several. Keep their names, like a-00001-of-00002.gguf.")
        if any("hadamard" in key for key in self.metadata):
            raise CheckpointError(f"{self.name} has Hadamard-rotated weights, which cannot be read. Take a plain GGUF.")
        stops = (self.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
        self.stop_tokens = [token for token in stops if isinstance(token, int)]
        self.is_text_only, self.is_mmproj_given = text_only, bool(mmproj)
        self.mmproj = None if text_only else mmproj or found.mmproj()
        self.mmproj_entries: dict[str, Entry] = {}
        if self.mmproj:
            path = Path(mmproj).expanduser() if mmproj else None
            header = read_header(path if path and path.is_file() else fetched(self.mmproj))
            if header.metadata.get("general.architecture") != "clip":
                raise CheckpointError(f"{self.mmproj} is not an mmproj. Name the file with the encoders as mmproj=.")
            self.mmproj_entries = _unswapped(header.entries)
        for stored in sorted({e.type for e in (self.entries | self.mmproj_entries).values()} - FLOAT_TYPES.keys()):
            if change := block_type(stored).change:
                logger.info("The %s weights of %s are %s, and take more memory.", stored.name, self.name, change)

    def tensors(self, mapping: GgufMapping | None = None, *, with_mmproj: bool = True) -> GgufTensors:
        return GgufTensors(self.entries | (self.mmproj_entries if with_mmproj else {}), mapping)

    def check_vocabulary(self, spelling_of: Callable[[int], str | None], origin: str) -> None:
        """The converter respells or invents the tokens of other types. Once checked, the long lists are dropped."""
        tokens, types = (self.metadata.get(f"tokenizer.ggml.{key}", ()) for key in ("tokens", "token_type"))
        self.metadata = {key: value for key, value in self.metadata.items() if not key.startswith("tokenizer.ggml.")}
        for number, (token, kind) in enumerate(zip(tokens, types, strict=False)):
            if token != (known := spelling_of(number)) and (
                kind == TokenType.NORMAL or (kind == TokenType.CONTROL and known is not None)
            ):
                raise CheckpointError(
                    f"Token {number} is {token!r} in {self.name}, but {known!r} in the tokenizer of {origin}. "
                    "Pass tokenizer= with the model that the GGUF was made from."
                )

    def settings(self, open_files: Callable[[str], Files], tokenizer: Files | None) -> tuple[Files, str]:
        """Where config.json and its companions are, and how they were found."""
        beside = self.found.files
        if beside.can_open("config.json") and beside.can_open("tokenizer.json"):
            return beside, "the files beside it"
        if tokenizer and tokenizer.can_open("config.json"):
            return tokenizer, f"{tokenizer.name}, given as tokenizer="
        if tokenizer and beside.can_open("config.json"):
            return beside, "the files beside it"
        faults = []
        for base, witness in self._base_models():
            try:
                return open_files(base), f"{base}, which its {witness} names"
            except CheckpointError as error:
                faults.append(f"Its {witness} names {base}: {error}")
        lead = f"{self.name} needs its original's config.json and tokenizer.json, which are not beside it. {REMEDY}."
        raise CheckpointError("\n".join([lead, *(faults or ["It names no base model."])]))

    def _base_models(self) -> Iterator[tuple[str, str]]:
        """The card comes first: the metadata is copied from the original's own card, and so may name its parent."""
        if self.found.files.can_open("README.md"):
            front = re.match(r"---\n(.*?)\n---", self.found.files.text("README.md"), re.DOTALL)
            try:
                card = yaml.safe_load(front[1]) if front else None
            except yaml.YAMLError:
                card = None
            base = card.get("base_model") if isinstance(card, dict) else None
            base = base[0] if isinstance(base, list) and len(base) == 1 else base
            if isinstance(base, str) and re.fullmatch(_HUB_NAME, base):
                yield base, "model card"
        url = str(self.metadata.get("general.base_model.0.repo_url"))
        if match := re.fullmatch(rf"https://huggingface\.co/({_HUB_NAME})/?", url):
            yield match[1], "metadata"


def _unswapped(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Older converters called a tower's first MLP layer `ffn_down`, and its second `ffn_up`."""
    norm, up = entries.get("v.blk.0.ln1.weight"), entries.get("v.blk.0.ffn_up.weight")
    if not norm or not up or up.shape[-1:] == norm.shape:
        return entries
    others = {"up": "down", "down": "up"}
    return {
        re.sub(r"^(v\.blk\.\d+\.ffn_)(up|down)\b", lambda match: match[1] + others[match[2]], name): entry
        for name, entry in entries.items()
    }
