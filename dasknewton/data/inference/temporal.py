"""Conversion of dates, times of day and durations to seconds."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

ISO_DATES = "ISO8601"
# The (year, month, day) field indices of each built-in format. Any separator, month name and time of day is accepted.
DATE_FORMATS = {ISO_DATES: (0, 1, 2), "%d/%m/%Y": (2, 1, 0), "%m/%d/%Y": (2, 0, 1), "%y/%m/%d": (0, 1, 2)}
AMBIGUOUS_YEARS = (40, 68)  # two-digit years that are as plausible in the 1900s as in the 2000s

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    r"|(?:nov|dec)(?:ember)?)"
)
_TIME = r"(?P<hour>\d+):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))? ?(?P<meridiem>am|pm)?"
_DATE = (
    rf"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<first>\d{{4}}|\d\d?|{MONTH})(?P<separator>[-/. ]) ?"
    rf"(?P<middle>\d\d?|{MONTH})(?:st|nd|rd|th)?[-/., ] ?(?P<last>\d{{4}}|\d\d?)"
    rf"(?:[ t,]+{_TIME} ?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_MONTH_TO_DATE = {
    r"^([12]\d{3})-(\d\d)$": r"\1-\2-01",
    r"^(\d\d?)/([12]\d{3})$": r"\2-\1-01",
    rf"^({MONTH})[ -](\d{{4}})$": r"\2-\1-01",
}
_DURATION = rf"^(?:(?P<days>-?\d+) days?,? ?)?(?:(?P<sign>[+-]?){_TIME})?$"
_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


def convert_to_seconds(array: pa.Array) -> np.ndarray:
    """Return an Arrow date, timestamp, time or duration array as float64 seconds, NaN where null."""
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("ms"))
    ticks = array.cast(pa.int32() if pa.types.is_time32(array.type) else pa.int64())
    if array.type.unit == "ns":  # float64 cannot hold nanoseconds since 1970; rounding twice would depend on the unit
        values = ticks.fill_null(0).to_numpy()
        seconds = values // 1000 / 1e6 + values % 1000 / 1e9
        return np.where(ticks.is_null().to_numpy(zero_copy_only=False), np.nan, seconds)
    return np.asarray(ticks.to_numpy(zero_copy_only=False) / _TICKS_PER_SECOND[array.type.unit])


def _extract_fields(text: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """Return each named group of `pattern`: empty if the group did not match, and null if the pattern did not."""
    groups = pc.extract_regex(text, pattern)
    return dict(zip(groups.type.names, groups.flatten()))


def _parse_field(field: pa.Array) -> np.ndarray:
    """Return a field of digits as floats: 0 if it is empty, and NaN if it is null or a name."""
    digits = pc.if_else(pc.ascii_is_alpha(field), None, pc.ascii_lpad(field, 1, "0"))
    return np.asarray(digits.cast(pa.float64()).to_numpy(zero_copy_only=False))


def _is_equal(field: pa.Array, value: object) -> np.ndarray:
    return np.asarray(pc.equal(field, value).fill_null(False).to_numpy(zero_copy_only=False))


def _parse_time(fields: dict[str, pa.Array]) -> np.ndarray:
    hour = _parse_field(fields["hour"])
    hour = np.where(_is_equal(fields["meridiem"], ""), hour, hour % 12 + 12 * _is_equal(fields["meridiem"], "pm"))
    return np.asarray(3600 * hour + 60 * _parse_field(fields["minute"]) + _parse_field(fields["second"]))


def parse_durations(text: pa.Array) -> np.ndarray:
    """Return times of day and durations such as "2 days 03:04:05" as seconds, NaN for other text."""
    fields = _extract_fields(pc.ascii_lower(text), _DURATION)
    sign = np.where(_is_equal(fields["sign"], "-"), -1, 1)
    return np.asarray(86400 * _parse_field(fields["days"]) + sign * _parse_time(fields))


def _parse_built_in_formats(text: pa.Array) -> dict[str, np.ndarray]:
    try:
        text[:16].cast(pa.timestamp("us"))  # A cast that fails for every value is slow.
        return dict.fromkeys(DATE_FORMATS, convert_to_seconds(text.cast(pa.timestamp("us"))))
    except pa.ArrowInvalid:
        text = pc.ascii_lower(text)
    for pattern, replacement in _MONTH_TO_DATE.items():
        text = pc.replace_substring_regex(text, pattern, replacement)
    is_date = pc.match_substring_regex(text, _DATE)
    if not is_date.true_count:
        return dict.fromkeys(DATE_FORMATS, np.full(len(text), np.nan))
    fields = _extract_fields(pc.if_else(is_date, text, None), _DATE)
    parts = [fields[name] for name in ("first", "middle", "last")]
    numbers, lengths = [_parse_field(part) for part in parts], [pc.binary_length(part) for part in parts]
    offset = 3600 * _parse_field(fields["zone_hour"]) + 60 * _parse_field(fields["zone_minute"])
    time = _parse_time(fields) + np.where(_is_equal(fields["sign"], "-"), offset, -offset)
    dates: dict[str, np.ndarray] = {}
    for date_format, (year_index, month_index, day_index) in DATE_FORMATS.items():
        year, day = numbers[year_index], numbers[day_index]
        month_name = pc.index_in(pc.utf8_slice_codeunits(parts[month_index], 0, 3), pa.array(_MONTHS))
        month = np.fmin(numbers[month_index], month_name.to_numpy(zero_copy_only=False) + 1)
        is_short = _is_equal(lengths[year_index], 2) & (date_format != ISO_DATES)
        is_short &= (year < AMBIGUOUS_YEARS[0]) | (year > AMBIGUOUS_YEARS[1])
        if date_format == "%y/%m/%d":  # 31.01.20 and 31-Jan-20 have the day first by convention.
            is_short &= ~_is_equal(fields["separator"], ".") & ~np.isnan(numbers[month_index])
        year = np.where(is_short, year + np.where(year < AMBIGUOUS_YEARS[0], 2000, 1900), year)
        is_valid = (is_short | _is_equal(lengths[year_index], 4)) & (month >= 1) & (month <= 12) & (day >= 1)
        months = np.where(is_valid & (year > 0), 12 * (year - 1970) + month - 1, 0).astype(np.int64)
        start, end = ((months + step).astype("M8[M]").astype("M8[D]").astype(np.int64) for step in (0, 1))
        is_valid &= (year > 0) & (day <= end - start)
        dates[date_format] = np.where(is_valid, 86400 * (start + day - 1) + time, dates.get(ISO_DATES, np.nan))
    return dates


def parse_dates(text: pa.Array, date_format: str | None = None) -> dict[str, np.ndarray]:
    """Return seconds since 1970 under each built-in format and the `strptime` format `date_format`; NaN if invalid.

    A time without a zone is UTC. A date that starts with a four-digit year is valid under every format.
    """
    dates = _parse_built_in_formats(text)
    if date_format and date_format not in dates:
        parsed = pd.to_datetime(text.to_pandas(), format=date_format, errors="coerce", utc=True)
        if "%y" in date_format:
            parsed = parsed.mask((parsed.dt.year % 100).between(*AMBIGUOUS_YEARS))
        seconds = convert_to_seconds(pa.array(parsed))
        dates[date_format] = np.where(np.isnan(seconds), dates[ISO_DATES], seconds)
    return dates
