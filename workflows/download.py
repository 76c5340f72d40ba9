"""Resumable downloads over HTTP."""

import gzip
import hashlib
import re
import zlib
from base64 import b64encode
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from time import sleep
from urllib.error import HTTPError
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import Request, urlopen

from filelock import FileLock, Timeout

from dasknewton.locations import redact_credentials

type ProgressCallback = Callable[[int, int | None], None]

_CHUNK_BYTES, _TIMEOUT_SECONDS, _MAX_RETRY_SECONDS = 2**20, 60, 300
_TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


def download_file(
    url: str,
    path: str | Path,
    progress: ProgressCallback | None = None,
    *,
    max_attempts: int = 4,
    retry_delay: float = 1.0,
) -> Path:
    """Download `url` to `path` unless that exists, calling `progress(byte_count, total_bytes or None)`.

    Bytes accumulate in `path`.part, so `path` is complete or absent. An interrupted transfer resumes, in this call or
    a later one, if the remote file is unchanged. Raise `OSError` after `max_attempts` consecutive attempts without
    progress.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        return path
    download = _PartialDownload(url, path)
    try:
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=0):
            failure_count, max_size = 0, 0
            while not path.exists():
                try:
                    download.fetch_remainder(progress)
                except (OSError, HTTPException) as error:
                    failure_count = 1 if download.size > max_size else failure_count + 1
                    max_size = max(max_size, download.size)
                    delay = _get_retry_delay(error, retry_delay * failure_count)
                    if delay is None or failure_count >= max_attempts:
                        advice = f" {download.size:,} bytes are kept; run again to resume." if download.size else ""
                        raise OSError(redact_credentials(f"cannot download {url} ({error}).{advice}")) from None
                    sleep(delay)
    except Timeout:
        raise OSError(f"another process is downloading {path}") from None
    return path


def _get_retry_delay(error: Exception, default: float) -> float | None:
    """Return the seconds to wait before the next attempt, or None if `error` is permanent."""
    if not isinstance(error, HTTPError):
        return None if isinstance(error, _UnexpectedContentError) else default
    with error:
        if error.code < 500 and error.code not in _TRANSIENT_STATUSES:
            return None
        retry_after = error.headers.get("Retry-After", "")
        return min(int(retry_after), _MAX_RETRY_SECONDS) if retry_after.isdecimal() else default


class _UnexpectedContentError(OSError):
    """The response is not the requested file."""


class _PartialDownload:
    """The bytes received so far, and the validator (ETag or Last-Modified) of the remote file that they belong to."""

    def __init__(self, url: str, path: Path) -> None:
        self.url, self.path = url, path
        self.url_digest = hashlib.sha256(url.encode()).hexdigest()  # the URL itself may contain credentials
        self.partial_path, self.validator_path = Path(f"{path}.part"), Path(f"{path}.part.version")

    @property
    def size(self) -> int:
        return self.partial_path.stat().st_size if self.partial_path.exists() else 0

    def fetch_remainder(self, progress: ProgressCallback | None) -> None:
        """Request the missing bytes until the file is complete. A 206 response may hold less than was requested."""
        while True:
            with self._send_request() as response:
                offset, total_bytes = self._check_response(response)
                self._receive_body(response, offset, total_bytes, progress)
                is_short_range = response.status == HTTPStatus.PARTIAL_CONTENT and not response.length
            if total_bytes is None or self.size == total_bytes:
                break
            if not is_short_range or self.size <= offset + 1:
                raise ConnectionError(f"the connection closed after {self.size:,} of {total_bytes:,} bytes")
        if total_bytes is None and self.path.suffix == ".gz":
            self._check_archive()
        self.partial_path.replace(self.path)
        self.validator_path.unlink()

    def _send_request(self) -> HTTPResponse:
        parts = urlsplit(self.url)
        user_info, _, host = parts.netloc.rpartition("@")
        request = Request(parts._replace(netloc=host).geturl())
        if user_info:
            request.add_unredirected_header("Authorization", f"Basic {b64encode(unquote_to_bytes(user_info)).decode()}")
        digest, _, validator = (self.validator_path.read_text() if self.validator_path.exists() else "").partition("\n")
        if self.size and digest == self.url_digest and validator:
            # Requesting the last byte again keeps the range valid if the whole file has been received.
            request.add_header("Range", f"bytes={self.size - 1}-")
            request.add_header("If-Range", validator)
        return urlopen(request, timeout=_TIMEOUT_SECONDS)

    def _check_response(self, response: HTTPResponse) -> tuple[int, int | None]:
        """Return the offset of the response's body in the file, and the file's size if it is known."""
        if response.status == HTTPStatus.PARTIAL_CONTENT:
            content_range = response.headers.get("Content-Range", "")
            match = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", content_range)
            if not match or int(match[1]) > self.size:
                self.partial_path.unlink(missing_ok=True)
                raise ConnectionError(f"unexpected Content-Range {content_range!r}")
            return int(match[1]), int(match[2])
        first_byte = b"" if response.length == 0 else response.peek(1)[:1]
        if response.headers.get_content_type() == "text/html" or first_byte in (b"<", b""):
            raise _UnexpectedContentError("the response is empty or a web page, not a data file")
        if self.path.suffix == ".gz" and first_byte != b"\x1f":
            raise _UnexpectedContentError(f"the response is not a gzip archive, which {self.path.name} must be")
        etag = response.headers.get("ETag", "")
        validator = etag if etag.startswith('"') else response.headers.get("Last-Modified", "")
        self.partial_path.unlink(missing_ok=True)
        self.validator_path.write_text(f"{self.url_digest}\n{validator}")
        return 0, response.length

    def _receive_body(
        self, response: HTTPResponse, offset: int, total_bytes: int | None, progress: ProgressCallback | None
    ) -> None:
        with open(self.partial_path, "ab") as file:
            file.truncate(offset)
            while chunk := response.read1(_CHUNK_BYTES):
                offset += file.write(chunk)
                if progress:
                    progress(offset, total_bytes)

    def _check_archive(self) -> None:
        """Without a Content-Length, only decompression detects a truncated transfer."""
        try:
            with gzip.open(self.partial_path) as archive:
                while archive.read(_CHUNK_BYTES):
                    pass
        except (EOFError, zlib.error) as error:
            raise ConnectionError(f"the archive is incomplete after {self.size:,} bytes") from error
