"""Local paths and fsspec URLs, always taken literally.

fsspec's `rm`, `cp`, `mv`, `cat` and `open` expand glob characters, `url_to_fs` splits at "::", and Zarr parses "#" and
"?" in a string. The functions here do none of that, create no bucket, and keep credentials out of their errors.
"""

import os
import posixpath
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from fsspec import AbstractFileSystem, get_filesystem_class, url_to_fs
from fsspec.implementations.local import LocalFileSystem

if TYPE_CHECKING:
    from zarr.abc.store import Store

Location = str | os.PathLike[str]

_REMOTE_URL = re.compile(r"(?!(file|local)://)(\w+::)*[a-zA-Z][\w+.-]*://")
_CHAINED_URL = re.compile(r"::[a-zA-Z][\w+.-]*://|^(zip|tar)://")
_CREDENTIALS = [
    re.compile(r"(://)[^/\s:@\[]*:(?!\d+[/?])[^\s@]*@(?:[^/\s]*@)?"),  # user:password@
    re.compile(r"(https?://)[^/\s?]*@"),  # token@
    re.compile(r"(https?://[^\s?#]*)[?#][^\s'\"]*"),
    re.compile(r"(://[^\s?]*)\?\w+=[^\s'\"]*"),  # in an object key, a "?" without key=value is an ordinary character
]
_PRESERVED_ERRORS = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_CONCURRENT_REQUESTS = 16
_HTTP_TIMEOUT_SECONDS = 300


def is_remote(location: Location) -> bool:
    """Return whether `location` is the URL of a filesystem other than the local one."""
    return _REMOTE_URL.match(os.fspath(location)) is not None


def is_http(location: Location) -> bool:
    return os.fspath(location).startswith(("http://", "https://"))


def redact_credentials(text: Location) -> str:
    """Return a location, or a message that contains URLs, without their passwords, tokens and query strings."""
    text = os.fspath(text)
    for pattern in _CREDENTIALS:
        text = pattern.sub(r"\1", text)
    return text


@contextmanager
def translate_errors(location: Location) -> Iterator[None]:
    """Raise any failure of a remote filesystem as an `OSError` without credentials, and never as `ConnectionError`.

    The block must contain only filesystem calls. `ConnectionError` is reserved for a lost cluster.
    """
    try:
        yield
    except Exception as error:
        if not is_remote(location):
            raise
        error_type = next((base for base in _PRESERVED_ERRORS if isinstance(error, base)), OSError)
        cause = error.__cause__ if hasattr(error.__cause__, "status") else error  # fsspec hides an HTTP status
        if isinstance(status := getattr(cause, "status", None), int):
            error_type = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}.get(status, OSError)
            reason = f"HTTP status {status}"
        else:
            reason = redact_credentials(f"{type(error).__name__}: {error}")
        raise error_type(f"cannot access {redact_credentials(location)}: {reason}") from None


def resolve_location(location: Location) -> tuple[AbstractFileSystem, str]:
    """Return the filesystem of `location`, with no cached listings, and the literal path in it.

    A local path is absolute, with symbolic links resolved.
    """
    location = os.fspath(location)
    if not is_remote(location):
        return LocalFileSystem(), os.path.realpath(os.path.expanduser(re.sub("^(file|local)://", "", location)))
    with translate_errors(location):
        if _CHAINED_URL.search(location):
            filesystem, path = url_to_fs(location)
        else:
            filesystem_class = get_filesystem_class(location.partition("://")[0])
            options = filesystem_class._get_kwargs_from_urls(location)
            if filesystem_class.async_impl:
                options["use_listings_cache"] = False
            if is_http(location):
                from aiohttp import ClientTimeout

                # aiohttp's default limits the whole transfer to five minutes.
                options["timeout"] = ClientTimeout(sock_connect=_HTTP_TIMEOUT_SECONDS, sock_read=_HTTP_TIMEOUT_SECONDS)
            filesystem, path = filesystem_class(**options), filesystem_class._strip_protocol(location)
        filesystem.invalidate_cache()
    return filesystem, path if is_http(location) else path.rstrip("/")


def make_absolute(location: Location) -> str:
    """Return a form of `location` that does not depend on the working directory. It keeps any credentials."""
    return join_location(location, "") if is_remote(location) else resolve_location(location)[1]


def join_location(location: Location, name: str) -> str:
    """Return the location of the relative path `name` in the directory `location`, before any query or archive."""
    location = os.fspath(location)
    separator = "?" if is_http(location) else "::" if location.startswith(("zip://", "tar://")) else "\0"
    directory, separator, suffix = location.partition(separator)
    return posixpath.join(directory, name).rstrip("/") + separator + suffix


def path_exists(location: Location) -> bool:
    filesystem, path = resolve_location(location)
    with translate_errors(location):
        return filesystem.exists(path)


def list_directory(location: Location) -> list[str] | None:
    """Return the names of the entries of a directory, or None if `location` is not a directory."""
    filesystem, path = resolve_location(location)
    with translate_errors(location):
        if not filesystem.isdir(path):
            return None
        entries = {entry.rstrip("/") for entry in filesystem.ls(path, detail=False)}
    return sorted(entry.rpartition("/")[2] for entry in entries - {path})  # `path` is S3's directory marker


def make_directories(location: Location) -> None:
    """Create a directory and its parents. Object stores have none, and `makedirs` would create a bucket there."""
    filesystem, path = resolve_location(location)
    if not filesystem.async_impl:
        with translate_errors(location):
            filesystem.makedirs(path, exist_ok=True)


def read_bytes(location: Location) -> bytes:
    if not is_remote(location) and os.path.isabs(location):
        return Path(location).read_bytes()
    filesystem, path = resolve_location(location)
    with translate_errors(location):
        return filesystem.cat_file(path)


def write_bytes(location: Location, content: bytes) -> None:
    filesystem, path = resolve_location(location)
    with translate_errors(location):
        filesystem.pipe_file(path, content)


@contextmanager
def open_for_writing(location: Location, compression: str | None = None) -> Iterator[IO[bytes]]:
    """Open a binary file for writing. `compression` is the name of an fsspec codec."""
    filesystem, path = resolve_location(location)
    with translate_errors(location):
        # /dev/stdout resolves to a name that cannot be opened if it is a pipe.
        file = filesystem.open(location if os.path.exists(location) else path, "wb")
    try:
        if compression is None:
            yield file
        else:
            from fsspec.compression import compr

            with compr[compression](file, mode="w") as compressed_file:
                yield compressed_file
    finally:
        with translate_errors(location):
            file.close()


def apply_to_files(filesystem: AbstractFileSystem, operation: Callable[[str], Any], paths: Iterable[str]) -> None:
    """Call `operation` on each path, concurrently on an object store."""
    with ThreadPoolExecutor(_CONCURRENT_REQUESTS if filesystem.async_impl else 1) as executor:
        list(executor.map(operation, paths))


def remove_file(location: Location) -> None:
    """Remove one file, if it exists."""
    filesystem, path = resolve_location(location)
    with suppress(FileNotFoundError), translate_errors(location):
        filesystem.rm_file(path)


def remove_tree(location: Location) -> None:
    """Remove a file, or a directory with its contents, if it exists."""
    filesystem, path = resolve_location(location)
    with suppress(FileNotFoundError), translate_errors(location):
        if not is_remote(location):
            (shutil.rmtree if os.path.isdir(path) else os.remove)(path)
            return
        apply_to_files(filesystem, filesystem.rm_file, filesystem.find(path))
        if not filesystem.async_impl:
            for directory in sorted({path, *filesystem.find(path, withdirs=True)}, reverse=True):
                with suppress(FileNotFoundError):
                    filesystem.rmdir(directory)


def open_zarr_store(location: Location, *, read_only: bool = False) -> Store:
    """Return the Zarr store at `location`. Pass `zarr_format=3` with it.

    Zarr deletes remote keys by pattern, so write only to a new location, with `write_empty_chunks=True`.
    """
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
    from zarr.storage import FsspecStore, LocalStore

    filesystem, path = resolve_location(location)
    if is_remote(location):
        # The wrapper reuses this filesystem's session; Zarr would open another one and never close it.
        return FsspecStore(AsyncFileSystemWrapper(filesystem, asynchronous=True), read_only=read_only, path=path)
    return LocalStore(Path(path), read_only=read_only)
