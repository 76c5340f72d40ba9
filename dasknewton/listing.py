"""Expansion of an input location (a file, a directory or a glob) into data files."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fsspec import AbstractFileSystem

from dasknewton.locations import Location, is_http, is_remote, redact_credentials, resolve_location, translate_errors

_EXCLUDED_PATH = re.compile(
    r"""(^|/)(\.|_(?![^/]*=[^/]*/))  # hidden entries and _SUCCESS, but not the partition directory _key=value
    | (^|/)((readme|licen[sc]e)(\.txt|\.rst)?|thumbs\.db|desktop\.ini)$
    | \.(md|json|ya?ml|crc|html|png|onnx)$
    | (/|_\$folder\$)$  # directory markers on an object store
    | \.zarr/ | (^|/)fit-[0-9a-f]{16}/  # stores, models and checkpoints
    """,
    re.IGNORECASE | re.VERBOSE,
)
_TABLE_FORMAT_MARKERS = {
    "Delta Lake": re.compile(r"(^|/)_delta_log/"),
    "Hudi": re.compile(r"(^|/)\.hoodie/"),
    "Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json$"),
}
_HISTORY_SUFFIX, _REPORT_SUFFIX = "history.csv", "report.html"  # written side by side by a training run


@dataclass(frozen=True)
class Selection:
    """The files that an input location selects: those in or equal to `root` that match `pattern`, if there is one."""

    location: str
    filesystem: AbstractFileSystem
    root: str
    pattern: str = ""

    @classmethod
    def from_location(cls, location: Location) -> Selection:
        """Split `location` after its longest existing prefix, in which glob characters are literal."""
        location = os.fspath(location)
        filesystem, path = resolve_location(location)
        if not is_remote(location):  # the name of a symbolic link, not of its target, gives the suffix and partition
            path = os.path.join(resolve_location(os.path.dirname(location) or ".")[1], os.path.basename(location))
            path = os.path.normpath(path) if os.path.lexists(path) else resolve_location(location)[1]
        root = path
        glob_characters = r"^[^?]*\*" if is_http(location) else r"[*?[]"
        with translate_errors(location):
            while re.search(glob_characters, root) and not filesystem.exists(root):
                root = posixpath.dirname(root)
        return cls(location, filesystem, root, path.removeprefix(root).lstrip("/"))

    def would_include(self, path: str) -> bool:
        """Return whether a new file at `path`, in the same filesystem, would be read as part of this input."""
        prefix = self.root.rstrip("/") + "/"
        relative_path = path.removeprefix(prefix)
        if not path.startswith(prefix) or _EXCLUDED_PATH.search(relative_path) or path.endswith(_HISTORY_SUFFIX):
            return False
        patterns = (self.pattern, f"{self.pattern}/**") if self.pattern else ("**",)
        return any(re.match(glob.translate(pattern, recursive=True), relative_path) for pattern in patterns)

    def list_files(self) -> dict[str, dict[str, Any]]:
        """Return fsspec's `info` of each data file by path, in natural order: part-2 precedes part-10."""
        with translate_errors(self.location):
            files = self._find_files()
            if self.root in files:
                return files
            has_delta_log = self.pattern and self.filesystem.exists(f"{self.root}/_delta_log")
            history_paths = {
                path
                for path in files
                if path.endswith(_HISTORY_SUFFIX)
                and self.filesystem.exists(path.removesuffix(_HISTORY_SUFFIX) + _REPORT_SUFFIX)
            }
        relative_paths = {path: path.removeprefix(self.root.rstrip("/") + "/") for path in files}
        for format_name, marker in _TABLE_FORMAT_MARKERS.items():
            if has_delta_log or any(map(marker.search, relative_paths.values())):
                raise ValueError(
                    f"{redact_credentials(self.location)} is a {format_name} table, whose files include deleted rows. "
                    "This format is not supported: export the table to Parquet"
                )
        zarr_groups = tuple(path.removesuffix("zarr.json") for path in files if path.endswith("/zarr.json"))
        return {
            path: files[path]
            for path in sorted(files.keys() - history_paths, key=_get_natural_key)
            if not _EXCLUDED_PATH.search(relative_paths[path] or "/") and not path.startswith(zarr_groups)
        }

    def _find_files(self) -> dict[str, dict[str, Any]]:
        filesystem, root = self.filesystem, self.root
        if not is_remote(self.location):
            names = glob.glob(self.pattern, root_dir=root, recursive=True) if self.pattern else []
            starts = [os.path.join(root, name) for name in names] if self.pattern else [root]
            visited: set[str] = set()
            paths = (path for start in starts if os.path.lexists(start) for path in _walk_local(start, visited))
            return {path: {} if _EXCLUDED_PATH.search(path[len(root) :]) else _stat_local(path) for path in paths}
        if self.pattern:
            matches = filesystem.glob(f"{glob.escape(root)}/{self.pattern}", detail=True)
        else:
            matches = {root: filesystem.info(root)}
        files: dict[str, dict[str, Any]] = {}
        for path, info in matches.items():
            files |= filesystem.find(path, detail=True) if info["type"] == "directory" else {path: info}
        return files


def _walk_local(path: str, visited: set[str]) -> Iterator[str]:
    """Yield the files at or below `path`. Symbolic links are followed, and each directory is visited once."""
    if not os.path.isdir(path):
        yield path
    elif (real_path := os.path.realpath(path)) not in visited:
        visited.add(real_path)
        with os.scandir(path) as entries:
            ordered_entries = sorted(entries, key=lambda entry: (entry.is_symlink(), entry.name))
        for entry in ordered_entries:
            if not entry.name.startswith(".") or entry.name == ".hoodie":
                yield from _walk_local(entry.path, visited)


def _stat_local(path: str) -> dict[str, Any]:
    """Return the size and version of a file. Unlike `mtime`, `ctime` cannot be restored by `cp -p` or `rsync`."""
    status = os.stat(path)
    return {"size": status.st_size, "mtime": [status.st_mtime_ns, status.st_ctime_ns, status.st_ino]}


def _get_natural_key(path: str) -> tuple[list[Any], str]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", path))], path
