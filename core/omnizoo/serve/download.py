"""Fetching a stranger's URL. Each hop is resolved once, vetted, and reached at that very address."""

import io
import ipaddress
import socket
import ssl
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from urllib.parse import SplitResult

from urllib3 import BaseHTTPResponse
from urllib3.connection import HTTPConnection

from omnizoo.media.urls import DownloadError, download
from omnizoo.protocol import RequestError
from omnizoo.serve.holding import Holding, busy

Resolver = Callable[[str], list[str]]

_MOST_REDIRECTS = 5
_CONNECT_SECONDS = 5
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
_tls_context = cache(ssl.create_default_context)


def resolve(host: str) -> list[str]:
    return [str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


def is_public(address: str) -> bool:
    """An IPv6 address that wraps an IPv4 one is judged by that."""
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv4Address):
        return ip.is_global and not ip.is_multicast
    wrapped = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
    return is_public(str(wrapped)) if wrapped else ip in _GLOBAL_UNICAST and ip.is_global


def host_name(text: str) -> str:
    return text.strip("[]").rstrip(".").lower().encode("idna").decode()


class Downloads:
    """Those of one request, one after another. They share a limit in bytes, and another thread may `cancel` them."""

    def __init__(self, allowed_hosts: Collection[str], resolver: Resolver, max_bytes: int, holding: Holding) -> None:
        self._allowed_hosts, self._resolver = allowed_hosts, resolver
        self._max_bytes = self._bytes_left = max_bytes
        self._holding = holding
        self._reserved: int | None = None
        """For the current download, once its headers have come."""
        self._socket: socket.socket | None = None
        self._cancelled = False

    def get(self, url: str) -> bytes:
        data, self._reserved, num_waits = io.BytesIO(), None, self._holding.num_waits
        try:
            download(url, self._send, self._require_room, data.write, _MOST_REDIRECTS)
        except DownloadError as error:
            # A host may hang up on a download that is not read.
            raise busy() if self._holding.num_waits > num_waits else RequestError(str(error), status=422) from None
        finally:
            if self._socket:
                self._socket.close()
        self._bytes_left -= data.tell()
        self._holding.give_back((self._reserved or 0) - data.tell())
        return data.getvalue()

    def cancel(self) -> None:
        self._cancelled = True
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, url: SplitResult, headers: dict[str, str]) -> BaseHTTPResponse:
        """On a bare connection, since a pool would resolve the name again and hide the socket from `cancel`."""
        host, is_tls = host_name(url.hostname or ""), url.scheme == "https"
        if self._socket:
            self._socket.close()
        self._socket = _connect(self._vetted_addresses(host), url.port or (443 if is_tls else 80))
        if is_tls:
            self._socket = _tls_context().wrap_socket(self._socket, server_hostname=host)
        if self._cancelled:
            raise TimeoutError
        connection = HTTPConnection(host, timeout=None)  # `cancel` ends the wait
        connection.sock = self._socket
        target = url.path + (f"?{url.query}" if url.query else "")
        connection.request("GET", target, headers={"Host": url.netloc, **headers}, preload_content=False)
        return connection.getresponse()

    def _vetted_addresses(self, host: str) -> list[str]:
        if self._allowed_hosts and host not in self._allowed_hosts:
            raise RequestError(f"the host {host} is not among --allowed-media-domains. Send a data URL.")
        addresses = self._resolver(host)
        if host not in self._allowed_hosts and not all(map(is_public, addresses)):
            raise RequestError(
                f"the host {host} has a private address. Send a data URL, or list it in --allowed-media-domains."
            )
        return addresses

    def _require_room(self, num_bytes: int) -> None:
        if num_bytes > self._bytes_left:
            raise RequestError(f"the request's downloads exceed --max-fetch-bytes ({self._max_bytes}).", status=413)
        reserved = self._reserved or 0
        if (more := max(num_bytes - reserved, 0)) > 0:
            if self._reserved is not None:  # beyond what the headers promised
                more = self._holding.step_for(more, self._bytes_left - reserved)
            self._holding.take(more)
        self._reserved = reserved + more


def _connect(addresses: list[str], port: int) -> socket.socket:
    for address in addresses[:-1][:3]:
        with suppress(OSError):
            return socket.create_connection((address, port), _CONNECT_SECONDS)
    return socket.create_connection((addresses[-1], port), _CONNECT_SECONDS)
