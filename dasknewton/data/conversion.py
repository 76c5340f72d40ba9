"""Reading files into a store, into a source in memory, or as a stream of batches for prediction."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dasknewton import __version__, formats, locations, outputs
from dasknewton.data.inference.alignment import align_to_schema
from dasknewton.data.inference.scan import ProgressCallback, ProgressMeter, read_with_schema, scan_files
from dasknewton.data.options import ColumnName, ReadOptions, as_tuple
from dasknewton.data.readers.files import File, Files, find_files, format_short_name
from dasknewton.data.schema import Schema, require_columns
from dasknewton.data.source import Source, convert_layout, count_strata, get_strata
from dasknewton.data.storage.chunks import DamagedStoreError
from dasknewton.data.storage.store import open_store, write_contents
from dasknewton.data.storage.stored_columns import create_column_decoder
from dasknewton.locations import Location

_DEFAULT_OPTIONS = ReadOptions()


class Batch(NamedTuple):
    x: Any  # raw features
    kept: pa.Table  # the requested columns as the file has them; a field of untyped text has the metadata "untyped"


def _find_store(files: Files) -> Location | None:
    inputs = as_tuple(files)
    return inputs[0] if len(inputs) == 1 and formats.read_kind(inputs[0]) else None


def _compute_origin(files: list[File], options: ReadOptions, schema: Schema | None) -> str:
    """Return a digest of everything that determines a converted store, with no password among its inputs."""
    file_keys = [
        [locations.redact_credentials(file.path), file.path.partition("?")[2], file.size, file.version, file.partition]
        for file in files
    ]
    key = [__version__, file_keys, options.to_json(), schema and schema.to_json()]
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()


def _open_if_current(store: Location, origin: str) -> Source | None:
    if formats.read_kind(store) != "store" or formats.read_attributes(store, "store")["origin"] != origin:
        return None
    try:
        return open_store(store)
    except DamagedStoreError:
        return None


def is_current(
    files: Files, store: Location, options: ReadOptions = _DEFAULT_OPTIONS, schema: Schema | None = None
) -> bool:
    """Return whether `store` is complete and was converted from the current `files` with `options` and `schema`."""
    return _open_if_current(store, _compute_origin(find_files(files), options, schema)) is not None


def convert(
    files: Files,
    store: Location,
    options: ReadOptions = _DEFAULT_OPTIONS,
    progress: ProgressCallback | None = None,
    *,
    schema: Schema | None = None,
    overwrite: bool = True,
) -> Source:
    """Stream `files` into `store`, unless it is current. With `schema`, read them as that training set was read."""
    data_files = find_files(files)
    origin = _compute_origin(data_files, options, schema)
    if source := _open_if_current(store, origin):
        return source
    with outputs.write_atomically(store, "store", inputs=as_tuple(files), overwrite=overwrite) as temporary_path:
        # The system's temporary directory may be small, or held in memory.
        parent = None if locations.is_remote(store) else os.path.dirname(temporary_path)
        with tempfile.TemporaryDirectory(dir=parent) as spill_directory:
            contents = scan_files(data_files, format_short_name(files), options, schema, spill_directory, progress)
            write_contents(temporary_path, contents, origin)
    return open_store(store)


def read_files(
    files: Files,
    options: ReadOptions = _DEFAULT_OPTIONS,
    progress: ProgressCallback | None = None,
    *,
    schema: Schema | None = None,
) -> Source:
    """Read `files` into memory, with the same result as `convert`. A store is opened, not loaded."""
    if store := _find_store(files):
        return align_to_schema(open_store(store), schema) if schema else open_store(store)
    contents = scan_files(find_files(files), format_short_name(files), options, schema, None, progress)
    blocks, stratum_count = tuple(contents.blocks), contents.schema.n_strata
    counts = np.array([count_strata(rows, stratum_count) for rows in blocks])
    weights = np.sum([np.bincount(get_strata(rows), rows.w, stratum_count) for rows in blocks], axis=0)
    return Source(contents.schema, contents.name, blocks, counts, rare=contents.rare, class_weights=weights)


def _stream_store(
    store: Location, schema: Schema, keep: Sequence[Any], progress: ProgressCallback | None
) -> Iterator[Batch]:
    source, is_converted = open_store(store), formats.read_attributes(store, "store")["origin"] is not None
    names = [column.name for column in source.schema.columns] or [""] * source.schema.n_features
    names += [*(source.schema.labels or ("label",)), *as_tuple(source.schema.weight)] if source.labelled else []
    decoders = {
        names[index]: create_column_decoder(source, index, names[index], is_converted)
        for index in require_columns([str(name) for name in keep], names, source.name)
    }
    align_rows, row_count = align_to_schema(replace(source, labelled=False), schema).select, 0
    for block_index, rows in enumerate(source.read_all()):
        kept = pa.table({name: decode_column(rows) for name, decode_column in decoders.items()})
        yield Batch(align_rows(rows, block_index).x, kept)
        row_count += rows.x.shape[0]
        if progress:
            progress(row_count, row_count / source.n_rows)


def stream(
    files: Files,
    schema: Schema,
    *,
    keep: Sequence[ColumnName] = (),
    options: ReadOptions | None = None,
    progress: ProgressCallback | None = None,
) -> Iterator[Batch]:
    """Yield batches of files or a store in source order, read as a model's training set was. Labels are optional."""
    if store := _find_store(files):
        yield from _stream_store(store, schema, as_tuple(keep), progress)
        return
    data_files = find_files(files)
    meter = ProgressMeter(data_files, progress)
    for rows, kept in read_with_schema(data_files, schema, options or _DEFAULT_OPTIONS, meter, False, keep):
        yield Batch(convert_layout(rows.x, schema.sparse), kept)
