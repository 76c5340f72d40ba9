"""The types of a data set's columns and labels. A model stores the schema that it was trained on."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from dasknewton.data.options import ReadOptions

OTHER = -1  # the code of a value that is not among a column's categories


@dataclass(frozen=True)
class Column:
    """One feature of a table.

    In a raw matrix a boolean is 0 or 1, a date is seconds since 1970 in UTC, and a category is its index in
    `categories`, or `OTHER`. A categorical column without categories holds identifiers.
    """

    name: str
    kind: str = "numeric"  # or "boolean", "date", "categorical"
    categories: tuple[str | None, ...] = ()  # None matches no value
    date_format: str | None = None  # of the training data; applies only where other data is ambiguous
    unit: str | None = None  # "s" for durations and times of day
    is_empty: bool = False  # every training value was missing

    @cached_property
    def category_codes(self) -> dict[str, int]:
        return {category: code for code, category in enumerate(self.categories) if category is not None}

    def to_json(self) -> dict[str, Any]:
        saved = {"name": self.name, "kind": self.kind, "categories": list(self.categories)}
        optional = {name: value for name in ("unit", "is_empty") if (value := getattr(self, name))}
        return {**saved, "date_format": self.date_format, **optional}

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the cached lookup table."""
        return Column, tuple(getattr(self, item.name) for item in fields(self))


@dataclass(frozen=True, eq=False)
class Schema:
    n_features: int
    task: str = "classification"
    classes: np.ndarray | None = None  # sorted, in the user's labels
    n_targets: int = 1
    flat_target: bool = True  # y was one-dimensional
    sparse: bool = False
    columns: tuple[Column, ...] = ()  # empty for a plain matrix
    named: bool = False  # the training data had string column names
    labels: tuple[str, ...] = ()
    weight: str | None = None
    header: tuple[str, ...] = ()  # every column of the training files, whatever its role
    missing_values: tuple[str, ...] = ()
    options: ReadOptions = field(default_factory=ReadOptions)

    @cached_property
    def column_names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        return self.column_names if self.named else None

    @property
    def n_strata(self) -> int:
        """The number of classes, or 1 for a regression."""
        return 1 if self.classes is None else len(self.classes)

    @cached_property
    def categorical(self) -> tuple[int, ...]:
        """The indices of the categorical features."""
        return tuple(index for index, column in enumerate(self.columns) if column.kind == "categorical")

    @cached_property
    def missing_numbers(self) -> tuple[float, ...]:
        return parse_numeric_markers(self.missing_values)

    @property
    def excluded_columns(self) -> dict[str, str]:
        """The reason, by name, for each column whose values a model does not use."""
        used = {*self.column_names, *self.labels, self.weight}
        ignored = {_normalize_name(str(name)) for name in self.options.ignore}
        reasons = {}
        for index, name in enumerate(self.header):
            if name in used:
                continue
            if ignored & {_normalize_name(name), str(index), _normalize_name(str(index - len(self.header)))}:
                reasons[name] = "ignored on request"
            else:
                reasons[name] = "not a requested feature" if self.options.features else "row index or unnamed column"
        for column in self.columns:
            if column.is_empty:
                reasons[column.name] = "every value is missing"
            elif column.kind == "categorical" and not any(column.categories):
                reasons[column.name] = "no value is frequent; only missingness is used"
        return reasons

    def get_column(self, index: int) -> Column:
        return self.columns[index] if self.columns else Column(str(index))

    def to_json(self) -> dict[str, Any]:
        values = {item.name: getattr(self, item.name) for item in fields(self)}
        classes = self.classes
        return {
            **{name: list(value) if isinstance(value, tuple) else value for name, value in values.items()},
            "classes": None if classes is None else {"dtype": classes.dtype.str, "values": classes.tolist()},
            "columns": [column.to_json() for column in self.columns],
            "options": self.options.to_json(),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Schema:
        classes = saved["classes"]
        values: dict[str, Any] = {
            **{name: tuple(value) if isinstance(value, list) else value for name, value in saved.items()},
            "classes": None if classes is None else np.array(classes["values"], dtype=classes["dtype"]),
            "columns": tuple(Column(**{**item, "categories": tuple(item["categories"])}) for item in saved["columns"]),
            "options": ReadOptions(**saved["options"]),
        }
        return cls(**values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash((self.n_features, self.task, self.columns))


def parse_float(text: str) -> float:
    """Return `text` as a float, or NaN if it is not a number."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def parse_numeric_markers(markers: Iterable[str]) -> tuple[float, ...]:
    """Return the missing-value markers that are numbers."""
    return tuple(number for number in map(parse_float, markers) if not math.isnan(number))


def format_values(values: Iterable[Any], limit: int = 40) -> str:
    """Format at most `limit` values for a message."""
    items = [repr(value) for value in values]
    return ", ".join(items[:limit]) + (f" and {len(items) - limit:,} more" if len(items) > limit else "")


def _normalize_name(name: str) -> str:
    return re.sub(r"(?<=.)[\s_-]+", " ", unicodedata.normalize("NFKC", name).strip().casefold())


def find_columns(requested: Iterable[str], names: Sequence[str]) -> list[int | None]:
    """Return the index in `names` of each requested name. Case and spacing matter only to distinguish two columns."""
    requested = list(requested)
    requested_names = set(requested)
    exact, normalized = defaultdict(list), defaultdict(list)
    for index, name in enumerate(names):
        exact[name].append(index)
    if not requested_names <= exact.keys():
        for index, name in enumerate(names):
            if name not in requested_names:
                normalized[_normalize_name(name)].append(index)
    indices: list[int | None] = []
    for name in requested:
        matches = exact[name] or normalized[_normalize_name(name)]
        if len(matches) > 1:
            raise ValueError(f"the columns at positions {format_values(matches)} are all called {name!r}: rename them")
        indices.append(matches[0] if matches else None)
    return indices


def require_columns(requested: Sequence[str], names: Sequence[str], source_name: str) -> list[int]:
    """Like `find_columns`, but raise `ValueError` if a requested name is absent."""
    indices = find_columns(requested, names)
    if absent := [name for name, index in zip(requested, indices) if index is None]:
        noun = "column" if len(absent) == 1 else "columns"
        raise ValueError(f"{source_name} lacks the {noun} {format_values(absent)}; it has {format_values(names)}")
    return [index for index in indices if index is not None]
