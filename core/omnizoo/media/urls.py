"""The bytes that a data URL holds, or that an http(s) URL leads to."""

import base64
import binascii
import gzip
import io
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

from omnizoo.media.settings import MediaLimits
from omnizoo.types import InputError
from omnizoo.work import current_work

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse

Write = Callable[[bytes], object]

_CHUNK_BYTES = 1 << 20
_MOST_REDIRECTS = 10
_SILENCE_SECONDS = 60
_WHOLE_FILE = (200, 201, 203)
_URL_PUNCTUATION = "%/:?=&@!$'()*+,;~[]"
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class DownloadError(InputError):
    """The URL was acceptable, but gave no file."""


def decode_data_url(url: str) -> bytes:
    data = io.BytesIO()
    write_data_url(url, data.write)
    return data.getvalue()


def write_data_url(url: str, write: Write) -> None:
    """Base64 may be wrapped, unpadded, URL-safe or percent-encoded. The declared type is not trusted."""
    if (comma := url.find(",")) < 0:
        raise InputError("the data URL has no comma. Write it as data:image/png;base64,DATA.")
    chunks = _unquoted(url, comma + 1)
    if "base64" in (word.strip() for word in url[:comma].lower().partition(":")[2].split(";")):
        chunks = _from_base64(chunks)
    for chunk in chunks:
        write(chunk)


def _unquoted(url: str, start: int) -> Iterator[bytes]:
    """A little at a time, so that the whole is never copied, and other threads get their turn."""
    while start < len(url):
        stop = start + _CHUNK_BYTES
        stop = escape if (escape := url.find("%", stop - 2, stop)) > 0 else stop
        yield unquote_to_bytes(url[start:stop].encode(errors="replace"))
        start = stop


def _from_base64(chunks: Iterator[bytes]) -> Iterator[bytes]:
    left = b""
    try:
        for chunk in chunks:
            if not left and chunk.startswith((b"b'", b'b"')):
                raise InputError(
                    "the data URL holds b'...', the repr of Python bytes. Call .decode() on the base64 first."
                )
            digits = left + chunk.translate(_FROM_URL_SAFE, b" \t\r\n")
            whole = len(unpadded := digits.rstrip(b"=")) // 4 * 4
            if b"=" in unpadded:
                raise binascii.Error("it goes on after its padding")
            yield base64.b64decode(digits[:whole], validate=True)
            left = digits[whole : len(unpadded) + 1]
        left = left.rstrip(b"=")
        yield base64.b64decode(left + b"=" * (-len(left) % 4), validate=True)
    except binascii.Error as error:
        raise InputError(f"the data URL is not valid base64: {error}.") from None


def fetch(url: str, limits: MediaLimits, bytes_limit: str, write: Write) -> None:
    """A URL of the user's own, which may lead anywhere, through the environment's proxy."""
    import urllib3

    started, outcome, work = time.monotonic(), Future[None](), current_work()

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
        work.check()

    def run() -> None:
        with suppress(InvalidStateError):  # nobody waits any more
            try:
                download(url, send, admit, write, _MOST_REDIRECTS)
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

    # Socket timeouts bound each read, not their sum, and do not cover the look-up of the host.
    threading.Thread(target=run, name="omnizoo-fetch", daemon=True).start()
    try:
        with work.interrupted_by(outcome.cancel):
            outcome.result(limits.max_download_seconds)
    except (TimeoutError, DownloadError):
        require_time()
        raise


def download(
    url: str,
    send: Callable[[SplitResult, dict[str, str]], "BaseHTTPResponse"],
    admit: Callable[[int], None],
    write: Write,
    max_redirects: int,
) -> None:
    """`send` makes each hop's request, and `admit` hears how large the content is so far. Either may refuse."""
    try:
        for hop in range(max_redirects + 1):
            parts, login = _without_login(url, "Authorization")
            if parts.scheme not in ("http", "https") or not parts.hostname:
                fault = f"redirects to {parts.scheme}:" if hop else "is incomplete"
                raise InputError(f"the URL {fault}, and it must be http or https with a host.")
            with send(parts, {"User-Agent": "omnizoo", "Accept": "*/*", **login}) as response:
                if response.status in _WHOLE_FILE:
                    return _copy_content(response, admit, write)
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


def copy_within(read: Callable[[int], bytes], admit: Callable[[int], None], write: Write) -> int:
    """All that is left of a stream, unless `admit` refuses so many bytes. Returns their number."""
    count = 0
    while chunk := read(_CHUNK_BYTES):
        admit(count := count + len(chunk))
        write(chunk)
    return count


def _copy_content(response: "BaseHTTPResponse", admit: Callable[[int], None], write: Write) -> None:
    admit(promised := response.length_remaining or 0)
    response.enforce_content_length = False  # type: ignore[attr-defined]
    # Object stores send gzip unasked. urllib3 would unpack a truncated stream without a word.
    packed = io.BytesIO() if response.headers.get("Content-Encoding", "").lower() == "gzip" else None
    count = copy_within(partial(response.read1, decode_content=False), admit, packed.write if packed else write)
    if count < promised:
        raise DownloadError(f"the URL cannot be fetched: only {count} of its {promised} bytes arrived.")
    if packed:
        packed.seek(0)
        copy_within(gzip.GzipFile(fileobj=packed).read, admit, write)


def _without_login(url: str, header: str) -> tuple[SplitResult, dict[str, str]]:
    """Escapes what a browser would, and moves `user:password@` into a header."""
    scheme, netloc, path, query, _ = urlsplit(url)
    login, _, address = netloc.rpartition("@")
    host, colon, port = address.partition(":")
    path, query = (quote(text, safe=_URL_PUNCTUATION) for text in (path or "/", query))
    secret = base64.b64encode(unquote_to_bytes(login if ":" in login else login + ":")).decode()
    parts = SplitResult(scheme, host.encode("idna").decode() + colon + port, path, query, "")
    return parts, {header: f"Basic {secret}"} if login else {}
