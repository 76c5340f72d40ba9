"""Atomic outputs: each appears complete or not at all, and replaces only an output of the same kind.

A *kind* is "file" for a single file, or a key of `formats.FORMAT_VERSIONS` for a directory.
"""

import os
import posixpath
import re
import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil

from dasknewton.errors import OutputExistsError
from dasknewton.formats import METADATA_NAME, read_kind
from dasknewton.listing import Selection
from dasknewton.locations import (
    Location,
    apply_to_files,
    is_http,
    is_remote,
    join_location,
    list_directory,
    make_absolute,
    path_exists,
    redact_credentials,
    remove_file,
    remove_tree,
    resolve_location,
    translate_errors,
)

_DESKTOP_METADATA_NAMES = {".DS_Store", "Thumbs.db", "desktop.ini"}


def _is_stream(target: Location) -> bool:
    """Return whether `target` is a device or a pipe, which is written in place."""
    if os.fspath(target) in ("/dev/stdout", "/dev/stderr"):
        return True
    return os.path.exists(target) and not (os.path.isfile(target) or os.path.isdir(target))


def _check_input(target: Location, kind: str, input_location: Location) -> None:
    """Raise if writing `target` would replace a file of the input, or add a file to it."""
    filesystem, path = resolve_location(target)
    if is_remote(input_location) != is_remote(target):
        return
    selection = Selection.from_location(input_location)
    if type(selection.filesystem) is not type(filesystem):
        return
    name, input_name = redact_credentials(target), redact_credentials(input_location)
    input_paths = [] if selection.pattern else [selection.root]
    if path_exists(target):
        with suppress(FileNotFoundError):
            input_paths += selection.list_files()
    for input_path in input_paths:
        is_same_file = False
        if not is_remote(target):
            input_path = os.path.realpath(input_path)
            is_same_file = os.path.exists(path) and os.path.exists(input_path) and os.path.samefile(path, input_path)
        if is_same_file or f"{input_path}/".startswith(f"{path}/"):
            raise FileExistsError(f"writing {name} would destroy the input {input_name}: choose another name")
    root = selection.root if is_remote(target) else os.path.realpath(selection.root)
    if kind == "file" and Selection(selection.location, filesystem, root, selection.pattern).would_include(path):
        raise FileExistsError(f"{name} would later be read as part of the input {input_name}: write it elsewhere")


def _check_parent(target: Location) -> None:
    """Raise unless the bucket of `target` exists, or its local parent is writable and not in a store or model."""
    filesystem, path = resolve_location(target)
    name = redact_credentials(target)
    if is_http(target):
        raise PermissionError(f"cannot write {name}: HTTP locations are read-only")
    if is_remote(target):
        if filesystem.async_impl:
            with suppress(PermissionError), translate_errors(target):
                filesystem.info(path.partition("/")[0])
        return
    directory = os.path.dirname(path)
    while not os.path.exists(directory):
        directory = os.path.dirname(directory)
    if not os.path.isdir(directory):
        raise NotADirectoryError(f"cannot write {name}: {directory} is not a directory")
    if not os.access(directory, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write {name}: no write permission for {directory}")
    if (parent_kind := read_kind(directory)) in ("store", "model"):
        raise FileExistsError(f"cannot write {name} inside the {parent_kind} {directory}: choose a path outside it")


def check_output(
    target: Location, kind: str, *, inputs: Iterable[Location | None] = (), overwrite: bool = True
) -> None:
    """Raise the `OSError` that `write_atomically` would raise. `inputs` may be files, directories, globs or URLs."""
    if not os.fspath(target):
        raise FileNotFoundError("the output path is empty")
    if kind == "file" and _is_stream(target):
        return
    for input_location in filter(None, inputs):
        _check_input(target, kind, input_location)
    _check_parent(target)
    if not path_exists(target):
        return
    name, entries = redact_credentials(target), list_directory(target)
    if kind == "file":
        if entries is not None:
            raise IsADirectoryError(f"{name} is a directory, expected a file path")
    elif entries == []:
        return
    elif entries is None or read_kind(target) != kind:
        raise FileExistsError(f"{name} exists and is not a dasknewton {kind}, so it is not replaced")
    for entry in set(entries or ()) - {METADATA_NAME, *_DESKTOP_METADATA_NAMES}:
        if not path_exists(join_location(target, f"{entry}/{METADATA_NAME}")):
            raise FileExistsError(f"{name} contains {entry}, which is not part of a {kind}: move it out first")
    if not overwrite:
        raise OutputExistsError(f"{name} already exists: choose another name, or replace it with <option:overwrite>")


def _remove_stale_directories(directory: str, prefix: str) -> None:
    """Remove the temporary directories of this host's dead processes, except any with the only copy of an output."""
    for name in os.listdir(directory):
        match = re.fullmatch(re.escape(prefix) + r"(\d+)-\w+", name)
        if match and not psutil.pid_exists(int(match[1])) and not os.path.exists(f"{directory}/{name}/old"):
            shutil.rmtree(f"{directory}/{name}", ignore_errors=True)


@contextmanager
def _write_local(path: str) -> Iterator[str]:
    directory, name = os.path.split(path)
    os.makedirs(directory, exist_ok=True)
    prefix = f".partial-{socket.gethostname()}-"
    _remove_stale_directories(directory, prefix)
    temporary_directory = tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-", dir=directory)
    new_path, old_path = f"{temporary_directory}/new-{name[-60:]}", f"{temporary_directory}/old"
    try:
        yield new_path
        if os.path.exists(path):
            shutil.copymode(path, new_path)
        if os.path.isdir(path):
            os.rename(path, old_path)
        os.replace(new_path, path)
    finally:
        if os.path.exists(old_path) and not os.path.exists(path):
            os.rename(old_path, path)
        shutil.rmtree(temporary_directory, ignore_errors=True)


@contextmanager
def _write_remote(url: str) -> Iterator[str]:
    """Object stores cannot rename a directory, so the root metadata is removed first and copied last."""
    parent, name = url.rsplit("/", 1)
    temporary_url = f"{parent}/.partial-{uuid.uuid4().hex[:12]}-{name}"
    (filesystem, path), temporary_path = resolve_location(url), resolve_location(temporary_url)[1]
    try:
        yield temporary_url
    except BaseException:
        with suppress(OSError):
            remove_tree(temporary_url)
        raise

    def copy_file(source_path: str) -> None:
        target_path = path + source_path.removeprefix(temporary_path)
        if not filesystem.async_impl:
            filesystem.makedirs(posixpath.dirname(target_path), exist_ok=True)
        filesystem.cp_file(source_path, target_path)

    with translate_errors(url):
        source_paths = set(filesystem.find(temporary_path))
    metadata_paths = source_paths & {f"{temporary_path}/{METADATA_NAME}"}
    if metadata_paths:
        remove_file(join_location(url, METADATA_NAME))
        remove_tree(url)
    with translate_errors(url):
        apply_to_files(filesystem, copy_file, source_paths - metadata_paths)
        apply_to_files(filesystem, copy_file, metadata_paths)
    remove_tree(temporary_url)


@contextmanager
def write_atomically(
    target: Location, kind: str, *, inputs: Iterable[Location | None] = (), overwrite: bool = True
) -> Iterator[str]:
    """Yield a temporary location, which replaces `target` if the block succeeds and is removed otherwise."""
    check_output(target, kind, inputs=inputs, overwrite=overwrite)
    if kind == "file" and _is_stream(target):
        yield os.fspath(target)
        return
    with (_write_remote if is_remote(target) else _write_local)(make_absolute(target)) as temporary_location:
        yield temporary_location
        check_output(target, kind, overwrite=overwrite)  # another process may have created `target` meanwhile
