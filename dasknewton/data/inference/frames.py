"""Statistics and raw matrices of pandas frames, in memory or as the partitions of a Dask frame."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dasknewton.data.inference.categories import CategoryCounts, canonicalize_categories, encode_text
from dasknewton.data.inference.parsing import InvalidValueError, ValueFormat, parse_values
from dasknewton.data.inference.type_inference import (
    ColumnStatistics,
    check_total_row,
    infer_column_type,
    infer_value_formats,
)
from dasknewton.data.options import ReadOptions
from dasknewton.data.schema import Column, Schema, find_columns, require_columns

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_DEFAULT_REMEDY = "Correct it, list it in missing_values, or give the column the category dtype"
_REMEDIES = {
    "decimal": "Read the file with pandas' decimal or thousands option",
    "infinity": "Replace it by a number or by NaN",
    "date": "Convert the column with pandas.to_datetime",
}


class FrameEncoding(NamedTuple):
    """What all partitions of a training frame share beyond its schema."""

    formats: list[ValueFormat]
    rare: dict[int, pa.Array]


def _convert_to_arrow(series: pd.Series) -> pa.Array:
    if series.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: column {series.name!r}")
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    elif isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    elif isinstance(series.dtype, pd.CategoricalDtype):
        codes, categories = series.array.codes, pd.Series(series.dtype.categories, name=series.name)
        values = _convert_to_arrow(categories.map(str) if categories.dtype.name.startswith("interval") else categories)
        if pa.types.is_nested(values.type):
            values = pa.array(map(str, categories), pa.string())
        return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes < 0), values)
    elif isinstance(series.dtype, np.dtype) and not series.dtype.isnative:
        series = series.astype(series.dtype.newbyteorder("="))
    try:
        array = pa.array(series, from_pandas=True)
    except pa.ArrowInvalid, pa.ArrowTypeError, OverflowError:  # objects of several types
        array = pa.array(series.map(str, na_action="ignore"), pa.string(), from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _is_numpy_number(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiu"


def has_default_names(header: pd.Index) -> bool:
    return header.dtype.kind in "iu" and header.equals(pd.RangeIndex(len(header)))


def compute_statistics(frame: pd.DataFrame, missing: tuple[str, ...]) -> dict[int, ColumnStatistics]:
    return {
        index: ColumnStatistics().add_values("numeric", row_count)
        if _is_numpy_number(dtype)
        else ColumnStatistics().update(_convert_to_arrow(frame.iloc[:, index]), str(name), missing)
        for index, ((name, dtype), row_count) in enumerate(zip(frame.dtypes.items(), frame.count()))
    }


def infer_columns(
    header: pd.Index, statistics: dict[int, ColumnStatistics], schema: Schema
) -> tuple[Schema, list[ValueFormat]]:
    """Return `schema` with the columns of a training frame, as yet without categories, and their formats."""
    names = [str(name) for name in header]
    require_columns(names, names, "X")  # rejects duplicate names
    columns = tuple(infer_column_type(name, statistics[index]) for index, name in enumerate(names))
    schema = replace(schema, columns=columns, named=any(isinstance(name, str) for name in header))
    for index in schema.categorical:
        check_total_row(names[index], statistics[index], "X")
    return schema, infer_value_formats(columns, statistics, ReadOptions(missing=schema.missing_values), "X")


def count_categories(
    frame: pd.DataFrame, candidates: dict[int, pa.Array | None], missing: tuple[str, ...]
) -> dict[int, CategoryCounts]:
    """Count the values of the columns whose indices are the keys of `candidates`."""
    counts = {}
    for index, values in candidates.items():
        text = canonicalize_categories(_convert_to_arrow(frame.iloc[:, index]), str(frame.columns[index]), missing)
        counts[index] = CategoryCounts.from_text(text, values)
    return counts


def check_width(width: int, schema: Schema) -> None:
    if width != schema.n_features:
        raise ValueError(f"X has {width} features, but dasknewton is expecting {schema.n_features} features as input")


def find_features(header: Sequence[Any], schema: Schema) -> list[int] | None:
    """Return the index in `header` of each feature, or None if the columns are the features in order."""
    names, expected = tuple(map(str, header)), schema.column_names
    if names == expected:
        return None
    positions = tuple(map(str, range(len(names))))
    is_default = names == positions and not any(isinstance(name, str) for name in header)
    is_trained_on_names = schema.named or (not schema.header and expected != tuple(map(str, range(len(expected)))))
    if expected and ((is_trained_on_names and not is_default) or None not in find_columns(expected, names)):
        return require_columns(expected, names, "X")
    check_width(len(names), schema)
    return None


def _encode_scalar(value: Any, column: Column, missing: tuple[str, ...]) -> float | None:
    """Return the raw value of a Python scalar, or None if it needs parsing."""
    if column.is_empty or value is None or value is pd.NA or value is pd.NaT:
        return math.nan
    if column.kind == "categorical":
        if isinstance(value, float) and math.isnan(value):
            return math.nan
        return column.category_codes.get(str(value)) if type(value) in (str, int) else None
    if column.kind == "date":
        if isinstance(value, str) and _ISO_DATE.match(value) and value not in missing:
            with suppress(ValueError):
                value = datetime.fromisoformat(value)
        return pd.Timestamp(value).timestamp() if isinstance(value, datetime) else None
    is_number = isinstance(value, float | int | np.floating | np.integer) and not isinstance(value, np.timedelta64)
    return float(value) if is_number and abs(value) != math.inf else None


def encode_scalars(header: Sequence[Any], rows: list[list[Any]], schema: Schema) -> np.ndarray | None:
    """Return the raw matrix of a few rows of scalars without the overhead of Arrow, or None if they need parsing."""
    indices = find_features(header, schema) or range(schema.n_features)
    x = np.empty((len(rows), schema.n_features))
    for position, (index, column) in enumerate(zip(indices, schema.columns)):
        for row_index, row in enumerate(rows):
            value = _encode_scalar(row[index], column, schema.missing_values)
            if value is None and column.kind == "categorical" and isinstance(row[index], str):
                text = canonicalize_categories(pa.array([row[index]]), column.name, schema.missing_values)
                value = encode_text(text, column)[0]
            if value is None:
                return None
            x[row_index, position] = value
    return x


def encode_frame(frame: pd.DataFrame, schema: Schema, encoding: FrameEncoding | None = None) -> np.ndarray:
    """Return the features of `schema` as numbers of any dtype. `encoding` is that of the training frame, if any."""
    if (indices := find_features(frame.columns.tolist(), schema)) is not None:
        frame = frame.iloc[:, indices]
    columns = [schema.get_column(index) for index in range(schema.n_features)]
    is_raw = [
        _is_numpy_number(dtype) and item.kind in ("numeric", "boolean") for dtype, item in zip(frame.dtypes, columns)
    ]
    if all(is_raw):
        return np.asarray(frame.to_numpy())
    x, arrays, missing = np.full(frame.shape, np.nan, order="F"), {}, schema.missing_values
    for index, (column, (_, series)) in enumerate(zip(columns, frame.items())):
        if is_raw[index]:
            x[:, index] = series.to_numpy()
        elif column.kind == "categorical":
            text = canonicalize_categories(_convert_to_arrow(series), column.name, missing)
            x[:, index] = encode_text(text, column, encoding.rare[index] if encoding else None)
        elif not column.is_empty:
            arrays[index] = _convert_to_arrow(series)
    if encoding is None:
        statistics = {
            index: ColumnStatistics().update(array, columns[index].name, missing, columns[index].date_format)
            for index, array in arrays.items()
        }
        options = ReadOptions(missing=missing)
        encoding = FrameEncoding(
            infer_value_formats(columns, statistics, options, "X", None, schema.options.decimal), {}
        )
    try:
        for index, array in arrays.items():
            x[:, index] = parse_values(array, columns[index], encoding.formats[index])
    except InvalidValueError as error:
        remedy = _REMEDIES.get(error.cause, _DEFAULT_REMEDY)
        raise ValueError(f"row {frame.index[error.row]}, column {error.column!r}: {error.problem}. {remedy}") from None
    return x
