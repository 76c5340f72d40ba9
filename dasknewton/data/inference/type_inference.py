"""Inference of column types and value formats from statistics that do not depend on row order or partitioning."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasknewton.data.inference import parsing, temporal
from dasknewton.data.inference.parsing import SECONDS, ValueFormat
from dasknewton.data.inference.temporal import DATE_FORMATS, ISO_DATES
from dasknewton.data.options import ReadOptions
from dasknewton.data.schema import Column, format_values
from dasknewton.errors import OptionError

_MAX_SAMPLE_SIZE = 64
_MAX_CODE_COUNT = 2**16
_MIN_ROWS_PER_CATEGORY = 5  # on average; with fewer, a model learns little from categories
_MIN_DIVERSITY = 16  # distinct values above which numbers or dates make poor categories
_MAX_UNIT_COUNT = 5
_MAX_VALUE_BYTES = 64  # longer text is no number, date or duration
# Words that may precede the first number of a date or an amount.
_PREFIX = (
    rf"{temporal.MONTH}|(mon|tues?|wed|wednes|thu|thurs|fri|sat|satur|sun)(day)?|(q|h|[ck]?w|wk|week|quarter)\W?\d\d?\W"
    r"|(q\d)?fy|rs\.?|kr\.?|approx\.?|about|ca\."
)
# A quick filter for text that may be a number, a date or a duration. Unicode classes would be slow to compile.
_CANDIDATE = (
    rf"^(\d|(\W|[A-Z]{{1,2}}(\$|[^ -~])|{parsing.CURRENCY_CODE}|(?i:{_PREFIX})).*\d|(?i:[+-]?inf|p.*\d[dhms]$))"
    r"|\d[.:]\d| (19|20)\d\d$"
)
_PLAIN_FRACTION = re.compile(r"-?(0\.\d+|\d+\.(\d\d?|\d{4,}))([eE][+-]?\d+)?")
# Text that looks like a time, a date, a duration or a decimal number, for values that no parser accepts.
_UNKNOWN_FORMAT = (
    r"(?i)^(.{0,24}[ t])?\d\d?[:h]\d\d(:\d\d([.,:]\d+)?)?( ?[ap]m)?([ z+-].{0,24})?$"
    r"|^(\d\d?[-/._ ]+(\d\d?|[^\d ]{3,9})[-/._, ]+(19|20)\d\d(\D.*)?|\d\d?/\d\d?/\d\d( .*)?)$"
    rf"|^(\d\d?[-/ ]?{temporal.MONTH}[-/ ]?\d*|{temporal.MONTH}[-/ ]\d\d?)$"
    r"|^(19|20)\d\d(-?[qw]\d\d?$|[-/._年]\d\d?[-/._月]\d\d?(\D|$)|\d{4}t\d{4})"
    r"|^p(t?[\d.]+[ymwdhs])+$|^(\d+ ?(d|h|m|s|ms|min|sec) ?){2,}$"
    r"|^(\D{0,3}\W)?\d[\d,_]*\.\d+([^\d.,]\D{0,7}\d?)?$"
)
# The general form of a date, time or amount: numbers of the sizes that those have, between punctuation and unit names.
# An identifier has longer numbers, other letters, a number sign, or the periods of a version or an IP address.
_FIELD = r"(\d\d?|(19|20)\d\d(\W\d{3})?|\d[\d,]*\.\d+)"
_UNIT = (
    rf"([^\pL\d.#]|\. |[年月日時时分秒]|{temporal.MONTH}|[bdhkmqstwxyz]|[ap]\.?m|fy|st|nd|rd|th|bn|ft|in|lb|oz"
    r"|ago|and|to|(sec|second|min|minute|hr|hour|day|wk|week|mo|month|quarter|yr|year)s?)"
)
_FORMATTED_NUMBER = (
    rf"(?i)^([^\pL\d#]|{_PREFIX})*(({_FIELD}{_UNIT}+){{0,3}}{_FIELD}|\d[\d,]*){_UNIT}*[.nsew]?$"
    r"|^\pL{3,}\.? (19|20)\d\d$|^(19|20)\d\d[01]\d[0-3]\d[ _t][0-2]\d([0-5]\d){1,2}$"
)
_BOOLEAN_WORDS = pa.array(["true", "false"])
_TOTAL_WORDS = pa.array(["total", "totals", "total:", "grand total", "subtotal", "sum"])
_OTHER_MARK = {".": ",", ",": "."}
_CATEGORICAL_REMEDY = (
    "To use the values as categories, list the column in <option:categorical> or give it the category dtype. To do "
    "without it, list it in <option:ignore> or drop it"
)
_UNKNOWN_FORMAT_PROBLEM = (
    "holds dates, times or numbers such as {!r} in an unknown format or with ambiguous two-digit years. Convert them, "
    "or set <option:date_format>"
)


class TypeInferenceError(OptionError):
    """Values that do not fit one type or format. Statistics of more rows may resolve it."""


class ColumnStatistics:
    """Row counts by kind of value, and bounded sets of distinct values, of which only the size matters once full."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.date_counts: Counter[str] = Counter()  # valid rows under each date format
        self.samples: defaultdict[str, set[Any]] = defaultdict(set)

    def merge(self, other: ColumnStatistics) -> ColumnStatistics:
        merged = ColumnStatistics()
        merged.counts, merged.date_counts = self.counts + other.counts, self.date_counts + other.date_counts
        for key, values in (*self.samples.items(), *other.samples.items()):
            merged._add_samples(key, values)
        return merged

    def _add_samples(self, key: str, values: Any) -> None:
        limit = _MAX_CODE_COUNT + 1 if key in ("code", "formatted") else _MAX_SAMPLE_SIZE
        if len(samples := self.samples[key]) < limit:
            samples.update(values[:limit].to_pylist() if isinstance(values, pa.Array) else values)
            self.samples[key] = samples if len(samples) <= limit else set(islice(samples, limit))

    @property
    def has_fixed_width_digits(self) -> bool:
        lengths = self.samples["length"]
        return self.counts["digits"] == self.counts["present"] and len(lengths) == 1 and lengths != {1}

    def add_values(self, kind: str, row_count: int, date_formats: Iterable[str] = ()) -> Self:
        """Add rows that are known to be of one kind and, if they are dates, valid under `date_formats`."""
        self.date_counts.update(dict.fromkeys(date_formats, row_count) if kind == "date" else {})
        self.counts["present"] += row_count
        self.counts[kind] += row_count
        return self

    def update(self, array: pa.Array, name: str, missing: tuple[str, ...], date_format: str | None = None) -> Self:
        """Add the rows of `array`. `date_format` is tried in addition to the built-in formats."""
        row_count = len(array) - array.null_count
        if pa.types.is_floating(array.type):
            return self.add_values(
                "numeric", row_count - (0 if self.counts["present"] else pc.is_nan(array).true_count)
            )
        self.counts["dictionary"] += pa.types.is_dictionary(array.type)
        array = parsing.decode_array(array, name)
        if array.type == pa.string():
            text, counts = pc.value_counts(array).flatten()
            return self.update_distinct(text, counts.to_numpy(), missing, date_format)
        if parsing.is_timestamp(array):
            return self.add_values("date", row_count, [*DATE_FORMATS, date_format or ISO_DATES])
        is_duration, is_boolean = pa.types.is_temporal(array.type), pa.types.is_boolean(array.type)
        return self.add_values("duration" if is_duration else "boolean" if is_boolean else "numeric", row_count)

    def update_distinct(
        self, text: pa.Array, rows: np.ndarray, missing: tuple[str, ...], date_format: str | None = None
    ) -> Self:
        """Add `rows[i]` rows of each value `text[i]`."""
        has_fraction = any(value and _PLAIN_FRACTION.fullmatch(value) for value in text[:16].to_pylist())
        numbers = parsing.cast_text(text, pa.float64()) if has_fraction and not missing else None
        if numbers is not None and np.isfinite(numbers.to_numpy(zero_copy_only=False)).all():
            self._add_samples("typed", text)  # With a known decimal point, the other counts of numbers have no effect.
            self.counts.update(dict.fromkeys(["present", "text", "numeric", "."], int(rows.sum())))
            return self
        if missing or pc.ascii_is_decimal(text).true_count < len(text):
            text = parsing.clean_text(text, missing)
            text, rows = text.drop_null(), rows[_to_mask(text.is_valid())]
        self.add_values("text", int(rows.sum()))
        is_candidate = pc.binary_length(text).to_numpy() <= _MAX_VALUE_BYTES
        if not date_format and pc.ascii_is_decimal(text).false_count:
            is_candidate &= _to_mask(pc.match_substring_regex(text, _CANDIDATE))
        is_typed = np.zeros(len(text), bool)
        if is_candidate.any():
            is_typed[is_candidate] = self._count_numbers(text.filter(is_candidate), rows[is_candidate])
            is_candidate &= ~is_typed | bool(date_format) | _to_mask(pc.match_substring(text, " day"))
        if is_candidate.any():
            is_typed[is_candidate] |= self._count_temporal(text.filter(is_candidate), rows[is_candidate], date_format)
        self._add_samples("typed", text.filter(is_typed))
        if not is_typed.all():
            self._add_samples("other", text := text.filter(~is_typed))
            rows, text = rows[~is_typed], pc.ascii_lower(text)
            self._count_rows("boolean", rows, pc.is_in(text, _BOOLEAN_WORDS))
            self._count_rows("total", rows, pc.is_in(text, _TOTAL_WORDS))
            if pc.ascii_is_alpha(text).false_count:
                self._count_rows("alphanumeric", rows, pc.match_substring_regex(text, r"[a-z].*\d|\d.*[a-z]"))
        return self

    def _count_rows(self, key: str, rows: np.ndarray, mask: Any) -> np.ndarray:
        mask = mask if isinstance(mask, np.ndarray) else _to_mask(mask)
        self.counts[key] += int(rows[mask].sum())
        return np.asarray(mask)

    def _count_formatted(self, text: pa.Array, rows: np.ndarray) -> None:
        is_formatted = self._count_rows("formatted", rows, pc.match_substring_regex(text, _FORMATTED_NUMBER))
        self._add_samples("formatted", text.filter(is_formatted))

    def _count_numbers(self, text: pa.Array, rows: np.ndarray) -> np.ndarray:
        """Count numbers, with and without units, and return which values are such."""
        digits = text.filter(is_digits := self._count_rows("digits", rows, pc.ascii_is_decimal(text)))
        lengths = pc.binary_length(digits).to_numpy()
        self._add_samples("length", np.flatnonzero(np.bincount(lengths)).tolist())
        self._count_rows("padded", rows[is_digits], _to_mask(pc.starts_with(digits, "0")) & (lengths > 1))
        self._count_rows("small integer", rows[is_digits], lengths < 4)
        if len(self.samples["length"]) == 1:
            self._add_samples("code", digits)
        self._count_rows("numeric", rows, is_digits)
        self._count_rows("zero", rows, pc.equal(pc.ascii_trim(text, "0.,"), ""))
        if is_digits.all():
            return is_digits
        text, rows = text.filter(~is_digits), rows[~is_digits]
        if parsing.cast_text(pc.replace_substring(text, ",", "."), pa.float64()) is not None:
            numbers, is_number = text, self._count_rows("numeric", rows, text.is_valid())
        else:
            numbers, units = parsing.split_units(text)
            values = pc.coalesce(*(parsing.parse_decimals(numbers, mark) for mark in _OTHER_MARK))
            numbers, units = numbers.filter(is_number := _to_mask(values.is_valid())), units.filter(is_number)
            is_plain = _to_mask(pc.match_substring_regex(units, f"^({parsing.CURRENCY}|)$"))
            self._count_rows("numeric", rows[is_number], is_plain)
            self._count_rows("quantity", rows[is_number], ~is_plain)
            self._count_formatted(text.filter(is_number).filter(~is_plain), rows[is_number][~is_plain])
            self._count_rows("percentage", rows[is_number], pc.match_substring(text.filter(is_number), "%"))
            self._add_samples("currency", pc.unique(parsing.mask_values(units.filter(is_plain), ("",)).drop_null()))
            self._add_samples("unit", pc.unique(units.filter(~is_plain)))
        for mark, other in _OTHER_MARK.items():
            # A mark is decimal unless it could separate thousands. A repeated mark can only separate thousands.
            is_decimal = rf"[{mark}](\d{{1,2}}|\d{{4,}})(\D|$)|(^\D*0?|\d{{4}}|[{other}'’\p{{Zs}}]\d{{3}})[{mark}]\d"
            if self._count_rows(f"has {mark}", rows[is_number], pc.match_substring(numbers, mark)).any():
                is_repeated = _to_mask(pc.greater(pc.count_substring(numbers, mark), 1))
                self._count_rows(other, rows[is_number], is_repeated)
                self._count_rows(
                    mark, rows[is_number], _to_mask(pc.match_substring_regex(numbers, is_decimal)) & ~is_repeated
                )
        is_digits[~is_digits] = is_number
        return is_digits

    def _count_temporal(self, text: pa.Array, rows: np.ndarray, date_format: str | None) -> np.ndarray:
        """Count dates, durations and similar text in unknown formats, and return which values are such."""
        dates = temporal.parse_dates(text, date_format)
        self.date_counts.update({key: int(rows[~np.isnan(seconds)].sum()) for key, seconds in dates.items()})
        earliest, latest = np.fmin.reduce(list(dates.values())), np.fmax.reduce(list(dates.values()))
        self._count_rows("ambiguous date", rows, earliest < latest)
        if (is_temporal := self._count_rows("date", rows, ~np.isnan(earliest))).all():
            return is_temporal
        is_duration = self._count_rows("duration", rows, ~np.isnan(temporal.parse_durations(text)))
        self._add_samples("colon count", pc.unique(pc.count_substring(text.filter(is_duration), ":")))
        is_temporal = is_temporal | is_duration
        self._count_formatted(text.filter(~is_temporal), rows[~is_temporal])
        is_similar = _to_mask(pc.match_substring_regex(text, _UNKNOWN_FORMAT)) & ~is_temporal
        self._add_samples("unknown format", text.filter(is_similar))
        return np.asarray(is_temporal | self._count_rows("unknown format", rows, is_similar))


def _to_mask(array: pa.Array) -> np.ndarray:
    return np.asarray(array.to_numpy(zero_copy_only=False))


class Mergeable(Protocol):
    def merge(self, other: Self) -> Self: ...


def merge_by_column[T: Mergeable](*partitions: dict[int, T]) -> dict[int, T]:
    """Merge the per-column statistics of several partitions."""
    merged: dict[int, T] = {}
    for partition in partitions:
        for index, statistics in partition.items():
            merged[index] = merged[index].merge(statistics) if index in merged else statistics
    return merged


def _choose_date_formats(statistics: ColumnStatistics, preferred: Iterable[str | None] = ()) -> list[str]:
    """Return the formats that parse the most rows; only one if they agree on every row, or if one is preferred."""
    counts = statistics.date_counts
    best = [key for key in {**DATE_FORMATS, **counts} if counts[key] == max(counts.values(), default=0)]
    return [key for key in preferred if key in best][:1] or (best if statistics.counts["ambiguous date"] else best[:1])


def _has_codes(statistics: ColumnStatistics) -> bool:
    """Return whether digits are codes: repeated and zero-padded as postcodes are, or mixed with codes such as K7."""
    counts, present = statistics.counts, statistics.counts["present"]
    if statistics.has_fixed_width_digits:
        return bool(counts["padded"]) and len(statistics.samples["code"]) <= min(present / 2, _MAX_CODE_COUNT)
    is_mixed = counts["alphanumeric"] >= max(present / 20, (present - counts["digits"]) / 2)
    return is_mixed and counts["digits"] == counts["numeric"] and len(statistics.samples["other"]) > 2


def _require_categories(name: str, statistics: ColumnStatistics) -> Column:
    """Return a categorical column, unless most rows hold dates or numbers that are too rare to be categories."""
    row_count, values = statistics.counts["formatted"], statistics.samples["formatted"]
    is_rare = len(values) > max(min(row_count / _MIN_ROWS_PER_CATEGORY, _MAX_CODE_COUNT), _MIN_DIVERSITY)
    if is_rare and 2 * row_count > statistics.counts["present"]:
        problem = _UNKNOWN_FORMAT_PROBLEM.format(min(values))
        raise TypeInferenceError(f"column {name!r} {problem}. {_CATEGORICAL_REMEDY}")
    return Column(name, "categorical")


def infer_column_type(name: str, statistics: ColumnStatistics, date_format: str | None = None) -> Column:
    """Return the column without its categories. Parsing then reports any value that is not of the column's type."""
    counts, samples, present = statistics.counts, statistics.samples, statistics.counts["present"]
    if not present:
        return Column(name, is_empty=True)
    if counts["dictionary"]:
        return Column(name, "categorical")
    if counts["boolean"] == present:
        return Column(name, "boolean")
    kind = max(("date", "duration", "numeric", "quantity", "unknown format"), key=counts.__getitem__)
    is_diverse = len(samples["typed"]) >= _MIN_DIVERSITY
    # A minority counts if it has most of the distinct values, as when the other rows hold a marker such as "?".
    is_typed = 2 * counts[kind] > present or (is_diverse and len(samples["typed"]) > 2 * len(samples["other"]))
    if not is_typed or (kind != "date" and _has_codes(statistics)):
        return _require_categories(name, statistics)
    if kind == "date":
        best = _choose_date_formats(statistics, [date_format])
        is_uniform = len(best) == 1 and statistics.date_counts[best[0]] == counts["date"]
        return Column(name, "date", date_format=best[0] if is_uniform else None)
    if kind == "duration" and not samples["colon count"] >= {1, 2}:
        return Column(name, unit=SECONDS)
    if kind == "numeric":
        return Column(name, unit=min(samples["currency"], default=None))
    if (
        kind == "quantity"
        and len(samples["unit"]) == 1
        and not counts["numeric"]
        and (counts[kind] == present or is_diverse)
    ):
        return Column(name, unit=min(samples["unit"]))
    is_code = kind == "quantity" and (len(samples["unit"]) > _MAX_UNIT_COUNT or not is_diverse)  # seats or ranks
    if is_code or len(samples["typed"]) < min(present, 2 * _MIN_DIVERSITY):
        return _require_categories(name, statistics)
    units = sorted(samples["unit"]) + [""] * bool(counts["numeric"])
    problem = {
        "duration": "mixes times with and without seconds, so 12:30 is ambiguous. Write all as hh:mm:ss",
        "quantity": f"mixes the units {format_values(units)}. Use one",
        "unknown format": _UNKNOWN_FORMAT_PROBLEM.format(min(samples["unknown format"], default="")),
    }
    raise TypeInferenceError(f"column {name!r} {problem[kind]}. {_CATEGORICAL_REMEDY}")


def check_total_row(name: str, statistics: ColumnStatistics, source_name: str) -> None:
    """Raise an error if exactly one row of a table is labelled as a total."""
    if statistics.counts["total"] == 1 < statistics.counts["present"] and not statistics.counts["dictionary"]:
        raise TypeInferenceError(
            f"{source_name} has a total row: column {name!r} has a value such as 'Total' once. "
            f"Remove that row. {_CATEGORICAL_REMEDY}"
        )


def _infer_decimal(counts: Counter[str], table_marks: set[str], delimiter: str | None) -> str | None:
    """Return the decimal mark of a column, or None if it has none. Return "" if it is ambiguous."""
    if marks := {mark for mark in _OTHER_MARK if counts[mark]}:
        return marks.pop() if len(marks) == 1 else ""
    table_mark = min(table_marks) if len(table_marks) == 1 else None
    # Every mark could separate thousands. Small integers, as in 847 and 1,234, suggest that it does.
    if counts["has ,"] and table_mark:
        return "" if counts["has ."] or (table_mark == "," and counts["small integer"]) else table_mark
    if counts["has ."] and table_mark == ",":
        return "," if counts["small integer"] else ""
    if counts["has ,"] or (counts["has ."] and table_mark is None and (table_marks or delimiter == ";")):
        return ""
    return table_mark


def _infer_unit(column: Column, statistics: ColumnStatistics, location: str) -> str | None:
    counts = statistics.counts
    if 0 < counts["percentage"] < counts["numeric"] - counts["zero"]:
        raise TypeInferenceError(f"{location} mixes percentages with plain numbers. Write all with %, or all without")
    if len(units := statistics.samples["currency"].union([column.unit] if column.unit else [])) > 1:
        raise TypeInferenceError(f"{location} must have one unit, got {format_values(sorted(units))}")
    return min(units, default=SECONDS if counts["duration"] == counts["present"] > 0 else None)


def infer_value_formats(
    columns: Sequence[Column],
    statistics: dict[int, ColumnStatistics],
    options: ReadOptions,
    source_name: str,
    delimiter: str | None = None,
    training_decimal: str | None = None,
) -> list[ValueFormat]:
    """Return how one table writes each of `columns`, from the statistics of that table alone.

    The formats of the training data, `training_decimal` and `Column.date_format`, only break ties.
    """
    parsed = {index: item for index, item in statistics.items() if columns[index].kind != "categorical"}
    table_marks = {mark for item in parsed.values() for mark in _OTHER_MARK if item.counts[mark]}
    if not table_marks and training_decimal == ("," if delimiter == ";" else "."):
        table_marks = {training_decimal}
    formats = [ValueFormat(options.missing, options.decimal)] * len(columns)
    for index, item in parsed.items():
        column, location = columns[index], f"{source_name}, column {columns[index].name!r}"
        if column.kind == "date":
            best = _choose_date_formats(item, [options.date_format, column.date_format])
            if len(best) > 1:
                raise TypeInferenceError(
                    f"{location}: the order of day, month and year is ambiguous. Set <option:date_format> to "
                    f"{' or '.join(map(repr, best))}, or convert it with pandas.to_datetime. {_CATEGORICAL_REMEDY}"
                )
            formats[index] = ValueFormat(options.missing, options.decimal, best[0])
        elif not column.is_empty:
            if (decimal := options.decimal or _infer_decimal(item.counts, table_marks, delimiter)) == "":
                example = min(filter(re.compile("[.,]").search, item.samples["typed"]), default="1,234")
                raise TypeInferenceError(
                    f"{location}: the decimal mark of values such as {example!r} is ambiguous. Use one mark "
                    "throughout and set <option:decimal> to ',' or '.', or convert it with pandas.to_numeric"
                )
            formats[index] = ValueFormat(options.missing, decimal, unit=_infer_unit(column, item, location))
    return formats
