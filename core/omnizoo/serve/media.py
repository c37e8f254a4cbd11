"""Which media a request may name. The engine opens any string, so it is given only data URLs, bytes and `Path`s."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import url2pathname

from omnizoo.prompt.inputs import MediaInput, PromptInput
from omnizoo.protocol import RequestError
from omnizoo.protocol.payloads import replace_payloads
from omnizoo.serve.download import Downloads, Resolver, host_name, resolve
from omnizoo.serve.settings import ServerSettings
from omnizoo.types import Audio, InputError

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
        # Threads of their own, so that slow hosts hold up no request that needs none.
        self._threads = ThreadPoolExecutor(settings.max_concurrent_requests, "omnizoo-fetch")

    async def vet(self, chat: PromptInput) -> PromptInput:
        """The chat with each source replaced by what it may stand for. Raises `InputError`."""
        if not chat.media:
            return chat
        downloads = Downloads(self._allowed_hosts, self._resolver, self._settings.max_fetch_bytes)
        vet_part = partial(self._vetted_payload, downloads)
        work = asyncio.get_running_loop().run_in_executor(self._threads, replace_payloads, chat, vet_part)
        try:
            return await asyncio.wait_for(work, seconds := self._settings.max_fetch_seconds)
        except TimeoutError:
            message = f"messages: the downloads take longer than --max-fetch-seconds ({seconds:g})."
            raise RequestError(message, "messages", 422) from None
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
            if _DATA_URL.match(source):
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
