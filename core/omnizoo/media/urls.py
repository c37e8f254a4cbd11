"""The bytes that a data URL holds, or that an http(s) URL leads to."""

import base64
import gzip
import io
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

from omnizoo.media.settings import MediaLimits
from omnizoo.types import InputError

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse

_CHUNK_BYTES = 1 << 20
_MOST_REDIRECTS = 10
_SILENCE_SECONDS = 60
_WHOLE_FILE = (200, 201, 203)
_URL_PUNCTUATION = "%/:?=&@!$'()*+,;~[]"
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class DownloadError(InputError):
    """The URL was acceptable, but gave no file."""


def decode_data_url(url: str) -> bytes:
    """Base64 may be wrapped, unpadded, URL-safe or percent-encoded. The declared type is not trusted."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise InputError("the data URL has no comma. Write it as data:image/png;base64,DATA.")
    data = unquote_to_bytes(payload.encode(errors="replace"))
    if "base64" not in (word.strip() for word in header.lower().partition(":")[2].split(";")):
        return data
    if data.startswith((b"b'", b'b"')):
        raise InputError("the data URL holds b'...', the repr of Python bytes. Call .decode() on the base64 first.")
    digits = data.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError as error:
        raise InputError(f"the data URL is not valid base64: {error}.") from None


def fetch(url: str, limits: MediaLimits, bytes_limit: str) -> bytes:
    """A URL of the user's own, which may lead anywhere, through the environment's proxy."""
    import urllib3

    started, outcome = time.monotonic(), Future[bytes]()

    def send(url: SplitResult, headers: dict[str, str]) -> "BaseHTTPResponse":
        pools = urllib3.PoolManager()
        if (proxy := getproxies().get(url.scheme)) and not proxy_bypass(url.netloc):
            address, login = _without_login(proxy if "://" in proxy else f"http://{proxy}", "Proxy-Authorization")
            pools = urllib3.ProxyManager(address.geturl(), proxy_headers=login)
        request = partial(pools.request, retries=False, redirect=False, preload_content=False)
        return request("GET", url.geturl(), headers=headers, timeout=min(_SILENCE_SECONDS, limits.max_download_seconds))

    def require_time() -> None:
        limits.require("max_download_seconds", time.monotonic() - started, "the download takes too long")

    def admit(num_bytes: int) -> None:
        limits.require(bytes_limit, num_bytes, f"it has {num_bytes} bytes or more")
        require_time()

    def run() -> None:
        try:
            outcome.set_result(download(url, send, admit, _MOST_REDIRECTS))
        except Exception as error:
            outcome.set_exception(error)

    # Socket timeouts bound each read, not their sum, and do not cover the look-up of the host.
    threading.Thread(target=run, name="omnizoo-fetch", daemon=True).start()
    try:
        return outcome.result(limits.max_download_seconds)
    except (TimeoutError, DownloadError):
        require_time()
        raise


def download(
    url: str,
    send: Callable[[SplitResult, dict[str, str]], "BaseHTTPResponse"],
    admit: Callable[[int], None],
    max_redirects: int,
) -> bytes:
    """`send` makes each hop's request, and `admit` hears how large the content is so far. Either may refuse."""
    try:
        for hop in range(max_redirects + 1):
            parts, login = _without_login(url, "Authorization")
            if parts.scheme not in ("http", "https") or not parts.hostname:
                fault = f"redirects to {parts.scheme}:" if hop else "is incomplete"
                raise InputError(f"the URL {fault}, and it must be http or https with a host.")
            with send(parts, {"User-Agent": "omnizoo", "Accept": "*/*", **login}) as response:
                if response.status in _WHOLE_FILE:
                    return _content(response, admit)
                if response.status // 100 != 3 or not (location := response.headers.get("Location")):
                    raise DownloadError(f"the URL cannot be fetched: the server answers {response.status}. Check it.")
            # Headers are read as Latin-1, whatever their bytes mean.
            url = urljoin(url, quote(location, _URL_PUNCTUATION + "#", "latin-1"))
    except InputError:
        raise
    except Exception as error:  # of URLs, names, sockets, TLS, HTTP or gzip
        # Only the system's own words or the error's name, since a message may quote what the host has sent.
        cause = next((part for part in (error.__cause__, *error.args) if isinstance(part, Exception)), error)
        reason = getattr(cause, "strerror", None) or type(cause).__name__
        raise DownloadError(f"the URL cannot be fetched ({reason}). Check it.") from None
    raise DownloadError(f"the URL redirects more than {max_redirects} times.")


def read_within(read: Callable[[int], bytes], admit: Callable[[int], None]) -> bytes:
    """All that is left of a stream, unless `admit` refuses so many bytes."""
    data = io.BytesIO()
    while chunk := read(_CHUNK_BYTES):
        admit(data.tell() + len(chunk))
        data.write(chunk)
    return data.getvalue()


def _content(response: "BaseHTTPResponse", admit: Callable[[int], None]) -> bytes:
    admit(promised := response.length_remaining or 0)
    response.enforce_content_length = False  # type: ignore[attr-defined]
    data = read_within(lambda count: response.read1(count, decode_content=False), admit)
    if len(data) < promised:
        raise DownloadError(f"the URL cannot be fetched: only {len(data)} of its {promised} bytes arrived.")
    # Object stores send gzip unasked. urllib3 would unpack a truncated stream without a word.
    if response.headers.get("Content-Encoding", "").lower() == "gzip":
        return read_within(gzip.GzipFile(fileobj=io.BytesIO(data)).read, admit)
    return data


def _without_login(url: str, header: str) -> tuple[SplitResult, dict[str, str]]:
    """Escapes what a browser would, and moves `user:password@` into a header."""
    scheme, netloc, path, query, _ = urlsplit(url)
    login, _, address = netloc.rpartition("@")
    host, colon, port = address.partition(":")
    path, query = (quote(text, safe=_URL_PUNCTUATION) for text in (path or "/", query))
    secret = base64.b64encode(unquote_to_bytes(login if ":" in login else login + ":")).decode()
    parts = SplitResult(scheme, host.encode("idna").decode() + colon + port, path, query, "")
    return parts, {header: f"Basic {secret}"} if login else {}
