"""The columns of a store as Arrow arrays with their original values."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasknewton.data.source import Rows, Source

_MAX_FLOAT32_DIGITS = 7


def _get_values(source: Source, index: int, rows: Rows) -> np.ndarray:
    schema = source.schema
    if index < schema.n_features:
        return rows.x[:, index]
    assert rows.y is not None
    if index >= schema.n_features + len(schema.labels or ("label",)):
        return np.asarray(rows.w)
    return rows.y[:, index - schema.n_features] if schema.classes is None else schema.classes[rows.y]


def _has_rounded_fractions(values: np.ndarray) -> bool:
    """Return whether any float32 fraction has so many significant digits that the file probably had more."""
    text = pa.array(values[values != np.rint(values)]).cast(pa.string())
    digits = pc.replace_substring_regex(text, r"^[-0.]+|\.|e.*", "")
    return bool(pc.any(pc.greater(pc.binary_length(digits), _MAX_FLOAT32_DIGITS)).as_py())


def create_column_decoder(source: Source, index: int, name: str, is_converted: bool) -> Callable[[Rows], pa.Array]:
    """Return a function that extracts column `index`, counting features, then labels, then the weight.

    This reads the store once, to find whether the column holds only integers and to raise if it lost any value.
    `is_converted` is true for a store converted from files, whose float32 values may be rounded.
    """
    schema, get_values = source.schema, partial(_get_values, source, index)
    if schema.classes is not None and index == schema.n_features:
        return lambda rows: pa.array(get_values(rows))
    kind = schema.columns[index].kind if index < schema.n_features else "numeric"
    is_integer = kind == "numeric"
    for values in map(get_values, source.read_all()):
        values = values[~np.isnan(values)]
        is_integer = is_integer and bool((values == np.rint(values)).all())
        if kind == "categorical":
            is_lossy = (values == -1).any()
        elif values.dtype == np.float32 and is_converted and _has_rounded_fractions(values):
            is_lossy = True
        else:
            is_lossy = (np.abs(values) >= 2**53).any()
        if is_lossy:
            raise ValueError(
                f"the store {source.name} does not hold the exact values of column {name!r}: keep it from the original "
                "file"
            )
    if kind == "categorical":  # the code -2 - i, the i-th rare value, indexes from the end
        texts = np.array([*schema.columns[index].categories, *source.rare.get(index, ())[::-1], None], object)

    def decode_column(rows: Rows) -> pa.Array:
        is_missing = np.isnan(values := get_values(rows))
        if kind == "categorical":
            return pa.array(texts[np.nan_to_num(values, nan=-1).astype(np.intp)], pa.string())
        if kind == "date":
            return pa.array(np.rint(np.nan_to_num(values) * np.float64(1e6)).astype("datetime64[us]"), mask=is_missing)
        dtype = bool if kind == "boolean" else np.int64 if is_integer else values.dtype
        return pa.array(np.nan_to_num(values).astype(dtype), mask=is_missing)

    return decode_column
