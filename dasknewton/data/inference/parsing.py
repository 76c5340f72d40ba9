"""Conversion of a numeric, boolean or date column from an Arrow array to floats."""

import uuid
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasknewton.data.inference import temporal
from dasknewton.data.schema import Column, parse_numeric_markers

MISSING_WORDS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "NaT", "\\N")
PLAIN_TYPES = {"numeric": pa.float64(), "boolean": pa.bool_(), "date": pa.timestamp("us")}
CURRENCY_CODE = "USD|EUR|GBP|JPY|CHF|CNY|CAD|AUD|INR"
CURRENCY = rf"[A-Z]{{0,2}}\p{{Sc}}|{CURRENCY_CODE}"
SECONDS = "s"

_NULL_WORDS = pa.array(["na", "n/a", "nan", "-nan", "none", "null"])  # in any case, outside categorical columns
_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|(?i:inf|infinity))$"
_QUANTITY = (
    rf"^(?P<open>[+(-]?)(?P<prefix>{CURRENCY})?\p{{Zs}}*"
    r"(?P<number>[+(-]?(?:[\d.,'’\p{Zs}]*\d\.?(?:[eE][+-]?\d+)?|(?i:inf|infinity)\b)[)-]?)"
    rf"\p{{Zs}}*(?P<suffix>%|{CURRENCY}|[\pL°][\pL°²³/]*)?(?P<close>\)?)$"
)
_EPOCH_RANGE = (1e8, 1e11)  # seconds; smaller numbers are more likely days or YYYYMMDD, and larger ones milliseconds


@dataclass(frozen=True)
class ValueFormat:
    """How one column of one table is written. Thousands separators are accepted only if `decimal` is known."""

    missing: tuple[str, ...] = ()
    decimal: str | None = None
    date_format: str = temporal.ISO_DATES
    unit: str | None = None

    def allows_cast(self, kind: str) -> bool:
        """Return whether Arrow's conversion to `PLAIN_TYPES[kind]`, with this decimal mark, is right if it succeeds."""
        return kind in PLAIN_TYPES and not (kind == "date" and self.missing)


class InvalidValueError(ValueError):
    """A value that does not fit its column. The caller adds the location, and the remedy that `cause` selects."""

    def __init__(self, column: str, row: int, problem: str, cause: str) -> None:
        super().__init__(column, row, problem, cause)
        self.column, self.row, self.problem, self.cause = column, row, problem, cause


def decode_array(array: pa.Array, name: str) -> pa.Array:
    """Return the values of the column `name` as strings, numbers, booleans or a temporal type."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if isinstance(array.type, pa.UuidType):
        return pa.array([value and str(uuid.UUID(bytes=value)) for value in array.storage.to_pylist()], pa.string())
    if pa.types.is_nested(array.type) or pa.types.is_interval(array.type) or hasattr(array.type, "extension_name"):
        raise ValueError(f"column {name!r} has the type {array.type}, which cannot be a feature: leave it out")
    if pa.types.is_primitive(array.type) or pa.types.is_decimal(array.type):
        return array
    try:
        return array.cast(pa.string())
    except pa.ArrowInvalid:
        raise ValueError(f"column {name!r} holds bytes that are not UTF-8 text: decode it or leave it out") from None


def _set_null(text: pa.Array, is_masked: pa.Array) -> pa.Array:
    return pc.if_else(is_masked, None, text) if is_masked.true_count else text


def mask_values(text: pa.Array, values: tuple[str, ...]) -> pa.Array:
    return _set_null(text, pc.is_in(text, pa.array(values, pa.string())))


def clean_text(text: pa.Array, missing: tuple[str, ...]) -> pa.Array:
    """Return the text of a column that is not categorical without outer whitespace, and null where it is missing."""
    text = mask_values(pc.utf8_trim_whitespace(text), ("", *MISSING_WORDS, *missing))
    return _set_null(text, pc.is_in(pc.ascii_lower(text), _NULL_WORDS))


def cast_text(text: pa.Array, arrow_type: pa.DataType) -> pa.Array | None:
    """Return `text` cast to `arrow_type`, or None if a value is invalid."""
    try:
        text[:16].cast(arrow_type)  # A cast that fails for every value is slow.
        return text.cast(arrow_type)
    except pa.ArrowInvalid:
        return None


def split_units(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Split quantities such as "($1,200)", "12 kg" and "5%" into a signed number and a unit. Other text is null."""
    text = pc.replace_substring(text, "−", "-")
    is_code = pc.match_substring_regex(text, r"\d-[A-Za-z]")  # such as 7590-VHVEG
    is_other = pc.invert(pc.match_substring_regex(text, _QUANTITY))  # Matching is faster than extracting.
    text = _set_null(text, pc.or_(is_code, is_other))
    opening, prefix, number, suffix, closing = pc.extract_regex(text, _QUANTITY).flatten()
    number = pc.binary_join_element_wise(opening, number, closing, "")
    number = pc.replace_substring_regex(number, r"^\((.*)\)$|^([\d.,]+)-$", r"-\1\2")
    is_percent = pc.equal(suffix, "%")
    number = pc.if_else(is_percent, pc.binary_join_element_wise(number, "e-2", ""), number)
    return number, pc.binary_join_element_wise(prefix, pc.if_else(is_percent, "", suffix), "")


def parse_decimals(text: pa.Array, decimal: str | None) -> pa.Array:
    """Return numbers without units as float64, and null for other text."""
    separator = {".": ",", ",": ".", None: ""}[decimal] + r"'’\p{Zs}"
    grouped = rf"^[+-]?[1-9]\d{{0,2}}([{separator}]\d{{2,3}})*[{separator}]\d{{3}}([{decimal or '.'}]\d*)?(e-2)?$"
    if (is_grouped := pc.match_substring_regex(text, grouped)).true_count:
        text = pc.if_else(is_grouped, pc.replace_substring_regex(text, f"[{separator}]", ""), text)
    if decimal == ",":
        text = pc.replace_substring(pc.if_else(pc.match_substring(text, "."), None, text), ",", ".")
    return pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None).cast(pa.float64())


def parse_numbers(text: pa.Array, decimal: str | None) -> pa.Array:
    """Return numbers and amounts of money as float64, and null for other text."""
    if decimal != "," and (numbers := cast_text(text, pa.float64())) is not None:
        return numbers
    number, unit = split_units(text)
    return pc.if_else(pc.match_substring_regex(unit, f"^({CURRENCY}|)$"), parse_decimals(number, decimal), None)


def parse_booleans(text: pa.Array) -> pa.Array:
    return pc.index_in(pc.ascii_lower(text), pa.array(["false", "true"])).cast(pa.float64())


def _parse_distinct(text: pa.Array, kind: str, value_format: ValueFormat) -> np.ndarray:
    if kind == "date":
        return temporal.parse_dates(text, value_format.date_format)[value_format.date_format]
    numbers = parse_decimals(text, value_format.decimal)
    if numbers.null_count > text.null_count:
        number, unit = split_units(text)
        number = pc.if_else(pc.is_in(unit, pa.array(["", value_format.unit or ""])), number, None)
        numbers = parse_decimals(number, value_format.decimal)
        if kind == "boolean" or numbers.null_count == len(numbers):  # A column of 0 and 1 may be saved as booleans.
            numbers = pc.coalesce(numbers, parse_booleans(text))
    values = np.asarray(numbers.to_numpy(zero_copy_only=False))
    return np.fmin(values, temporal.parse_durations(text)) if value_format.unit == SECONDS else values


def _parse_text(text: pa.Array, column: Column, value_format: ValueFormat) -> np.ndarray:
    encoded = text.dictionary_encode(null_encoding="encode")
    distinct, indices = clean_text(encoded.dictionary, value_format.missing), encoded.indices.to_numpy()
    values = _parse_distinct(distinct, column.kind, value_format)
    is_invalid = np.isnan(values) & distinct.is_valid().to_numpy(zero_copy_only=False)
    if not is_invalid.any():
        return np.asarray(values[indices])
    row = int(is_invalid[indices].argmax())
    value = text[row].as_py().strip()[:80]
    if column.kind == "numeric" and value_format.decimal is None and parse_numbers(pa.array([value]), ",")[0].is_valid:
        raise InvalidValueError(column.name, row, f"the comma in {value!r} is ambiguous", "decimal")
    expected = {
        "numeric": "a number" + (f" in the unit {value_format.unit!r}" if value_format.unit else ""),
        "boolean": "true or false",
        "date": "a date like the others (two-digit years from {} to {} are ambiguous)".format(
            *temporal.AMBIGUOUS_YEARS
        ),
    }
    raise InvalidValueError(column.name, row, f"{value!r} is not {expected[column.kind]}", column.kind)


def is_timestamp(array: pa.Array) -> bool:
    return bool(pa.types.is_timestamp(array.type) or pa.types.is_date(array.type))


def _check_dates(array: pa.Array, values: np.ndarray, column: Column) -> None:
    """Reject timestamps in a numeric column, and numbers in a date column unless they are seconds since 1970."""
    if is_timestamp(array) == (column.kind == "date") or np.isnan(values).all():
        return
    row = int(np.nanargmax(np.abs(values)))
    if column.kind != "date":
        raise InvalidValueError(column.name, row, f"{array[row]} is a date, not a number", "numeric")
    if not _EPOCH_RANGE[0] <= abs(values[row]) < _EPOCH_RANGE[1]:
        raise InvalidValueError(column.name, row, f"{array[row]} is not a date or seconds since 1970", "date")


def parse_values(array: pa.Array, column: Column, value_format: ValueFormat) -> np.ndarray:
    """Return a numeric, boolean or date column as floats, NaN where missing."""
    if column.is_empty:
        return np.full(len(array), np.nan)
    array = decode_array(array, column.name)
    if array.type == pa.string() and value_format.decimal != "," and value_format.allows_cast(column.kind):
        array = cast_text(array, PLAIN_TYPES[column.kind]) or array
    if array.type == pa.string():
        values = _parse_text(array, column, value_format)
    else:
        if pa.types.is_temporal(array.type):
            values = temporal.convert_to_seconds(array)
        else:
            floats = array if array.type == pa.float32() else array.cast(pa.float64(), safe=False)
            values = floats.to_numpy(zero_copy_only=False)
        _check_dates(array, values, column)
    for marker in parse_numeric_markers(value_format.missing):
        values = np.where(values == marker, np.nan, values)
    if (is_infinite := np.isinf(values)).any():
        raise InvalidValueError(column.name, int(is_infinite.argmax()), "the value is infinity", "infinity")
    return values
