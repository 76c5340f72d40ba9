"""Parquet files, alone or as the parts of a partitioned directory."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dasknewton.data.readers.files import File
from dasknewton.locations import redact_credentials

_BATCH_BYTES, _MAX_BATCH_BYTES = 2**24, 2**25
_MIN_BATCH_ROW_COUNT = 2048  # amortises the cost per column in a wide file, up to _MAX_BATCH_BYTES
_PROBE_ROW_COUNT = 64
_BUFFER_BYTES = 2**16


def _get_period_frequency(field: pa.Field) -> str | None:
    """Return the frequency of a pandas period column, whether or not pandas has registered its extension type."""
    if (field.metadata or {}).get(b"ARROW:extension:name") == b"pandas.period":
        return json.loads(field.metadata[b"ARROW:extension:metadata"])["freq"]
    return field.type.freq if getattr(field.type, "extension_name", None) == "pandas.period" else None


def _convert_periods(array: pa.Array, frequency: str) -> pa.Array:
    import pandas as pd

    ordinals = getattr(array, "storage", array).fill_null(pd.NaT.value).to_numpy()
    return pa.array(pd.PeriodIndex.from_ordinals(ordinals, freq=frequency).to_timestamp())


class ParquetFile:
    named = True

    def __init__(self, file: File) -> None:
        self.file, self.metadata = file, None
        with self._open_parquet() as parquet:
            schema, self.metadata = parquet.schema_arrow, parquet.metadata
        self.fields = list(schema)
        self.typed_indices = range(len(schema))  # indices of the columns whose type the file declares
        self.names = (*schema.names, *file.get_partition_keys(schema.names))
        pandas_metadata = schema.pandas_metadata or {}
        index_names = pandas_metadata.get("index_columns", ())
        self.unused_indices = {index for index, name in enumerate(self.names) if name in index_names}
        self.categorical_names = {
            column.get("field_name")
            for column in pandas_metadata.get("columns", ())
            if column.get("pandas_type") == "categorical"
        }

    @contextmanager
    def _open_parquet(self) -> Iterator[pq.ParquetFile]:
        with self.file.open_binary() as stream:
            try:
                yield pq.ParquetFile(
                    stream,
                    metadata=self.metadata,
                    buffer_size=_BUFFER_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                    coerce_int96_timestamp_unit="us",  # nanoseconds overflow after the year 2262
                )
            except Exception as error:  # each filesystem has its own error type
                raise OSError(f"{self.file.name} cannot be read as Parquet: {redact_credentials(str(error))}") from None

    def read_head(self) -> dict[int, pa.Array]:
        """Return the first rows, by column index."""
        return next(self._iterate_batches(range(len(self.names)), {}, _MIN_BATCH_ROW_COUNT), {})

    def read_batches(
        self, indices: Collection[int], kinds: dict[int, str], decimal: str | None
    ) -> Iterator[dict[int, Any]]:
        """Yield the columns at `indices` in batches of bounded size."""
        return self._iterate_batches(indices, kinds, _BATCH_BYTES)

    def _compute_batch_row_count(self, parquet: pq.ParquetFile, fields: Collection[pa.Field]) -> int:
        row_bytes = 8 * max(len(fields), 1)
        if variable_names := [field.name for field in fields if not pa.types.is_primitive(field.type)]:
            # The metadata covers all rows, but counts a dictionary-encoded value once; the probe measures decoded rows.
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            sizes = [group.total_byte_size // max(group.num_rows, 1) for group in groups]
            if probe := next(parquet.iter_batches(_PROBE_ROW_COUNT, columns=variable_names), None):
                sizes.append(probe.nbytes // len(probe))
            row_bytes = max([row_bytes, *sizes])
        return max(_BATCH_BYTES // row_bytes, min(_MIN_BATCH_ROW_COUNT, _MAX_BATCH_BYTES // row_bytes), 1)

    def _restore_type(self, array: pa.Array, field: pa.Field, is_kept: bool) -> pa.Array:
        """Apply the logical types that Arrow does not: periods, categories other than text, and unannotated text."""
        if frequency := _get_period_frequency(field):
            return _convert_periods(array, frequency)
        if is_kept:
            return array
        if field.type in (pa.binary(), pa.large_binary(), pa.binary_view()):
            with suppress(pa.ArrowInvalid):
                array = array.cast(pa.string())
        return array.dictionary_encode() if field.name in self.categorical_names else array

    def _iterate_batches(
        self, indices: Collection[int], kinds: dict[int, str], max_row_count: int
    ) -> Iterator[dict[int, Any]]:
        width = len(self.fields)
        fields = {index: self.fields[index] for index in indices if index < width}
        special_fields = {
            index: field
            for index, field in fields.items()
            if not pa.types.is_primitive(field.type) or field.metadata or field.name in self.categorical_names
        }
        with self._open_parquet() as parquet:
            batch_row_count = min(self._compute_batch_row_count(parquet, fields.values()), max_row_count)
            row_count = 0
            for batch in parquet.iter_batches(batch_row_count, columns=[field.name for field in fields.values()]):
                columns = {index: batch[self.names[index]] for index in fields}
                for index, field in special_fields.items():
                    columns[index] = self._restore_type(columns[index], field, kinds.get(index) == "verbatim")
                row_count += len(batch)
                self.file.bytes_read = self.file.size * row_count // max(parquet.metadata.num_rows, 1)
                yield columns | self.file.build_partition_columns(self.names[width:], width, len(batch))

    def locate_row(self, row_index: int) -> str:
        return f"{self.file.name}, row {row_index + 1}"
