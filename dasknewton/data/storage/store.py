"""The Zarr store: raw rows in source order, one chunk per block. docs/formats.md has the layout."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dasknewton import formats, locations, outputs
from dasknewton.data.inference.matrices import check_finite
from dasknewton.data.schema import Schema
from dasknewton.data.source import Rows, Source, compute_block_length, count_strata, get_strata, regroup_rows
from dasknewton.data.storage.chunks import ChunkedArray, ChunkWriter
from dasknewton.locations import Location

_SPARSE_CHUNK_LENGTH = 2**17


class Contents(NamedTuple):
    """A data set to be written to a store. Every block except the last has the schema's block length."""

    schema: Schema
    name: str
    blocks: Iterable[Rows]
    rare: dict[int, tuple[str, ...]]


def _split_arrays(rows: Rows) -> dict[str, np.ndarray]:
    arrays = {"labels": rows.y, "weights": rows.w}
    if sparse.issparse(rows.x):
        lengths, indices = np.diff(rows.x.indptr).astype(np.int32), rows.x.indices.astype(np.int32, copy=False)
        arrays.update(row_lengths=lengths, indices=indices, values=rows.x.data)
    else:
        arrays.update(features=rows.x)
    return {name: array for name, array in arrays.items() if array is not None}


def write_contents(location: str, contents: Contents, origin: str | None = None) -> None:
    """Write a store at a new location. The root metadata, without which it does not open, is written last."""
    import zarr

    schema = contents.schema
    writers: dict[str, ChunkWriter] = {}
    counts, weights, offsets = [], np.zeros(schema.n_strata), [0]
    for rows in contents.blocks:
        for name, values in _split_arrays(rows).items():
            if name not in writers:
                length = _SPARSE_CHUNK_LENGTH if name in ("indices", "values") else rows.x.shape[0]
                writers[name] = ChunkWriter(location, name, values, length)
            writers[name].append_rows(values)
        counts.append(count_strata(rows, schema.n_strata).tolist())
        weights += np.bincount(get_strata(rows), rows.w, schema.n_strata)
        if schema.sparse:
            offsets.append(offsets[-1] + int(rows.x.nnz))
    if not counts:
        raise ValueError(f"{contents.name} has no rows")
    arrays = [writer.finish_array() for writer in writers.values()]
    fingerprint = hashlib.sha256(b"".join(writer.digest.digest() for writer in writers.values())).hexdigest()
    for array in arrays:
        array.write_metadata(fingerprint)
    attributes = {
        **formats.build_format_attributes("store"),
        "arrays": {array.name: array.to_json() for array in arrays},
        "name": contents.name,
        "origin": origin,
        "schema": schema.to_json(),
        "rare": {str(index): list(values) for index, values in contents.rare.items()},
        "counts": counts,
        "class_weights": weights.tolist(),
        "offsets": offsets,
    }
    with locations.translate_errors(location):
        zarr.create_group(locations.open_zarr_store(location), attributes=attributes, zarr_format=3)


def write_store(source: Source, path: Location, *, overwrite: bool = True) -> Source:
    """Save `source` block by block, and open the result."""

    def check_rows(rows: Rows) -> Rows:
        check_finite(rows.x, source.schema)
        return rows

    blocks = regroup_rows(
        map(check_rows, source.read_all()), compute_block_length(source.schema.n_features, source.schema.sparse)
    )
    with outputs.write_atomically(path, "store", overwrite=overwrite) as temporary_path:
        write_contents(temporary_path, Contents(source.schema, source.name, blocks, source.rare))
    return open_store(path)


@dataclass(frozen=True)
class _BlockReader:
    arrays: dict[str, ChunkedArray]
    feature_count: int
    metadata_checksum: int  # of the first array, when the store was opened

    def read_block(self, start: int, stop: int, value_offset: int) -> Rows:
        def read_array(name: str) -> Any:
            return self.arrays[name].read_range(start, stop) if name in self.arrays else None

        x, y, w, row_lengths = map(read_array, ("features", "labels", "weights", "row_lengths"))
        if x is None:
            pointers = np.concatenate([[0], np.cumsum(row_lengths)])
            value_range = value_offset, value_offset + pointers[-1]
            x = (*(self.arrays[name].read_range(*value_range) for name in ("values", "indices")), pointers)
        first_array = next(iter(self.arrays.values()))
        if first_array.read_metadata_checksum() != self.metadata_checksum:  # checked last, so that it covers the chunks
            name = locations.redact_credentials(first_array.store)
            raise OSError(f"the store {name} was overwritten with other rows after it was opened")
        if row_lengths is not None:
            x = sparse.csr_matrix(x, shape=(stop - start, self.feature_count), copy=True)
        return Rows(x, y, w)


def _check_chunks_exist(array: ChunkedArray) -> None:
    names = locations.list_directory(locations.join_location(array.store, array.name)) or ()
    keys = {f"{array.name}/{name}" for name in names}
    for key in map(array.get_chunk_key, range(array.chunk_count)):
        if key not in keys:
            raise array.build_damage_error(key, "is missing")


def open_store(path: Location) -> Source:
    """Return a store's rows as lazy blocks for any process. Raise `DamagedStoreError` if a chunk is missing."""
    attributes, store = formats.read_attributes(path, "store"), locations.make_absolute(path)
    schema = Schema.from_json(attributes["schema"])
    arrays = {
        name: ChunkedArray(store, name, array["dtype"], tuple(array["shape"]), array["chunk_length"])
        for name, array in attributes["arrays"].items()
    }
    if not locations.is_http(store):  # a web server may not list directories
        for array in arrays.values():
            _check_chunks_exist(array)
    reader = _BlockReader(arrays, schema.n_features, next(iter(arrays.values())).read_metadata_checksum())
    counts = np.array(attributes["counts"], np.int64)
    boundaries = [0, *np.cumsum(counts.sum(axis=1)).tolist()]
    offsets = attributes["offsets"] if schema.sparse else boundaries
    # A store written by 0.2.0 may have a URL signature in their name.
    name = attributes["name"] if attributes["origin"] else os.path.basename(locations.redact_credentials(store))
    return Source(
        schema,
        re.sub(r"\?\w+=\S*", "", name),
        tuple(partial(reader.read_block, *arguments) for arguments in zip(boundaries, boundaries[1:], offsets)),
        counts,
        labelled="labels" in arrays,
        rare={int(index): tuple(values) for index, values in attributes["rare"].items()},
        class_weights=np.array(attributes["class_weights"]),
    )
