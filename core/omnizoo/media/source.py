"""One item of media before it is decoded: its size is known, and its content can be hashed or loaded."""

import hashlib
from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from omnizoo.media.sampling import FrameUse
from omnizoo.types import InputError

MediaT = TypeVar("MediaT")
SizeT = TypeVar("SizeT")


class Source(ABC, Generic[MediaT, SizeT]):
    size: SizeT
    warnings: tuple[str, ...] = ()

    @abstractmethod
    def digest(self) -> bytes:
        """A hash of the content, its shape, and the settings that it is decoded with."""

    @abstractmethod
    def load(self) -> MediaT:
        """Decode it. Raises `InputError` if it is damaged."""

    def narrowed(self, use: FrameUse) -> "Source[MediaT, SizeT]":
        """The same video, which may load only the frames and pixels that are used. Its size and digest stay."""
        return self

    def load_unchanged(self, digest: bytes) -> MediaT:
        """Features are cached under the digest taken when the request came, so it must still hold."""
        media = self.load()
        if self.digest() != digest:
            raise InputError("it changed while its request was waiting. Leave it as it is until then, or pass a copy.")
        return media


def digest_array(array: NDArray[Any], *details: object) -> bytes:
    digest = hashlib.sha256(repr((array.shape, array.dtype.str, details)).encode())
    digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
