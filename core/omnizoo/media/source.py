"""One item of media before it is decoded: its size is known, and its content can be hashed or loaded."""

import hashlib
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import numpy as np

from omnizoo.media.frame_selection import FrameUse
from omnizoo.types import InputError

MediaT = TypeVar("MediaT")
SizeT = TypeVar("SizeT")


class Source(ABC, Generic[MediaT, SizeT]):
    size: SizeT
    warnings: tuple[str, ...] = ()
    loading_bytes = 0
    """The most that `load` holds, here and in a worker, its result included."""
    hashing_bytes = 0
    """The same for `digest`."""

    @abstractmethod
    def digest(self) -> bytes:
        """A hash of the content, its shape, and the settings that it is decoded with."""

    @abstractmethod
    def load(self) -> MediaT:
        """Decode it. Raises `InputError` if it is damaged."""

    def text_layer(self) -> str:
        """The text that a PDF's page carries, if it can be read soon. It may be wrong, and serves only for drafts."""
        return ""

    def narrowed(self, use: FrameUse) -> "Source[MediaT, SizeT]":
        """The same video, which may load only the frames and pixels that are used. Its size and digest stay."""
        return self

    def load_unchanged(self, digest: bytes) -> MediaT:
        """Features are cached under the digest taken when the request came, so it must still hold."""
        media = self.load()
        require_same(self.digest(), digest)
        return media


def digest_of(*parts: object) -> bytes:
    """A hash of arrays, and of anything else by its `repr`."""
    details = [(part.shape, part.dtype.str) if isinstance(part, np.ndarray) else part for part in parts]
    digest = hashlib.sha256(ascii(details).encode())
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(np.ascontiguousarray(part).data)
    return digest.digest()


def require_same(digest: bytes, earlier: bytes) -> None:
    if digest != earlier:
        raise InputError("it changed while its request was waiting. Leave it as it is until then, or pass a copy.")
