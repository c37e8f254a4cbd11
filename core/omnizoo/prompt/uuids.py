"""`multi_modal_uuids`: a name that stands for an item's content, so that it is neither hashed nor sent again."""

import hashlib
import threading
from collections import OrderedDict
from typing import Any

from omnizoo.media.frame_selection import FrameUse
from omnizoo.media.source import Source
from omnizoo.types import InputError

_NAMES_KEPT = 65536
_NOT_CACHED = "its uuid is not in the cache, or no longer. Send the item itself along with the uuid."


class _Named(Source[Any, Any]):
    def __init__(self, name: str, size: Any, warnings: tuple[str, ...], content: Source[Any, Any] | None) -> None:
        self.size, self.warnings = size, warnings
        self._name, self._content = name, content
        self.loading_bytes = content.loading_bytes if content else 0

    def digest(self) -> bytes:
        return hashlib.sha256(b"uuid" + self._name.encode()).digest()

    def text_layer(self) -> str:
        return self._content.text_layer() if self._content else ""

    def narrowed(self, use: FrameUse) -> Source[Any, Any]:
        return _Named(self._name, self.size, self.warnings, self._content and self._content.narrowed(use))

    def load(self) -> Any:
        if self._content is None:
            raise InputError(_NOT_CACHED)
        return self._content.load()


class Uuids:
    """Remembers the sizes behind recent names, since a prompt cannot be laid out without them."""

    def __init__(self) -> None:
        self._known: OrderedDict[str, list[Source[Any, Any]]] = OrderedDict()
        self._lock = threading.Lock()

    def named(self, scope: object, sources: list[Source[Any, Any]] | None) -> list[Source[Any, Any]]:
        """The pages of one item under its name, or those remembered. `scope` has the uuid and all that qualifies it."""
        name = hashlib.sha256(ascii(scope).encode()).hexdigest()
        with self._lock:
            if sources is None:
                if name not in self._known:
                    raise InputError(_NOT_CACHED)
                self._known.move_to_end(name)
                return self._known[name]
            self._known[name] = [_Named(f"{name} {page}", s.size, s.warnings, None) for page, s in enumerate(sources)]
            self._known.move_to_end(name)
            if len(self._known) > _NAMES_KEPT:
                self._known.popitem(last=False)
        return [_Named(f"{name} {page}", s.size, s.warnings, s) for page, s in enumerate(sources)]
