"""Which media a request may name. The engine opens any string, so it is given only data URLs, bytes and `Path`s."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import url2pathname

from omnizoo.media.urls import decode_data_url
from omnizoo.media.videos import FRAME_LIST
from omnizoo.prompt.inputs import MediaInput, PromptInput
from omnizoo.protocol import RequestError
from omnizoo.protocol.payloads import replace_payloads
from omnizoo.serve.download import Downloads, Resolver, host_name, resolve
from omnizoo.serve.holding import Holding, busy
from omnizoo.serve.settings import ServerSettings
from omnizoo.types import Audio, InputError
from omnizoo.work import off_loop

_DATA_URL = re.compile(r"\s*data:", re.IGNORECASE)
_WEB_URL = re.compile(r"\s*https?://", re.IGNORECASE)
_LOCAL_FILE = re.compile(r"\s*(?:(?P<scheme>file:(?://(?:localhost)?)?))?(?P<path>/.*)", re.IGNORECASE | re.DOTALL)


class MediaGuard:
    def __init__(self, settings: ServerSettings, local_folder: str | None, resolver: Resolver = resolve) -> None:
        self._settings, self._resolver = settings, resolver
        self._allowed_hosts = {host_name(host) for host in settings.allowed_media_domains or ()}
        self._folder = Path(local_folder).expanduser().resolve() if local_folder else None
        if self._folder and not self._folder.is_dir():
            raise InputError(f"--allowed-local-media-path {local_folder} is not a folder. Check the path.")

    async def vet(self, chat: PromptInput, holding: Holding) -> PromptInput:
        """The chat with each source replaced by what it may stand for. Raises `InputError`."""
        if not chat.media:
            return chat
        downloads = Downloads(self._allowed_hosts, self._resolver, self._settings.max_fetch_bytes, holding)
        num_waits = holding.num_waits
        try:
            async with asyncio.timeout(seconds := self._settings.max_fetch_seconds):
                return await off_loop(_with_sources, chat, partial(self._vetted, downloads))
        except TimeoutError:
            message = f"messages: the downloads take longer than --max-fetch-seconds ({seconds:g})."
            raise busy() if holding.num_waits > num_waits else RequestError(message, "messages", 422) from None
        finally:
            downloads.cancel()

    def _vetted(self, downloads: Downloads, source: Any) -> str | bytes | Path:
        if isinstance(source := _unpacked(source), bytes):
            return source
        if isinstance(source, str):
            if FRAME_LIST.match(source):
                return source
            if _WEB_URL.match(source):
                return downloads.get(source.strip())
            if local := _LOCAL_FILE.fullmatch(source):
                return self._local_file(url2pathname(local["path"]) if local["scheme"] else local["path"])
        raise InputError("the source must be a data, http, https or file URL, such as data:image/png;base64,DATA.")

    def _local_file(self, name: str) -> Path:
        """The answer does not tell whether a file outside the folder exists."""
        if self._folder is None:
            raise InputError("local files are read only under --allowed-local-media-path. Send a data URL.")
        try:
            if (path := Path(name).resolve()).is_relative_to(self._folder):
                return path
        except (OSError, ValueError, RuntimeError):
            pass
        raise InputError("the file is not under --allowed-local-media-path. Send a data URL.")


def unpack(chat: PromptInput) -> PromptInput:
    """With its data URLs decoded, so that the body need not be kept while it downloads. It must still be vetted."""
    return _with_sources(chat, _unpacked) if chat.media else chat


def _unpacked(source: Any) -> Any:
    is_file = isinstance(source, str) and _DATA_URL.match(source) and not FRAME_LIST.match(source)
    return decode_data_url(source) if is_file else source


def _with_sources(chat: PromptInput, change: Callable[[Any], Any]) -> PromptInput:
    def payload_for(part: MediaInput) -> Any:
        if part.embedded or isinstance(part.payload, Audio | None):  # the engine opens nothing for these
            return part.payload
        if part.kind == "video" and isinstance(part.payload, list):
            return [change(frame) for frame in part.payload]
        return change(part.payload)

    return replace_payloads(chat, payload_for)
