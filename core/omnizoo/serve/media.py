"""Which media a request may name. The engine opens any string, so it is given only data URLs, bytes and `Path`s."""

import asyncio
import re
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
        try:
            async with asyncio.timeout(seconds := self._settings.max_fetch_seconds):
                return await off_loop(replace_payloads, chat, partial(self._vetted_payload, downloads))
        except TimeoutError:
            message = f"messages: the downloads take longer than --max-fetch-seconds ({seconds:g})."
            raise busy() if holding.is_waiting else RequestError(message, "messages", 422) from None
        finally:
            downloads.cancel()

    def _vetted_payload(self, downloads: Downloads, part: MediaInput) -> Any:
        if part.embedded or isinstance(part.payload, Audio | None):  # the engine opens nothing for these
            return part.payload
        if part.kind == "video" and isinstance(part.payload, list):
            return [self._vetted(frame, downloads) for frame in part.payload]
        return self._vetted(part.payload, downloads)

    def _vetted(self, source: Any, downloads: Downloads) -> str | bytes | Path:
        if isinstance(source, str):
            if _DATA_URL.match(source):  # decoded here, so that the body need not be kept
                return source if FRAME_LIST.match(source) else decode_data_url(source)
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
