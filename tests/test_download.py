import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import m40clean
from m40clean.datasets import download


@pytest.fixture
def mirrors(modelnet, monkeypatch):
    """Point the download at paths of a local server, whose names say how they behave."""
    body = Path(shutil.make_archive("served", "zip", modelnet.parent, modelnet.name)).read_bytes()
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path[1:])
            if self.path == "/silent":
                return
            self.send_response(404 if self.path == "/gone" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.path != "/gone":
                self.wfile.write(
                    {"/good": body, "/cut": body[:9999], "/wrong": body[::-1]}[self.path]
                )

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def use(*paths):
        checksum = f"sha256:{hashlib.sha256(body).hexdigest()}"
        urls = [(f"http://127.0.0.1:{server.server_port}/{path}", checksum) for path in paths]
        monkeypatch.setattr(download, "MIRRORS", urls)
        return asked

    yield use
    server.shutdown()
    server.server_close()


def test_a_broken_transfer_falls_to_the_mirror_and_the_cache_is_reused(mirrors):
    asked, seen = mirrors("cut", "good"), []
    built = m40clean.build(version="v1", progress=lambda *report: seen.append(report))
    size = Path("cache", download.ARCHIVE).stat().st_size
    assert built.content["test"]["objects"] == 2433 and ("Downloading", size, size) in seen
    m40clean.build(version="v0")
    assert asked == ["cut", "good"]
    Path("cache", download.ARCHIVE).write_bytes(b"rotten")
    assert m40clean.build(version="v1").content == built.content


def test_with_no_mirror_the_message_says_where_to_get_the_file_and_how_to_pass_it(mirrors):
    mirrors("cut", "wrong", "gone", "silent")
    with pytest.raises(m40clean.BadInput) as raised:
        m40clean.build()
    for part in (
        "/cut (the transfer broke off)",
        "wrong checksum",
        "HTTP 404",
        "no connection",
        "m40clean build PATH/",
    ):
        assert part in str(raised.value)
    assert not list(Path("cache").iterdir()) and not Path("data").exists()
