import gzip
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from filelock import FileLock

from workflows.download import download_file

BODY = gzip.compress(np.random.default_rng(0).bytes(100_000), mtime=0)


class RequestHandler(BaseHTTPRequestHandler):
    """Serves `server.body` at /file. The `server` fixture lists the settings."""

    def do_GET(self):
        server, size = self.server, len(self.server.body)
        server.authorization = self.headers["Authorization"]
        if self.path.partition("?")[0] != "/file" or server.error_statuses:
            self.send_response(server.error_statuses.pop(0) if server.error_statuses else 404)
            self.send_header("Retry-After", "7")
            return self.end_headers()
        is_range = server.supports_ranges and self.headers["Range"] and self.headers["If-Range"] == server.etag
        start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) if is_range else 0
        body = server.body[start:][: server.max_range_bytes if is_range else None]
        server.offsets.append(start)
        self.send_response(206 if is_range else 200)
        self.send_header("ETag", server.etag)
        self.send_header("Content-Type", server.content_type)
        if is_range:
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{size}")
        if server.sends_length:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.truncations.pop(0) if server.truncations else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/file"
        server.body, server.etag, server.content_type = BODY, '"one"', "application/gzip"
        server.supports_ranges, server.sends_length, server.max_range_bytes = True, True, None
        server.error_statuses = []  # of the next responses
        server.truncations = []  # the byte counts after which the next responses end
        server.offsets = []  # of the responses so far
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.gz"


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    delays = []
    monkeypatch.setattr("workflows.download.sleep", delays.append)
    return delays


def test_interrupted_transfer_resumes(server, path):
    server.truncations, updates = [20_000] * 3, []
    assert download_file(server.url, path, lambda *update: updates.append(update), max_attempts=2).read_bytes() == BODY
    assert updates[-1] == (len(BODY), len(BODY))
    download_file(server.url, path)
    assert server.offsets == [0, 19_999, 39_998, 59_997]


def test_short_ranges_are_continued_without_delay(server, path, delays):
    server.truncations, server.max_range_bytes = [20_000], 50_000
    assert download_file(server.url, path).read_bytes() == BODY
    assert (server.offsets, delays) == ([0, 19_999, 69_998], [1])


def test_truncated_archive_without_content_length_is_resumed(server, path):
    server.truncations, server.sends_length = [20_000], False
    assert download_file(server.url, path).read_bytes() == BODY


@pytest.mark.parametrize("changes", [{}, {"supports_ranges": False}, {"body": gzip.compress(b"2"), "etag": '"two"'}])
def test_later_call_resumes_only_an_unchanged_file(server, path, changes):
    server.truncations = [30_000]
    with pytest.raises(OSError, match="30,000 bytes are kept"):
        download_file(server.url, path, max_attempts=1)
    assert not path.exists()
    vars(server).update(changes)
    assert download_file(server.url, path).read_bytes() == server.body
    assert server.offsets == [0, 0 if changes else 29_999]


@pytest.mark.parametrize(
    ("body", "content_type"), [(b"Closed", "text/html"), (b"<html>", "text/plain"), (b"{}", "text/plain"), (b"", "a/b")]
)
def test_error_page_is_rejected_and_keeps_the_partial_download(server, path, body, content_type):
    server.truncations = [30_000]
    with pytest.raises(OSError, match="closed after"):
        download_file(server.url, path, max_attempts=1)
    vars(server).update(body=body, content_type=content_type, etag='"page"')
    with pytest.raises(OSError, match="the response is"):
        download_file(server.url, path)
    vars(server).update(body=BODY, content_type="application/gzip", etag='"one"')
    assert download_file(server.url, path).read_bytes() == BODY
    assert server.offsets == [0, 0, 29_999]


@pytest.mark.parametrize("status", [408, 429, 503])
def test_transient_status_is_retried_after_the_requested_delay(server, path, delays, status):
    server.error_statuses = [status]
    assert download_file(server.url, path).read_bytes() == BODY
    assert delays == [7]


def test_attempts_without_progress_are_limited_and_credentials_are_not_recorded(server, path):
    server.supports_ranges, server.truncations = False, [10] * 9
    with pytest.raises(OSError, match="closed after 10 of") as error:
        download_file(server.url.replace("//", "//user:secret@") + "?signature=secret", path, max_attempts=3)
    assert len(server.offsets) == 3 and server.authorization == "Basic dXNlcjpzZWNyZXQ="
    assert "secret" not in str(error.value)
    assert not any(b"secret" in file.read_bytes() for file in path.parent.iterdir())


def test_missing_file_and_concurrent_download_are_reported(server, path, delays):
    with pytest.raises(OSError, match="404"):
        download_file(server.url + "x", path)
    assert not delays
    with FileLock(path.with_name(".file.gz.lock")), pytest.raises(OSError, match="another process"):
        download_file(server.url, path)
