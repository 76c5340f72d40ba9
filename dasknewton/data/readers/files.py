"""Input files: their names, versions, partition values and formats, and their contents as UTF-8 bytes."""

import codecs
import io
import os
import posixpath
import re
import uuid
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from importlib import import_module
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from fsspec import AbstractFileSystem

from dasknewton import formats
from dasknewton.data.options import ReadOptions, as_tuple
from dasknewton.errors import OptionError
from dasknewton.listing import Selection
from dasknewton.locations import (
    Location,
    is_http,
    is_remote,
    join_location,
    path_exists,
    redact_credentials,
    translate_errors,
)

Files = Location | Sequence[Location]

MAX_LINE_BYTES = 2**26
_HEAD_BYTES, _HEAD_LINE_COUNT = 2**18, 32
_MAX_CACHED_BYTES = 2**24
_CODEC_SIGNATURES = {"gzip": rb"\x1f\x8b", "bz2": rb"BZh\d1AY&SY", "lzma": rb"\xfd7zXZ", "zstd": rb"\x28\xb5\x2f\xfd"}
_FORMAT_SUFFIXES = {"csv": r"csv|tsv", "parquet": r"parquet|parq|pq", "libsvm": r"libsvm|svm|svmlight"}
_UNSUPPORTED_SIGNATURES = {
    "ZIP or Excel": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "tar or 7z": rb"(?s:.{257}ustar[\0 ])|7z\xbc\xaf",
    "NumPy, HDF5 or pickle": rb"\x93NUMPY|\x89HDF|\x80[\x02-\x05]",
    "Arrow, ORC, Avro or SQLite": rb"ARROW1\0|ORC[\0-\x08\n].{0,40}\0|Obj\x01|SQLite format",
    "JSON": rb'\s*(\[\s*)?\{\s*"|\s*\[\s*\[',
    "HTML or XML": rb"(?i)\s*<(!doctype|html|\?xml)",
    "ARFF": rb"(?i)(\s*%.*\n)*+\s*@relation\s",
}
_VERSION_KEYS = {"etag", "lastmodified", "last-modified", "last_modified", "mtime", "modify", "created", "crc"}
_LIBSVM_ROW = re.compile(rb"^[ \t]*[-+.\w,]++([ \t]+(qid|-?\d+):[-+.\w]+)+[ \t]*(#.*)?$", re.MULTILINE)


@dataclass
class File:
    filesystem: AbstractFileSystem = field(repr=False)
    path: str = field(repr=False)  # literal; an HTTP URL keeps its credentials
    name: str  # as the user would write it, without credentials
    size: int
    version: str  # changes when the content does
    partition: dict[str, str | None] = field(default_factory=dict)  # from directories named key=value
    bytes_read: int = 0  # before decompression, in the current pass

    def open_binary(self, is_sequential: bool = False) -> Any:
        """Open the file. An error from reading a remote one may contain credentials."""
        if not is_remote(self.name):
            return io.FileIO(self.path) if is_sequential else pa.OSFile(self.path)
        options: dict[str, Any] = {}
        if is_http(self.path) and (is_sequential or self.size <= _MAX_CACHED_BYTES):  # no range requests are needed
            options = {"block_size": 0} if is_sequential else {"cache_type": "all"}
        with translate_errors(self.name):
            return self.filesystem.open(self.path, "rb", **options)

    def read_blocks(self, encoding: str | None, block_bytes: int) -> Generator[bytes]:
        """Yield the decompressed content as UTF-8, without a byte-order mark. A truncated archive is an error."""
        is_utf8 = codecs.lookup(encoding or "utf-8").name.startswith("utf-8")
        decoder = None if is_utf8 else codecs.getincrementaldecoder(encoding or "")()
        codec, prefix = None, codecs.BOM_UTF8
        with io.BufferedReader(self.open_binary(is_sequential=True)) as file:
            try:
                head = file.peek(16)
                codec = next((name for name, pattern in _CODEC_SIGNATURES.items() if re.match(pattern, head)), None)
                stream = import_module(f"compression.{codec}").open(file) if codec else file
                while block := stream.read(block_bytes):
                    self.bytes_read = file.raw.tell()
                    yield (decoder.decode(block).encode() if decoder else block).removeprefix(prefix)
                    prefix = b""
                if decoder:
                    decoder.decode(b"", final=True)
            except UnicodeError as error:
                raise self.build_encoding_error(encoding, error) from None
            except Exception as error:  # each codec and filesystem has its own error type
                problem = "is truncated or corrupt" if codec else "cannot be read"
                raise OSError(f"{self.name} {problem}: {redact_credentials(str(error))}") from None

    def build_encoding_error(self, encoding: str | None, reason: object) -> OptionError:
        return OptionError(
            f"{self.name} is not {encoding or 'UTF-8'} text ({reason}): set <option:encoding>, for example to "
            "cp1252 or utf-16"
        )

    def build_line_length_error(self) -> ValueError:
        return ValueError(f"{self.name} has a line longer than the limit of {MAX_LINE_BYTES >> 20} MB")

    def read_head(self, encoding: str | None) -> bytes:
        """Return the first complete lines as UTF-8. Raise if the file is not text in a supported format."""
        blocks, line_count = [], 0
        with closing(self.read_blocks(encoding, _HEAD_BYTES)) as remaining_blocks:
            for block in remaining_blocks:
                blocks.append(block)
                line_count += max(block.count(b"\n"), block.count(b"\r"))
                if line_count > _HEAD_LINE_COUNT or len(blocks) * _HEAD_BYTES > MAX_LINE_BYTES:
                    break
            data, is_complete = b"".join(blocks), next(remaining_blocks, None) is None
        for format_name, pattern in _UNSUPPORTED_SIGNATURES.items():
            if re.match(pattern, data):
                raise ValueError(
                    f"{self.name} is in {format_name} format, which is not supported: save it as CSV, Parquet or LIBSVM"
                )
        if not is_complete and not (data := data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]):
            raise self.build_line_length_error()
        if data.count(0) > len(data) / 50:
            raise self.build_encoding_error(encoding, "it contains null bytes")
        try:
            data.decode()
        except UnicodeError as error:
            raise self.build_encoding_error(encoding, error) from None
        return data

    def detect_format(self, options: ReadOptions) -> str:
        """Return "csv", "parquet" or "libsvm", from `options`, the suffix or the content, in that order."""
        if options.format:
            return options.format
        for format_name, suffixes in _FORMAT_SUFFIXES.items():
            if re.search(rf"\.({suffixes})(\.(gz|gzip|bz2|xz|zst))?$", self.name, re.IGNORECASE):
                return format_name
        with closing(self.read_blocks(None, 4)) as blocks:
            if next(blocks, None) == b"PAR1":
                return "parquet"
        return "libsvm" if _LIBSVM_ROW.search(self.read_head(options.encoding).replace(b"\r", b"\n")) else "csv"

    def get_fraction_read(self) -> float:
        return min(self.bytes_read / max(self.size, 1), 1.0)

    def get_partition_keys(self, column_names: Collection[str]) -> tuple[str, ...]:
        """Return the partition keys that the file does not have as columns."""
        return tuple(key for key in self.partition if key not in column_names)

    def build_partition_columns(self, keys: Sequence[str], first_index: int, row_count: int) -> dict[int, pa.Array]:
        return {
            index: pa.repeat(pa.scalar(self.partition[key], pa.string()), row_count)
            for index, key in enumerate(keys, first_index)
        }


def _expand_location(location: str) -> tuple[list[File], str]:
    """Return the files of one input, and the directory below which key=value directories are partitions."""
    selection, name = Selection.from_location(location), redact_credentials(location)
    if os.path.exists(location) and not (os.path.isfile(location) or os.path.isdir(location)):
        raise ValueError(f"{name} is a pipe or a device. Input is read more than once, so save it to a file first")
    try:
        infos = selection.list_files()
    except FileNotFoundError:
        if not is_remote(location):
            raise
        infos = {}
    is_file = selection.root in infos
    if not is_file and any(path_exists(join_location(location, name)) for name in ("zarr.json", ".zgroup", ".zarray")):
        formats.read_attributes(location, "store")
        raise ValueError(f"{name} is a store, which must be the only input and needs no conversion")
    if not infos:
        raise FileNotFoundError(f"there is no data file at {name}")
    files = []
    for path, info in infos.items():
        file_name = name
        if not is_file:
            directory_name = name.rstrip("/").removesuffix(selection.pattern)
            file_name = posixpath.join(directory_name, path.removeprefix(selection.root).lstrip("/"))
        version = sorted((key, str(value)) for key, value in info.items() if key.lower() in _VERSION_KEYS)
        files.append(File(selection.filesystem, path, file_name, info["size"] or 0, str(version or uuid.uuid4())))
    root = redact_credentials(selection.root).rstrip("/")
    return files, posixpath.dirname(root) if is_file else root


def find_files(locations: Files) -> list[File]:
    """Expand paths, URLs, globs and directories into data files, keeping the order of `locations`."""
    expansions = [_expand_location(os.fspath(location)) for location in as_tuple(locations)]
    if not expansions:
        raise FileNotFoundError("no data file was specified")
    levels = zip(*(root.split("/") for _, root in expansions))
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    files = [file for files, _ in expansions for file in files]
    for file in files:
        directory = "/".join(redact_credentials(file.path).split("/")[common_depth:-1])
        for key, value in re.findall(r"([^/=]+)=([^/]*)", directory):
            file.partition[unquote(key)] = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
    return files


def format_short_name(locations: Files) -> str:
    names = [os.path.basename(redact_credentials(location).rstrip("/")) for location in as_tuple(locations)]
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
