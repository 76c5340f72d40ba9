"""Conversion of in-memory features, in any container, to the raw matrix of a schema."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dasknewton.data.inference.frames import FrameEncoding, check_width, encode_frame, encode_scalars
from dasknewton.data.schema import Schema
from dasknewton.data.source import convert_layout

MAX_FEATURES = 2**24
FLOAT32_INTEGERS = 2**24
_MAX_SCALAR_ROWS = 8


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(
            f"Expected a 2D array of rows and features, got a {len(shape)}D array. Reshape your data with "
            "X.reshape(1, -1) if it is one row, or with X.reshape(len(X), -1)"
        )
    for size, noun in zip(shape, ("sample", "feature")):
        if size == 0:
            raise ValueError(f"Found array with 0 {noun}(s) (shape={shape}) while a minimum of 1 is required.")
    if shape[1] > MAX_FEATURES:
        raise ValueError(f"X has {shape[1]:,} features, and the limit is {MAX_FEATURES:,}")


def _get_records(X: Any) -> Any:
    """Return `X` as a sequence of mappings, one for each row, or None if it is neither that nor one such mapping."""
    if isinstance(X, Mapping):
        return None if any(map(pd.api.types.is_list_like, X.values())) else [X]
    return X if isinstance(X, list | tuple) and X and all(isinstance(row, Mapping) for row in X) else None


def convert_arrow_table(X: Any) -> Any:
    """Return an Arrow or Polars table as a pandas frame with exact integers, and anything else unchanged."""
    is_table = hasattr(type(X), "to_pandas") and hasattr(X, "schema")
    return X.to_pandas(integer_object_nulls=True) if is_table else X


def normalize_container(X: Any) -> Any:
    """Return `X` as a numeric array, a sparse matrix or a frame."""
    if isinstance(X := convert_arrow_table(X), pd.DataFrame) or sparse.issparse(X):
        return X
    if records := _get_records(X):
        return pd.DataFrame(list(map(dict, records)), dtype=object)
    if isinstance(X, Mapping):
        return pd.DataFrame({name: getattr(values, "array", values) for name, values in X.items()})
    if isinstance(X, np.ma.MaskedArray):
        is_numeric = X.dtype.kind in "biufc"
        return np.ma.filled(X.astype(np.result_type(X.dtype, np.float32)), np.nan) if is_numeric else pd.DataFrame(X)
    array = np.asarray(X)
    if array.dtype.names:
        return pd.DataFrame(array)
    if array.dtype.kind in "OUSTMm" and array.ndim == 2:
        for value in array.flat if array.dtype.kind == "O" else ():
            if isinstance(value, dict | list | set):
                raise TypeError(f"each argument must be a string or a number, not {type(value).__name__!r}")
        return pd.DataFrame(array.astype(object) if array.dtype.kind in "ST" else array).infer_objects()
    return array


def _choose_float_type(values: np.ndarray) -> type:
    """Return float32, unless that would lose digits."""
    if values.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    if values.dtype.kind == "f":
        return np.float32 if values.itemsize <= 4 else np.float64
    if values.itemsize <= 2 or not values.size:
        return np.float32
    return np.float32 if max(-int(values.min()), int(values.max())) <= FLOAT32_INTEGERS else np.float64


def build_raw_matrix(X: Any, schema: Schema, encoding: FrameEncoding | None = None, first_row: int = 0) -> Any:
    """Return a result of `normalize_container` as the raw matrix of `schema`; a view where that is possible."""
    if not isinstance(X, pd.DataFrame):
        check_width(X.shape[1], schema)
        if any(column.kind in ("categorical", "date") for column in schema.columns):
            X = pd.DataFrame(X.toarray() if sparse.issparse(X) else X, columns=list(schema.column_names))
    if isinstance(X, pd.DataFrame):
        X = encode_frame(X, schema, encoding)
    if sparse.issparse(X):
        X = sparse.csr_matrix(X)
        X = X.astype(_choose_float_type(X.data), copy=False)
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
    else:
        X = np.ascontiguousarray(X, _choose_float_type(X))
    check_finite(x := convert_layout(X, schema.sparse), schema, first_row)
    return x


def check_finite(x: Any, schema: Schema, first_row: int = 0) -> None:
    is_dense = isinstance(x, np.ndarray)
    is_infinite = np.isinf(x if is_dense else x.data)
    if is_infinite.any() and not np.isinf(schema.missing_numbers).any():
        first = int(is_infinite.argmax())
        row, column = divmod(first, x.shape[1]) if is_dense else (x.tocoo().row[first], x.indices[first])
        name = schema.columns[column].name if schema.columns else int(column)
        raise ValueError(
            f"X contains infinity in row {first_row + row:,}, column {name!r}: "
            "replace it by a number, or by NaN if the value is missing"
        )


def _encode_few_rows(X: Any, schema: Schema) -> np.ndarray | None:
    if isinstance(X, pd.DataFrame):
        is_small = len(X) <= _MAX_SCALAR_ROWS
        return encode_scalars(X.columns.tolist(), X.to_numpy(object).tolist(), schema) if is_small else None
    if not (records := _get_records(X)) or len(records) > _MAX_SCALAR_ROWS:
        return None
    header = list({name: None for record in records for name in record})
    return encode_scalars(header, [[record.get(name) for name in header] for record in records], schema)


def read_features(X: Any, schema: Schema) -> Any:
    """Return the raw matrix of in-memory data, read with the types of `schema`. A frame may have no rows."""
    if type(X) is not np.ndarray or X.dtype.kind != "f":
        if schema.columns and (x := _encode_few_rows(X, schema)) is not None:
            return x
        X = normalize_container(X)
    if not isinstance(X, pd.DataFrame):
        check_shape(X.shape)
    return build_raw_matrix(X, schema)
