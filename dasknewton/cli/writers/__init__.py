"""Output files: bytes, or a stream of Arrow tables as CSV, TSV or Parquet."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import IO

import pyarrow as pa

from dasknewton.cli.writers.delimited import write_delimited
from dasknewton.cli.writers.parquet import write_parquet
from dasknewton.locations import is_remote, open_for_writing, resolve_location
from dasknewton.outputs import write_atomically

_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_PARQUET_SUFFIX = re.compile(r"\.(parquet|parq|pq|pqt)(\.(gzip|snappy|zstd|brotli|lz4))?$")
# Suffixes that other programs would not read as CSV. Parquet's get here only with a compression suffix.
_OTHER_FORMAT_SUFFIX = re.compile(
    r"\.(parquet|parq|pq|pqt|(nd)?jsonl?|xlsx?|ods|zarr|np[yz]|feather|arrow|orc|avro|h5|hdf5|pkl|zip|tar|7z|lz4|onnx)"
)


@contextmanager
def open_output_file(path: str, *, overwrite: bool = True, compression: str | None = None) -> Iterator[IO[bytes]]:
    """Yield a binary file that appears at `path` when the block succeeds."""
    with (
        write_atomically(path, "file", overwrite=overwrite) as temporary_path,
        open_for_writing(temporary_path, compression) as file,
    ):
        yield file


@contextmanager
def open_table_writer(
    path: str | None, *, overwrite: bool, escape_formulas: bool
) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends a table to `path`, in the format of its suffix, or to standard output as CSV."""
    name = os.path.basename(path or "").lower()
    if path and _PARQUET_SUFFIX.search(name):
        directory = None if is_remote(path) else os.path.dirname(resolve_location(path)[1])
        with open_output_file(path, overwrite=overwrite) as file, write_parquet(file, directory) as write_table:
            yield write_table
        return
    stem, suffix = os.path.splitext(name)
    if compression := _COMPRESSIONS.get(suffix):
        suffix = os.path.splitext(stem)[1]
    if _OTHER_FORMAT_SUFFIX.fullmatch(suffix):
        raise ValueError(f"cannot write {path}: expected .parquet, or .csv or .tsv with an optional .gz, .bz2 or .xz")
    output = open_output_file(path, overwrite=overwrite, compression=compression) if path else None
    with (
        output or nullcontext(sys.stdout.buffer) as file,
        write_delimited(file, "\t" if suffix == ".tsv" else ",", escape_formulas) as write_table,
    ):
        yield write_table
