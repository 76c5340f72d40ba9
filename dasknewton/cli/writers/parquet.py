"""Parquet output.

A Parquet file has one schema, but the type of a kept column is known only after its last row: parts may store it with
different Arrow types, and CSV cells have none. So tables are spilled to a temporary file first.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dasknewton.cli.writers.delimited import format_column

_ROW_GROUP_BYTES = 2**25
_UNTYPED_KEY = b"untyped"  # the readers' field metadata for text from CSV cells and partition directories


def _parse_text(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.ChunkedArray:
    return pc.if_else(pc.equal(column, ""), None, column).cast(data_type)


def _is_lossless(column: pa.ChunkedArray, data_type: pa.DataType) -> bool:
    """Return whether the text `column` is unchanged by a round trip through `data_type`, apart from a final ".0"."""
    try:
        restored = _parse_text(column, data_type).cast(column.type)
    except pa.ArrowInvalid:
        return False
    expected = pc.replace_substring_regex(column, r"\.0$", "") if pa.types.is_floating(data_type) else column
    return pc.all(pc.equal(restored, expected), min_count=0).as_py()


class _ColumnTypes:
    """The types that one column has in the tables so far."""

    def __init__(self) -> None:
        self.stored_types: list[pa.DataType] = []
        self.has_untyped_text = False
        self.lossless_types = [pa.int64(), pa.uint64(), pa.float64(), pa.date32()]

    def update(self, field: pa.Field, column: pa.ChunkedArray) -> None:
        if _UNTYPED_KEY in (field.metadata or {}):
            self.has_untyped_text = True
            self.lossless_types = [candidate for candidate in self.lossless_types if _is_lossless(column, candidate)]
        elif field.type not in self.stored_types:
            self.stored_types.append(field.type)

    def unify(self) -> pa.DataType:
        """Return a type that represents every value: the common type if there is one, otherwise text."""
        data_types = self.stored_types + [*self.lossless_types, pa.string()][: self.has_untyped_text]
        decoded_types = [item.value_type if pa.types.is_dictionary(item) else item for item in data_types]
        for candidates in (data_types, decoded_types):
            with suppress(pa.ArrowTypeError, pa.ArrowInvalid):
                schemas = [pa.schema({"": data_type}) for data_type in candidates]
                return pa.unify_schemas(schemas, promote_options="permissive").types[0]
        return pa.string()


def _cast_column(column: pa.ChunkedArray, field: pa.Field, data_type: pa.DataType) -> pa.ChunkedArray:
    if column.type == data_type:
        return column
    if pa.types.is_string(data_type) or pa.types.is_large_string(data_type):
        return format_column(column, field.name).cast(data_type)
    return _parse_text(column, data_type) if _UNTYPED_KEY in (field.metadata or {}) else column.cast(data_type)


def _write_row_groups(file: IO[bytes], schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    dictionary_columns = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(file, schema, use_dictionary=dictionary_columns) as writer:
        pending, pending_bytes = [], 0
        for table in tables:
            pending.append(pa.table([*map(_cast_column, table.columns, table.schema, schema.types)], schema=schema))
            pending_bytes += table.nbytes
            if pending_bytes > _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(pending))
                pending, pending_bytes = [], 0
        if pending:
            writer.write_table(pa.concat_tables(pending))


@contextmanager
def write_parquet(file: IO[bytes], spill_directory: str | None) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends a table. `file` is written when the block succeeds."""
    names: list[str] = []
    column_types: list[_ColumnTypes] = []
    table_count = 0

    def write_table(table: pa.Table) -> None:
        nonlocal names, column_types, table_count
        if not table_count:
            names, column_types = table.column_names, [_ColumnTypes() for _ in table.schema]
        for types, field, column in zip(column_types, table.schema, table.columns, strict=True):
            types.update(field, column)
        with pa.ipc.new_stream(spill_file, table.schema) as writer:
            writer.write_table(table)
        table_count += 1

    with TemporaryFile(dir=spill_directory) as spill_file:
        yield write_table
        spill_file.seek(0)
        schema = pa.schema(zip(names, (types.unify() for types in column_types)))
        _write_row_groups(file, schema, (pa.ipc.open_stream(spill_file).read_all() for _ in range(table_count)))
