import signal
import threading
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import dask
import fsspec
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return directory


@pytest.fixture
def blockwise():
    """Split networks run as large ones do: each product of a partition is a task."""
    with dask.config.set({"dasknewton.fused-weights": 0}):
        yield


@pytest.fixture
def split(request):
    """A test's split, which may come as `("blockwise", split)`."""
    if request.param and request.param[0] == "blockwise":
        request.getfixturevalue("blockwise")
        return request.param[1]
    return request.param


@pytest.fixture(scope="session")
def cluster():
    """A scheduler and two one-thread worker processes on loopback."""
    from distributed import LocalCluster

    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as running:
        yield running


@pytest.fixture
def client(cluster):
    from distributed import Client

    with Client(cluster) as connected:
        yield connected


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C need it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    """Change to a temporary directory, and return a function that writes text or bytes to a file in it."""
    monkeypatch.chdir(tmp_path)

    def write_content(content, name="data.csv"):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    return write_content


@pytest.fixture(scope="session")
def s3_endpoint():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3_client(s3_endpoint, monkeypatch):
    """A boto3 client of a loopback S3 mock with the empty bucket `bucket`. fsspec uses the same endpoint."""
    import boto3

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    options = {"endpoint_url": s3_endpoint, "key": "test", "secret": "test"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options | {"config_kwargs": {"retries": {"total_max_attempts": 1}}})
    client = boto3.client(
        "s3", "us-east-1", endpoint_url=s3_endpoint, aws_access_key_id="test", aws_secret_access_key="test"
    )
    client.create_bucket(Bucket="bucket")
    yield client
    for entry in client.list_objects_v2(Bucket="bucket").get("Contents", []):
        client.delete_object(Bucket="bucket", Key=entry["Key"])


class _FileRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.files.get(self.path.partition("?")[0])
        self.send_response(403 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        if self.server.sends_etag:
            self.send_header("ETag", f'"{zlib.crc32(body or b"")}"')
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write((body or b"")[: self.server.disconnect_offset])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def file_server(monkeypatch):
    """A loopback HTTP server of `files`, by path. It ignores Range and queries, and answers 403 for other paths."""
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), _FileRequestHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.sends_etag, server.disconnect_offset = {}, True, None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
