"""Zarr arrays whose chunks are raw bytes and a CRC-32C, read and written without Zarr's event loop.

Workers read a store once per pass, and a direct read takes a fraction of Zarr's CPU time.
"""

import hashlib
import socket
from dataclasses import dataclass, field, replace
from typing import Any

import google_crc32c
import numpy as np

from dasknewton import locations
from dasknewton.formats import METADATA_NAME, read_kind

_CRC_RESIDUE = 0x48674BC7  # the CRC-32C of any bytes followed by their own CRC-32C


class DamagedStoreError(OSError):
    """A chunk of a store is missing, or differs from what was written."""


@dataclass(frozen=True)
class ChunkedArray:
    """An array of a store, chunked along its first axis only."""

    store: str = field(repr=False)  # may contain credentials
    name: str
    dtype: str
    shape: tuple[int, ...]
    chunk_length: int

    @property
    def chunk_count(self) -> int:
        return -(-self.shape[0] // self.chunk_length)

    def get_chunk_key(self, chunk_index: int) -> str:
        return f"{self.name}/c.{chunk_index}" + ".0" * (len(self.shape) - 1)

    def write_metadata(self, fingerprint: str) -> None:
        """Write the metadata with which any Zarr reader opens the array. `fingerprint` identifies the store's rows."""
        import zarr
        from zarr.codecs import BytesCodec, Crc32cCodec

        with locations.translate_errors(self.store):
            zarr.create_array(
                locations.open_zarr_store(locations.join_location(self.store, self.name)),
                shape=self.shape,
                chunks=(self.chunk_length, *self.shape[1:]),
                dtype=self.dtype,
                serializer=BytesCodec(endian="little"),
                compressors=[Crc32cCodec()],
                chunk_key_encoding={"name": "default", "separator": "."},
                attributes={"fingerprint": fingerprint},
                zarr_format=3,
            )

    def read_metadata_checksum(self) -> int:
        """Return a checksum of the array's metadata, which changes when the store is replaced by other rows."""
        return google_crc32c.value(self._read_key(f"{self.name}/{METADATA_NAME}"))

    def _read_key(self, key: str) -> bytes:
        try:
            return locations.read_bytes(locations.join_location(self.store, key))
        except FileNotFoundError:
            if read_kind(self.store) is None:
                raise FileNotFoundError(
                    f"the store {locations.redact_credentials(self.store)} was removed, or is not visible from "
                    f"{socket.gethostname()}: every worker needs it at the same path or URL"
                ) from None
            raise self.build_damage_error(key, "is missing") from None

    def _read_chunk(self, chunk_index: int) -> np.ndarray:
        data = self._read_key(key := self.get_chunk_key(chunk_index))
        shape = (self.chunk_length, *self.shape[1:])
        size = int(np.prod(shape))
        if len(data) != size * np.dtype(self.dtype).itemsize + 4 or google_crc32c.value(data) != _CRC_RESIDUE:
            raise self.build_damage_error(key, "is truncated or modified")
        return np.frombuffer(data, self.dtype, size).reshape(shape)

    def build_damage_error(self, key: str, problem: str) -> DamagedStoreError:
        name = locations.redact_credentials(self.store)
        return DamagedStoreError(f"the store {name} is damaged or was overwritten: {key} {problem}. Convert it again")

    def read_range(self, start: int, stop: int) -> np.ndarray:
        """Return a range of the first axis. The result may be read-only."""
        if start == stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        first_index = start // self.chunk_length
        chunks = [self._read_chunk(index) for index in range(first_index, -(-stop // self.chunk_length))]
        offset = first_index * self.chunk_length
        return (chunks[0] if len(chunks) == 1 else np.concatenate(chunks))[start - offset : stop - offset]

    def to_json(self) -> dict[str, Any]:
        return {"dtype": self.dtype, "shape": list(self.shape), "chunk_length": self.chunk_length}


class ChunkWriter:
    """Appends rows to a new array with the dtype and row shape of `template`, and writes each chunk once it is full."""

    def __init__(self, store: str, name: str, template: np.ndarray, chunk_length: int) -> None:
        dtype = template.dtype.newbyteorder("<").str
        self.array = ChunkedArray(store, name, dtype, (0, *template.shape[1:]), chunk_length)
        self.pending = template[:0]
        self.row_count = self.chunk_count = 0
        self.digest = hashlib.sha256()  # of the chunks' checksums
        locations.make_directories(locations.join_location(store, name))

    def append_rows(self, values: np.ndarray) -> None:
        values = values.astype(self.array.dtype, casting="safe", copy=False)
        self.row_count += len(values)
        self.pending = np.concatenate([self.pending, values]) if len(self.pending) else values
        while len(self.pending) >= self.array.chunk_length:
            self._write_chunk()

    def _write_chunk(self) -> None:
        values, self.pending = self.pending[: self.array.chunk_length], self.pending[self.array.chunk_length :]
        data = values.tobytes().ljust(self.array.chunk_length * values[0].nbytes, b"\0")
        checksum = google_crc32c.value(data).to_bytes(4, "little")
        key = self.array.get_chunk_key(self.chunk_count)
        locations.write_bytes(locations.join_location(self.array.store, key), data + checksum)
        self.digest.update(checksum)
        self.chunk_count += 1

    def finish_array(self) -> ChunkedArray:
        """Write the last, partial chunk, and return the array with its final shape."""
        if len(self.pending):
            self._write_chunk()
        return replace(self.array, shape=(self.row_count, *self.array.shape[1:]))
