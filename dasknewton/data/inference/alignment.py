"""Conversion of a source with its own schema, such as a test store, to the schema of a model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from dasknewton.data.inference import parsing, temporal
from dasknewton.data.inference.categories import encode_categories
from dasknewton.data.inference.frames import find_features
from dasknewton.data.inference.labels import require_classes
from dasknewton.data.inference.type_inference import ColumnStatistics, infer_value_formats
from dasknewton.data.options import ReadOptions
from dasknewton.data.schema import OTHER, Column, Schema, find_columns, require_columns
from dasknewton.data.source import Rows, Source, convert_layout
from dasknewton.errors import OptionError


class _ValueMap(NamedTuple):
    """Maps each of the sorted raw values `keys` to its entry in `values`, NaN to NaN, and any other to `default`."""

    keys: np.ndarray
    values: np.ndarray
    default: float = OTHER
    loss_message: str | None = None  # raised for a value that the source did not retain

    def map_values(self, raw: np.ndarray) -> np.ndarray:
        if self.loss_message and (raw == OTHER).any():
            raise ValueError(self.loss_message)
        keys = np.concatenate([self.keys, [np.nan]]).astype(raw.dtype)
        indices = np.searchsorted(keys, raw)
        is_known = (keys[indices] == raw) | np.isnan(raw)
        return np.where(is_known, np.concatenate([self.values, [np.nan]])[indices], self.default)


def shift_columns(x: Any, offset: int, width: int) -> Any:
    """Return the CSR matrix `x` with its columns moved right by `offset`, then truncated or padded to `width`."""
    x = x[:, max(-offset, 0) : max(width - offset, 0)]
    return sparse.csr_matrix((x.data, x.indices + max(offset, 0), x.indptr), shape=(x.shape[0], width))


@dataclass(frozen=True, eq=False)
class _AlignRows:
    select: Callable[[Rows, int], Rows]
    columns: list[int] | int  # the source index of each feature, or one offset for all
    width: int
    is_sparse: bool
    dtype: Any
    value_maps: dict[int, _ValueMap]
    label_map: np.ndarray | None  # the label of each class code
    target_indices: list[int] | None

    def __call__(self, rows: Rows, index: int) -> Rows:
        x, y, w = self.select(rows, index)
        if isinstance(self.columns, list):
            x = x[:, self.columns] if sparse.issparse(x) else x.take(self.columns, axis=1)
        elif self.columns or x.shape[1] != self.width:
            x = shift_columns(sparse.csr_matrix(x), self.columns, self.width)
        x = convert_layout(x, self.is_sparse)
        if self.value_maps:
            x, original = x.astype(self.dtype or x.dtype), x
            for column, value_map in self.value_maps.items():
                x[:, column] = value_map.map_values(original[:, column])
        if y is not None and self.label_map is not None:
            y = self.label_map[y]
        return Rows(x, y if y is None or self.target_indices is None else y[:, self.target_indices], w)


def _build_value_map(source: Source, index: int, expected: Column, missing: tuple[str, ...]) -> _ValueMap | None:
    """Return the map from column `index` of `source` to the raw values of `expected`, or None for the identity."""
    actual, rare = source.schema.get_column(index), source.rare.get(index, ())
    location, loss_message = f"{source.name}, column {actual.name!r}", None
    if expected.is_empty:
        return None if actual.is_empty else _ValueMap(np.zeros(0), np.zeros(0), np.nan)
    if actual.kind == "categorical":
        if actual == expected and not missing:
            return None
        keys = np.concatenate([np.arange(len(actual.categories)), -2 - np.arange(len(rare))])
        text = pa.array([category or "" for category in actual.categories + rare], pa.string())
        if expected.kind != "categorical" or expected.category_codes.keys() - actual.category_codes.keys() - set(rare):
            loss_message = f"{location} lacks values that the model may know: convert the data with the model's schema"
        if expected.kind == "categorical":
            values = encode_categories(text, expected, missing)
        else:
            statistics = {0: ColumnStatistics().update(text, actual.name, missing, expected.date_format)}
            (value_format,) = infer_value_formats([expected], statistics, ReadOptions(missing=missing), source.name)
            try:
                values = parsing.parse_values(text, expected, value_format)
            except parsing.InvalidValueError as error:
                raise ValueError(f"{location}: {error.problem}") from None
    elif expected.kind == "categorical":
        text = pa.array(expected.categories, pa.string())
        if actual.kind == "date":
            keys = temporal.parse_dates(text)[temporal.ISO_DATES]
        else:
            numbers = parsing.parse_booleans(text) if actual.kind == "boolean" else parsing.parse_numbers(text, None)
            keys = numbers.to_numpy(zero_copy_only=False)
            if (np.abs(keys) >= 2**53).any():
                raise OptionError(f"{location} is stored as rounded numbers: list it in <option:categorical>")
        values = np.arange(len(text))
    else:
        is_comparable = source.schema.columns and not actual.is_empty
        if is_comparable and (actual.kind == "date") != (expected.kind == "date"):
            raise ValueError(f"{location} is of the kind {actual.kind!r}, and the model expects {expected.kind!r}")
        if actual.unit and expected.unit and actual.unit != expected.unit:
            raise ValueError(f"{location} has the unit {actual.unit!r}, and the model expects {expected.unit!r}")
        return None
    order = np.argsort(keys, kind="stable")
    order = order[~np.isnan(keys[order])]
    return _ValueMap(keys[order], values[order], OTHER, loss_message)


def _match_columns(source: Source, schema: Schema) -> list[int] | int:
    actual = source.schema
    if actual.named and schema.named:
        is_same = actual.column_names == schema.column_names
        return 0 if is_same else require_columns(schema.column_names, actual.column_names, source.name)
    if actual.options.format == "libsvm":
        if schema.options.zero_based is None:
            return 0
        return int(schema.options.zero_based) - int(bool(actual.options.zero_based))
    if actual.n_features != schema.n_features:
        raise ValueError(f"{source.name} has {actual.n_features} features, and the model expects {schema.n_features}")
    if schema.columns and not schema.header and None not in find_columns(schema.column_names, actual.column_names):
        return find_features(actual.column_names, schema) or 0
    return 0


def _match_labels(source: Source, schema: Schema) -> tuple[np.ndarray | None, np.ndarray]:
    """Return the label of each class code of `source`, or None for the identity, and the resulting class counts."""
    actual, totals = source.schema, source.counts.sum(axis=1, keepdims=True)
    if not source.labelled:
        return None, np.pad(totals, [(0, 0), (0, schema.n_strata - 1)])
    if schema.classes is None and actual.n_targets != schema.n_targets:
        raise ValueError(f"{source.name} has {actual.n_targets} targets, and the model has {schema.n_targets}")
    if actual.classes is None:
        if schema.classes is not None:
            raise OptionError(f"{source.name} holds regression targets: convert it with <option:task> classification")
        return None, totals
    if schema.classes is None:
        if actual.classes.dtype.kind not in "biuf":
            raise ValueError(f"the labels of {source.name} are text, and a regression needs numbers")
        return actual.classes.astype(np.float64)[:, None], totals
    codes, is_present = np.zeros(actual.n_strata, np.int32), source.counts.any(axis=0)
    codes[is_present] = require_classes(actual.classes[is_present], schema.classes)
    counts = np.zeros((len(totals), schema.n_strata), np.int64)
    np.add.at(counts.T, codes, source.counts.T)
    return None if np.array_equal(codes[is_present], np.flatnonzero(is_present)) else codes, counts


def align_to_schema(source: Source, schema: Schema) -> Source:
    """Return `source` with the columns, categories, classes and target order of `schema`."""
    if (actual := source.schema) is schema:
        return source
    columns, (label_map, counts) = _match_columns(source, schema), _match_labels(source, schema)
    target_indices = None
    has_named_targets = any(index is not None for index in find_columns(schema.labels, actual.labels))
    if source.labelled and schema.n_targets > 1 and has_named_targets and actual.labels != schema.labels:
        target_indices = require_columns(schema.labels, actual.labels, source.name)
    missing, value_maps = tuple(value for value in schema.missing_values if value not in actual.missing_values), {}
    for index in range(schema.n_features) if actual.columns or (schema.columns and not schema.sparse) else ():
        source_index = columns[index] if isinstance(columns, list) else index
        if value_map := _build_value_map(source, source_index, schema.get_column(index), missing):
            value_maps[index] = value_map
    select = source.select
    has_same_shape = not columns and (actual.n_features, actual.sparse) == (schema.n_features, schema.sparse)
    if value_maps or target_indices or label_map is not None or not has_same_shape:
        dtype = np.float64 if any(schema.get_column(index).kind != "categorical" for index in value_maps) else None
        select = _AlignRows(
            select, columns, schema.n_features, schema.sparse, dtype, value_maps, label_map, target_indices
        )
    return replace(source, schema=schema, select=select, counts=counts, rare={}, class_weights=None)
