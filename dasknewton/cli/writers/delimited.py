"""CSV and TSV output."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dasknewton.cli.shell import print_warning
from dasknewton.terminal import escape_control_characters

_FORMULA = r"(?s)^\s*[=+\-@]."
_SIGNED_NUMBER = r"^\s*[+-][\d\s.,:/'%]*(\d[eE][+-]?\d+)?$"  # has no letters or brackets, so it calls no function
_WRITE_BATCH_VALUES = 2**16


def format_column(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Return numbers, booleans, dates and times unchanged, and values of any other type as `large_string`."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    data_type = column.type
    if pa.types.is_nested(data_type):
        values = [None if value is None else json.dumps(value, default=str) for value in column.to_pylist()]
    elif isinstance(data_type, pa.BaseExtensionType) or pa.types.is_duration(data_type):
        # Arrow would write the storage: the bytes of a UUID, or an integer without its unit.
        objects = column.to_pandas() if "pandas" in getattr(data_type, "extension_name", "") else column.to_pylist()
        values = [str(value) if is_valid else None for value, is_valid in zip(objects, column.is_valid().to_pylist())]
    elif pa.types.is_primitive(data_type) or pa.types.is_decimal(data_type):
        return column
    else:
        try:
            return column.cast(pa.large_string())
        except pa.ArrowInvalid:
            raise ValueError(f"column {name!r} contains bytes that are not UTF-8: write Parquet instead") from None
    return pa.chunked_array([values], pa.large_string())


@contextmanager
def write_delimited(file: IO[bytes], delimiter: str, escape_formulas: bool) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends a table to `file`.

    With `escape_formulas`, text that a spreadsheet would evaluate is prefixed with an apostrophe. If `file` is a
    terminal, control characters are escaped.
    """
    formula_count, is_first_table, is_terminal = 0, True, file.isatty()

    def escape_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
        nonlocal formula_count
        if not pa.types.is_large_string(column.type):
            return column
        if is_terminal:
            values = [value and escape_control_characters(value) for value in column.to_pylist()]
            column = pa.chunked_array([values], column.type)
        if not escape_formulas or not pc.any(is_formula := pc.match_substring_regex(column, _FORMULA)).as_py():
            return column
        is_formula = pc.and_not(is_formula, pc.match_substring_regex(column, _SIGNED_NUMBER))
        formula_count += pc.sum(is_formula).as_py()
        return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)

    def write_table(table: pa.Table) -> None:
        nonlocal is_first_table
        names = table.column_names
        columns = [escape_text(format_column(column, name)) for column, name in zip(table.columns, names)]
        if is_first_table:
            names = escape_text(pa.chunked_array([names], pa.large_string())).to_pylist()
        batch_size = max(_WRITE_BATCH_VALUES // len(names), 128)
        options = csv.WriteOptions(include_header=is_first_table, delimiter=delimiter, batch_size=batch_size)
        csv.write_csv(pa.table(columns, names), file, options)
        is_first_table = False

    yield write_table
    file.flush()
    if formula_count:
        print_warning(f"{formula_count:,} cells look like formulas and are prefixed with '; --verbatim disables this")
