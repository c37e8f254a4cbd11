"""A source gives the same bytes however it is written."""

import base64
import gzip
import hashlib
import io
import os
import socket
import threading
import time
import urllib.parse
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from omnizoo.media import blobs
from omnizoo.media.blobs import name_of, open_blob
from omnizoo.media.settings import MediaLimits
from omnizoo.types import InputError

DATA = bytes(range(256))


def read(source, **limits):
    with open_blob(source, MediaLimits(**limits)).open() as file:
        return file.read()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        allowed = self.headers["Authorization"] == "Basic " + base64.b64encode(b"ann:p@ss").decode()
        status, headers, chunks = {
            "/my%20%E7%8C%AB.png?a=b%20c": (200, {}, [DATA]),
            "/moved": (302, {"Location": "/zipped"}, []),
            "/away": (302, {"Location": f"ftp://127.0.0.1:{self.server.server_port}/"}, []),
            "/zipped": (200, {"Content-Encoding": "gzip"}, [gzip.compress(DATA)]),
            "/inflating": (200, {"Content-Encoding": "gzip"}, [gzip.compress(bytes(5 << 20))]),
            "/torn": (200, {"Content-Encoding": "gzip"}, [gzip.compress(DATA)[:-30]]),
            "/latin": (302, {"Location": "/my 猫.png?a=b c".encode().decode("latin-1")}, []),
            "/login": (302, {"Location": f"http://localhost:{self.server.server_port}/private"}, []),
            "http://media.test/a": (200 if self.headers["Proxy-Authorization"] == "Basic YTpi" else 407, {}, [DATA]),
            "/private": (200 if allowed else 401, {}, [DATA]),
            "/part": (206, {}, [DATA]),
            "/cut": (200, {"Content-Length": 999}, [DATA]),
            "/huge": (200, {"Content-Length": 1 << 40}, []),
            "/endless": (200, {}, iter(lambda: DATA, None)),
            "/drip": (200, {}, iter(lambda: time.sleep(0.02) or b".", None)),
        }.get(self.path, (404, {}, []))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            for chunk in chunks:
                self.wfile.write(chunk)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_paths(tmp_path, monkeypatch):
    path = tmp_path / "my 猫 #1.png"
    path.write_bytes(DATA)
    monkeypatch.setenv("HOME", str(tmp_path))
    for source in (path, str(path), f"~/{path.name}", path.as_uri(), f"file://{path}", f"FILE://localhost{path}"):
        assert read(source) == DATA


def test_a_buffer_is_read_whole_and_left_as_it_was():
    buffer = io.BytesIO()
    buffer.write(DATA)
    assert read(buffer) == read(buffer) == DATA
    assert buffer.tell() == len(DATA)


def test_data_urls():
    plain = base64.b64encode(DATA).decode()
    forms = (plain, plain.rstrip("="), base64.encodebytes(DATA).decode(), base64.urlsafe_b64encode(DATA).decode())
    for payload in (*forms, urllib.parse.quote(plain), " " + plain):
        for header in ("data:image/png;base64,", " DATA:image/jpg; charset=utf-8; Base64,", "data:;base64,"):
            assert read(header + payload) == DATA
    assert read("data:," + urllib.parse.quote(DATA)) == DATA


def test_web_urls(host):
    for rest in ("my 猫.png?a=b c#top", "my%20%E7%8C%AB.png?a=b%20c", "moved", "latin"):
        assert read(f" HTTP://{host}/{rest}\n") == DATA
    assert read(f"http://ann:p%40ss@{host}/private") == DATA
    assert name_of(f"http://ann:p%40ss@{host}/private") == f"http://{host}/private"


def test_a_password_does_not_follow_a_redirect_to_another_host(host):
    with pytest.raises(InputError, match="401"):
        read(f"http://ann:p%40ss@{host}/login")


def test_the_environments_proxy_is_used(host, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://a:b@{host}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert read("http://media.test/a") == read(f"http://{host}/moved") == DATA


def test_a_refused_connection_is_named():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="Connection refused"):
            read(f"http://127.0.0.1:{unheard.getsockname()[1]}/a")


@pytest.mark.parametrize(
    ("path", "limits", "message"),
    [
        ("missing", {}, "404"),
        ("part", {}, "206"),
        ("cut", {}, "256 of its 999"),
        ("torn", {}, "cannot be fetched"),
        ("away", {}, "redirects to ftp"),
        ("huge", {}, "max_download_bytes"),
        ("endless", {"max_download_bytes": 1 << 16}, "max_download_bytes"),
        ("inflating", {"max_download_bytes": 1 << 16}, "max_download_bytes"),
        ("drip", {"max_download_seconds": 0.2}, "max_download_seconds"),
    ],
)
def test_failed_downloads(host, path, limits, message):
    with pytest.raises(InputError, match=message):
        read(f"http://{host}/{path}", **limits)


def test_refusals_name_the_cause(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for source, message in [
        (tmp_path / "pipe", "pipe"),
        (tmp_path, "directory"),
        (tmp_path / "missing", "No such file"),
        (b"", "empty"),
        (io.StringIO("text"), '"rb"'),
        ("s3://bucket/key", "s3://"),
        (f"data:image/png;base64,{base64.b64encode(DATA)}", "decode"),
        ("data:image/png;base64,@@@@", "not valid base64"),
        (base64.b64encode(DATA).decode(), "If this is base64"),
    ]:
        with pytest.raises(InputError, match=message):
            read(source)


def test_a_settled_file_is_hashed_once_and_a_changed_one_again(tmp_path, monkeypatch):
    path, reads, file_digest, now = tmp_path / "clip", [], blobs._digest_of, time.time_ns()
    path.write_bytes(DATA)
    monkeypatch.setattr(blobs, "_digest_of", lambda *arguments: reads.append(1) or file_digest(*arguments))
    monkeypatch.setattr(time, "time_ns", lambda: now + 60 * 10**9)
    first = open_blob(path, MediaLimits())
    assert first.digest() == open_blob(path, MediaLimits()).digest() == hashlib.sha256(DATA).digest()
    assert len(reads) == 1
    times = path.stat()
    time.sleep(0.05)
    path.write_bytes(DATA[::-1])
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert open_blob(path, MediaLimits()).digest() == hashlib.sha256(DATA[::-1]).digest()
    for use in (first.open, first.digest):
        with pytest.raises(InputError, match="changed"):
            use()
