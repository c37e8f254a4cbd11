"""The bytes that a data URL holds, or that an http(s) URL leads to."""

import base64
import gzip
import http.client
import io
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from concurrent.futures import Future
from typing import Any

from omnizoo.media.settings import MediaLimits
from omnizoo.types import InputError

_CHUNK_BYTES = 1 << 20
_SILENCE_SECONDS = 60
_URL_PUNCTUATION = "%/:?=&@!$'()*+,;~[]"
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def decode_data_url(url: str) -> bytes:
    """Base64 may be wrapped, unpadded, URL-safe or percent-encoded. The declared type is not trusted."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise InputError("the data URL has no comma. Write it as data:image/png;base64,DATA.")
    data = urllib.parse.unquote_to_bytes(payload.encode(errors="replace"))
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
    # Socket timeouts bound each read, not their sum, and do not cover the look-up of the host.
    outcome: Future[bytes] = Future()

    def download() -> None:
        try:
            outcome.set_result(_download(url, limits, bytes_limit))
        except Exception as error:
            outcome.set_exception(error)

    started = time.monotonic()
    threading.Thread(target=download, name="omnizoo-fetch", daemon=True).start()
    try:
        return outcome.result(limits.max_download_seconds)
    except InputError:
        raise
    except urllib.error.HTTPError as error:
        error.close()
        raise InputError(f"the URL cannot be fetched: the server answers {error.code} {error.reason}.") from None
    except Exception as error:
        limits.require("max_download_seconds", time.monotonic() - started, "the download takes too long")
        raise InputError(f"the URL cannot be fetched: {getattr(error, 'reason', error)}. Check it.") from None


def read_within(stream: io.BufferedIOBase, limits: MediaLimits, bytes_limit: str) -> bytes:
    """All that is left of a stream, unless that is more than the named limit."""
    data = io.BytesIO()
    while chunk := stream.read(_CHUNK_BYTES):
        if isinstance(chunk, str):
            raise InputError('the file object is open as text. Open it with "rb".')
        data.write(chunk)
        limits.require(bytes_limit, data.tell(), f"it has {data.tell()} bytes or more")
    return data.getvalue()


def _download(url: str, limits: MediaLimits, bytes_limit: str) -> bytes:
    deadline = time.monotonic() + limits.max_download_seconds
    timeout = min(_SILENCE_SECONDS, limits.max_download_seconds)
    data = io.BytesIO()
    with urllib.request.build_opener(_WebRedirects).open(_request(url), timeout=timeout) as response:
        promised = response.length or 0
        limits.require(bytes_limit, promised, f"it has {promised} bytes")
        while chunk := response.read1(_CHUNK_BYTES):
            data.write(chunk)
            limits.require(bytes_limit, data.tell(), f"it has {data.tell()} bytes or more")
            if time.monotonic() > deadline:
                raise TimeoutError
        if data.tell() < promised:
            raise http.client.HTTPException(f"only {data.tell()} of its {promised} bytes arrived")
        if response.headers.get("Content-Encoding", "").lower() == "gzip":  # object stores send it unasked
            return read_within(gzip.GzipFile(fileobj=io.BytesIO(data.getvalue())), limits, bytes_limit)
    return data.getvalue()


def _request(url: str) -> urllib.request.Request:
    """Escapes what a browser would, and moves `user:password@` into a header."""
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    path, query = (urllib.parse.quote(text, safe=_URL_PUNCTUATION) for text in (parts.path, parts.query))
    address = urllib.parse.urlunsplit((parts.scheme, host.encode("idna").decode(), path, query, ""))
    request = urllib.request.Request(address, headers={"User-Agent": "omnizoo", "Accept": "*/*"})
    if login:
        secret = base64.b64encode(urllib.parse.unquote_to_bytes(login if ":" in login else login + ":"))
        request.add_unredirected_header("Authorization", f"Basic {secret.decode()}")
    return request


class _WebRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *details: Any) -> urllib.request.Request | None:
        if (scheme := urllib.parse.urlsplit(details[-1]).scheme) not in ("http", "https"):
            raise InputError(f"the URL redirects to {scheme}:, and only http and https are followed.")
        return super().redirect_request(*details)
