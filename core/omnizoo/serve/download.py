"""Fetching a stranger's URL. Each hop is resolved once, vetted, and reached at that very address."""

import base64
import gzip
import http.client
import io
import ipaddress
import socket
import ssl
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from functools import cache
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

from omnizoo.protocol import RequestError

Resolver = Callable[[str], list[str]]

_MOST_REDIRECTS = 5
_CHUNK_BYTES = 1 << 20
_CONNECT_SECONDS = 5
_PORTS = {"http": 80, "https": 443}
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

    def __init__(self, allowed_hosts: Collection[str], resolver: Resolver, max_bytes: int) -> None:
        self._allowed_hosts, self._resolver = allowed_hosts, resolver
        self._max_bytes = self._bytes_left = max_bytes
        self._socket: socket.socket | None = None
        self._cancelled = False

    def get(self, url: str) -> bytes:
        try:
            for _ in range(_MOST_REDIRECTS + 1):
                parts = urlsplit(url)
                with closing(self._request(parts)) as connection, connection.getresponse() as response:
                    if response.status == 200:
                        return self._read(response)
                    if response.status // 100 != 3 or not (location := response.getheader("Location")):
                        raise RequestError(f"the URL answers {response.status}. Check it.", status=422)
                    url = urljoin(url, location)
        except RequestError:
            raise
        except Exception as error:  # of URLs, names, sockets, TLS, HTTP or gzip
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise RequestError(f"the URL cannot be fetched ({cause}). Check it.", status=422) from None
        raise RequestError(f"the URL redirects more than {_MOST_REDIRECTS} times.", status=422)

    def cancel(self) -> None:
        self._cancelled = True
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _request(self, parts: SplitResult) -> http.client.HTTPConnection:
        if parts.scheme not in _PORTS or not parts.hostname:
            raise RequestError("the URL, and any that it redirects to, must be http or https with a host.")
        host, port = host_name(parts.hostname), parts.port or _PORTS[parts.scheme]
        connection = http.client.HTTPConnection(host, port)
        connection.default_port = _PORTS[parts.scheme]
        connection.sock = _connect(self._vetted_addresses(host), port)
        try:
            if parts.scheme == "https":
                connection.sock = _tls_context().wrap_socket(connection.sock, server_hostname=host)
            connection.sock.settimeout(None)  # `cancel` ends the wait
            self._socket = connection.sock
            if self._cancelled:
                raise TimeoutError
            headers = {"User-Agent": "omnizoo", "Accept": "*/*"}
            if parts.username is not None:
                login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
                headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
            target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            connection.request("GET", quote(target, safe="%/:?=&@!$'()*+,;~[]"), headers=headers)
        except BaseException:
            connection.close()
            raise
        return connection

    def _vetted_addresses(self, host: str) -> list[str]:
        if self._allowed_hosts and host not in self._allowed_hosts:
            raise RequestError(f"the host {host} is not among --allowed-media-domains. Send a data URL.")
        addresses = self._resolver(host)
        if host not in self._allowed_hosts and not all(map(is_public, addresses)):
            raise RequestError(
                f"the host {host} has a private address. Send a data URL, or list it in --allowed-media-domains."
            )
        return addresses

    def _read(self, response: http.client.HTTPResponse) -> bytes:
        promised = response.length or 0
        self._require_room(promised)
        data = self._read_within(response)
        if len(data) < promised:
            raise RequestError(f"only {len(data)} of the URL's {promised} bytes arrived.", status=422)
        if response.getheader("Content-Encoding", "").lower() == "gzip":  # object stores send it unasked
            data = self._read_within(gzip.GzipFile(fileobj=io.BytesIO(data)))
        self._bytes_left -= len(data)
        return data

    def _read_within(self, stream: io.BufferedIOBase) -> bytes:
        data = io.BytesIO()
        while chunk := stream.read(_CHUNK_BYTES):
            self._require_room(data.tell() + len(chunk))
            data.write(chunk)
        return data.getvalue()

    def _require_room(self, num_bytes: int) -> None:
        if num_bytes > self._bytes_left:
            raise RequestError(f"the request's downloads exceed --max-fetch-bytes ({self._max_bytes}).", status=413)


def _connect(addresses: list[str], port: int) -> socket.socket:
    for address in addresses[:-1][:3]:
        with suppress(OSError):
            return socket.create_connection((address, port), _CONNECT_SECONDS)
    return socket.create_connection((addresses[-1], port), _CONNECT_SECONDS)
