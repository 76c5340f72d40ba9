"""Validation of labels, targets and weights, inference of the task and classes, and class codes."""

import math
import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from dasknewton.data.schema import Schema, format_values

MAX_CLASSES = 10_000
_MIN_TOTAL_ROW_COUNT = 10


class LabelStatistics(NamedTuple):
    """The distinct labels of some rows, up to one more than `MAX_CLASSES`, with their row counts and total weights."""

    values: np.ndarray
    counts: np.ndarray
    weights: np.ndarray
    is_fractional: bool

    @classmethod
    def from_labels(cls, y: Any, w: np.ndarray | None = None, counts: np.ndarray | None = None) -> LabelStatistics:
        try:
            indices, values = pd.factorize(y, sort=True)
        except TypeError:
            raise ValueError("Unknown label type: y mixes text and numbers. Use one or the other") from None
        values = np.asarray(values, y.dtype if isinstance(y, np.ndarray) else object)
        totals = (np.bincount(indices, weights, len(values))[: MAX_CLASSES + 1] for weights in (counts, w))
        is_fractional = values.dtype.kind == "f" and bool((values != np.round(values)).any())
        return cls(values[: MAX_CLASSES + 1], next(totals).astype(np.int64), next(totals), is_fractional)

    @classmethod
    def merge(cls, parts: Sequence[LabelStatistics]) -> LabelStatistics:
        parts = [part for part in parts if len(part.values)] or parts
        if len({part.values.dtype.kind in "OU" for part in parts}) > 1:
            raise ValueError("Unknown label type: y mixes text and numbers. Use one or the other")
        values, counts, weights, is_fractional = zip(*parts)
        merged = cls.from_labels(np.concatenate(values), np.concatenate(weights), np.concatenate(counts))
        return merged._replace(is_fractional=any(is_fractional))


def sum_labels(y: Any) -> tuple[float, ...]:
    """Return the sum, absolute sum, non-zero count and last value of consecutive labels; zeros if they are text."""
    if y.dtype.kind not in "iuf":
        return 0, 0, 0, 0
    return y.sum(dtype=float), np.abs(y).sum(dtype=float), np.count_nonzero(y), y[-1].sum(dtype=float)


def has_total_row(sums: Sequence[tuple[float, ...]]) -> bool:
    """Return whether the last label is the sum of the others, from the `sum_labels` of each partition."""
    total, magnitude, nonzero_count, _ = np.sum(sums, axis=0)
    # With few or signed labels, such as -1 and 1, it may be so by chance.
    is_significant = nonzero_count >= _MIN_TOTAL_ROW_COUNT and abs(total) > magnitude / 2
    return bool(is_significant and math.isclose(2 * sums[-1][-1], total, rel_tol=1e-5))


def _convert_to_array(values: Any, name: str, first_row: int) -> np.ndarray:
    if sparse.issparse(values):
        raise ValueError(f"{name} is a sparse matrix: pass a dense array with one value for each row")
    array = np.asarray(values)
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported in {name}")
    if array.ndim == 0:
        raise ValueError(f"{name} should be a 1d array with one value for each row, got {values!r}")
    array = array.astype(object if array.dtype.kind == "T" else array.dtype.newbyteorder("="), copy=False)
    is_missing = np.ma.getmask(values) if isinstance(values, np.ma.MaskedArray) else np.False_
    if array.dtype.kind in "fOMm":
        is_missing = is_missing | pd.isna(array)
    if is_missing.any():
        row = first_row + np.argwhere(is_missing)[0, 0]
        raise ValueError(f"Input {name} contains NaN: the value of row {row:,} is missing. Drop or fill such rows")
    return array


def _convert_to_floats(array: np.ndarray, name: str, first_row: int) -> np.ndarray:
    if array.dtype.kind in "Mm":
        raise ValueError(f"{name} must hold numbers, got {array.dtype}: convert it, as with .dt.total_seconds()")
    try:
        numbers = array.astype(np.float64, copy=False)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None
    if not (is_finite := np.isfinite(numbers)).all():
        raise ValueError(f"Input {name} contains infinity or NaN in row {first_row + np.argwhere(~is_finite)[0, 0]:,}")
    return numbers


def check_labels(y: Any, task: str, first_row: int = 0) -> np.ndarray:
    """Return `y` as one label for each row, or as float64 targets of one or two dimensions."""
    array = _convert_to_array(y, "y", first_row)
    if task == "regression":
        if array.ndim > 2 or 0 in array.shape[1:]:
            raise ValueError(f"y should have one row of targets for each row of X, got the shape {array.shape}")
        return _convert_to_floats(array, "y", first_row)
    if array.shape[1:] == (1,):
        from sklearn.exceptions import DataConversionWarning

        message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel() instead."
        warnings.warn(message, DataConversionWarning, stacklevel=2)
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(f"y should be a 1d array with one label for each row, got the shape {array.shape}")
    if array.dtype.kind == "O" and (value_type := pd.api.types.infer_dtype(array)) not in ("string", "empty"):
        if value_type not in ("integer", "boolean", "floating", "mixed-integer-float", "bytes"):
            raise ValueError(f"Unknown label type: y holds {value_type} values. Use only text or only numbers")
        array = np.array(array.tolist())
    if array.dtype.kind == "S":
        array = np.strings.decode(array, "utf-8")
    if array.dtype.kind not in "biufUO":
        raise ValueError(f"Unknown label type: {array.dtype}. Labels must be text, integers or booleans")
    if array.dtype.kind == "f":
        _convert_to_floats(array, "y", first_row)
    return array


def check_weights(w: Any, first_row: int = 0) -> np.ndarray:
    array = _convert_to_array(w, "sample_weight", first_row)
    if array.ndim != 1:
        raise ValueError(f"sample_weight should be a 1d array, got the shape {array.shape}")
    return _convert_to_floats(array, "sample_weight", first_row)


def infer_classes(statistics: LabelStatistics) -> np.ndarray:
    """Return the sorted classes. Text that differs only in outer whitespace or Unicode form is one class."""
    classes = statistics.values
    if statistics.is_fractional and len(classes) > 2:
        example = classes[np.argmax(classes != np.round(classes))]
        raise ValueError(f"Unknown label type: continuous. Labels such as {example:g} are targets for a regression")
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"the labels have more than {MAX_CLASSES:,} distinct values, which is the limit for classes")
    if classes.dtype.kind in "OU":
        spellings: dict[str, str] = {}
        for label in classes.tolist():
            canonical = unicodedata.normalize("NFC", str(label)).strip()
            spellings[canonical] = canonical if canonical in spellings else label
        classes = np.array(sorted(spellings.values()), classes.dtype)
    return classes


def _canonicalize_label(label: Any) -> Any:
    return unicodedata.normalize("NFC", label).strip() if isinstance(label, str) else label


def _fold_label(label: Any) -> Any:
    """Return a key that survives a round trip through a text file: 1, 1.0, "+1" and True are equal."""
    if isinstance(label, float) and not label.is_integer() and abs(label) < 2**24 and np.float32(label).item() == label:
        label = np.float32(label)
    text = unicodedata.normalize("NFKC", str(label)).strip().casefold().rstrip(".")
    try:
        number = Decimal({"true": "1", "false": "0"}.get(text, text))
    except InvalidOperation:
        return text
    return number if number.is_finite() else text


def find_classes(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the class code of each label, or -1."""
    codes = np.full(len(values), -1, np.int32)
    for compute_key in (_canonicalize_label, _fold_label):
        if len(unmatched := np.flatnonzero(codes < 0)):
            class_codes = {compute_key(label): code for code, label in enumerate(classes.tolist())}
            class_codes |= {label: code for code, label in enumerate(classes.tolist())}
            codes[unmatched] = [
                class_codes[label] if label in class_codes else class_codes.get(compute_key(label), -1)
                for label in values[unmatched].tolist()
            ]
    return codes


def require_classes(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Like `find_classes`, but raise `ValueError` if a label is not a class."""
    codes = find_classes(values, classes)
    if (codes < 0).any():
        raise ValueError(
            f"the labels {format_values(values[codes < 0].tolist(), 5)} are not among the classes of the training data "
            f"({format_values(classes.tolist(), 20)})"
        )
    return codes


def extend_classes(schema: Schema, statistics: LabelStatistics) -> Schema:
    """Return `schema` with the unknown labels appended to its classes. Several labels must not all be unknown."""
    assert schema.classes is not None
    is_unknown = find_classes(values := infer_classes(statistics), schema.classes) < 0
    if not is_unknown.any() or (is_unknown.all() and len(values) > 1):
        return schema
    return replace(schema, classes=np.array(schema.classes.tolist() + values[is_unknown].tolist(), object))


def encode_labels(y: Any, schema: Schema) -> np.ndarray:
    """Return validated labels as `Rows.y`."""
    if schema.classes is not None:
        indices, values = pd.factorize(y.ravel())
        return np.asarray(require_classes(np.asarray(values), schema.classes)[indices])
    targets = y if y.ndim == 2 else y[:, None]
    if targets.shape[1] != schema.n_targets:
        raise ValueError(f"y has {targets.shape[1]} targets for each row, and the model has {schema.n_targets}")
    return np.asarray(targets)


def count_classes(blocks: Sequence[LabelStatistics], schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """Return the row counts, of shape (blocks, classes), and the total weight of each class."""
    values, row_counts, weights = (np.concatenate(parts) for parts in list(zip(*blocks))[:3])
    codes = np.zeros(len(values), np.int32) if schema.classes is None else encode_labels(values, schema)
    counts = np.zeros((len(blocks), schema.n_strata), np.int64)
    np.add.at(counts, (np.repeat(np.arange(len(blocks)), [len(block.values) for block in blocks]), codes), row_counts)
    return counts, np.bincount(codes, weights, schema.n_strata)


def check_trainable(schema: Schema, weights: np.ndarray | None) -> None:
    """Reject a training set from which nothing can be learnt. `weights` is the total of each class, if known."""
    if schema.classes is not None and len(schema.classes) < 2:
        raise ValueError(
            f"the labels hold only one class, {format_values(schema.classes.tolist())}; training needs two"
        )
    if weights is None:
        return
    if not weights.any():
        raise ValueError("the sample weights add up to zero, so there is nothing to learn from")
    if weights.min() < 0:
        group = "the rows" if schema.classes is None else f"class {schema.classes.tolist()[weights.argmin()]!r}"
        raise ValueError(f"the weights of {group} add up to {weights.min():g}, and their total must not be negative")
    if schema.classes is not None and np.count_nonzero(weights) < 2:
        raise ValueError("the sample weights of only one class add up to more than zero; training needs two classes")
