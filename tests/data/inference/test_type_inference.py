"""Each column is read from a frame of text and from a CSV file, which must agree."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dasknewton.data import ReadOptions, as_source, describe, describe_text, read_files

RNG = np.random.default_rng(0)
TIMES = pd.Timestamp("2015-01-01") + pd.to_timedelta(RNG.integers(0, 3000 * 1440, 100), "min")
SECONDS = (TIMES - pd.Timestamp(0)).total_seconds().to_numpy()
DAYS = SECONDS // 86400 * 86400
AMOUNTS = RNG.uniform(1, 900, 100).round(2)


@pytest.fixture(params=["frame", "csv"])
def read_columns(request, tmp_path):
    def read_source(**columns):
        frame = pd.DataFrame({name: list(values) for name, values in columns.items()})
        y = np.arange(len(frame)) % 2
        if request.param == "frame":
            return as_source(frame, y, task="classification")
        frame.assign(y=y).to_csv(tmp_path / "data.csv", index=False)
        return read_files(tmp_path / "data.csv", ReadOptions(label="y"))

    return read_source


NUMBERS = {
    "thousands": (["$1,234.25", "−3", "(5)", "7-"], [1234.25, -3, -5, -7], "$"),
    "decimal commas": (["1.234,5", "0,125", "1 000", "N/A"], [1234.5, 0.125, 1000, np.nan], None),
    "no-break spaces": (["251,46", "1\u00a0280,85", "2\u202f000"], [251.46, 1280.85, 2000], None),
    "percentages": (["5%", "12.5 %"], [0.05, 0.125], None),
    "unit": ([f"{amount} kg" for amount in AMOUNTS], AMOUNTS, "kg"),
    "currency code": ([f"USD {amount}" for amount in AMOUNTS], AMOUNTS, "USD"),
    "times": (["01:02:03", "11:00:00 PM", "12:00:01 am"], [3723, 82800, 1], "s"),
    "durations": (["2 days 00:00:01.5", "-1 days +23:00:00", "3 days"], [172801.5, -3600, 259200], "s"),
    "whole days": (["2 days", "3 days"], [172800, 259200], "s"),
    "percentages and zero": (["0", "5%", "0.0"], [0, 0.05, 0], None),
    "accounting": (["(1,200.50)", "1200-", "3.5"], [-1200.5, -1200, 3.5], None),
    "padded amounts": ([f"{7 * index:05}" for index in range(100)], 7 * np.arange(100), None),
}


@pytest.mark.parametrize("case", NUMBERS)
def test_numbers(read_columns, case):
    text, expected, unit = NUMBERS[case]
    source = read_columns(value=text)
    assert (source.schema.columns[0].kind, source.schema.columns[0].unit) == ("numeric", unit)
    assert_allclose(source.gather().x[:, 0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("date_format", "expected"),
    [
        ("%Y-%m-%d %H:%M:%S UTC", SECONDS),
        ("%Y-%m-%dT%H:%M+01:30", SECONDS - 5400),
        ("%a, %d %b %Y %H:%M:%S -0100", SECONDS + 3600),
        ("%m/%d/%y %I:%M %p", SECONDS),
        ("%Y/%m/%d", DAYS),
        ("%d.%m.%y", DAYS),
        ("%d-%b-%y", DAYS),
        ("%B %d, %Y", DAYS),
        ("%b %Y", DAYS - 86400 * (TIMES.day.to_numpy() - 1)),
    ],
)
def test_dates(read_columns, date_format, expected):
    source = read_columns(value=TIMES.strftime(date_format))
    assert source.schema.columns[0].kind == "date"
    assert source.gather().x.dtype == np.float64
    assert source.gather().x[:, 0].tolist() == expected.tolist()


CATEGORIES = {
    "postcodes": ["01067", "10115"] * 10,
    "tickets": [f"KL {index}" if index % 4 == 0 else str(index) for index in range(50)] * 2,
    "seats": [f"{row}{letter}" for row in range(1, 20) for letter in "ABCDEF"] * 2,
    "ranks": ["1st", "2nd", "3rd"] * 2,
    "few numbers": ["1", "a", "b"] * 2,
    "versions": [f"1.{minor}.{patch}" for minor in range(5) for patch in range(5)] * 2,
    "age groups": [f"{age}-{age + 4}" for age in range(0, 100, 5)] * 10,
    "country code NA": ["NA", "ZA", None] * 2,
}


@pytest.mark.parametrize("case", CATEGORIES)
def test_categories(read_columns, case):
    column = read_columns(value=CATEGORIES[case], other=range(len(CATEGORIES[case]))).schema.columns[0]
    assert column.categories == tuple(sorted(set(CATEGORIES[case]) - {None}))


ERRORS = {
    "stray text": (["1.5", "2", "tbd", "4"], "'tbd' is not a number"),
    "unit row": (["kg", *map(str, AMOUNTS)], "'kg' is not a number"),
    "mostly a marker": (["?"] * 150 + list(map(str, AMOUNTS)), r"'\?' is not a number"),
    "mostly pending": (["pending"] * 150 + list(TIMES.strftime("%Y-%m-%d")), "'pending' is not a date"),
    "two currencies": (["$1500", "¥1500"], r"one unit, got '\$', '¥'"),
    "two units": ([f"{amount} {'kg' if amount > 400 else 'lb'}" for amount in AMOUNTS], "units 'kg', 'lb'"),
    "two decimal marks": (["1.5", "2,5"], "decimal mark"),
    "ambiguous comma": (["1,234", "2,345"], "decimal mark"),
    "day or month first": (["01/02/2020", "03/04/2020"], "'%d/%m/%Y' or '%m/%d/%Y'"),
    "year or day first": (TIMES.strftime("%y/%m/%d"), "'%d/%m/%Y' or '%y/%m/%d'"),
    "ambiguous century": (["01/15/55", "02/20/85", "03/25/99"], "'01/15/55' is not a date.*two-digit"),
    "unknown date format": (TIMES.strftime("%d%b%Y"), "unknown format"),
    "unknown time zone": (TIMES.strftime("%Y-%m-%d %H:%M EST"), "unknown format"),
    "unknown number format": ([f"~{amount} sq ft" for amount in AMOUNTS], "unknown format"),
    "percentages and plain numbers": (["5%", "7", "12%"], "mixes percentages"),
    "magnitudes": ([f"{amount / 100:.1f}{'k' if amount > 400 else 'M'}" for amount in AMOUNTS], "units 'M', 'k'"),
    "minutes or hours": (["59:30", "1:02:03"], "with and without seconds"),
    "total row": (["north", "south", "Total"], "Total"),
}


@pytest.mark.parametrize("case", ERRORS)
def test_ambiguous_column_is_named(read_columns, case):
    text, message = ERRORS[case]
    with pytest.raises(ValueError, match=f"column 'value'.*{message}"):
        read_columns(value=text)


def fill_template(template):
    """Return 100 values from a `strftime` format whose replacement fields are two integers below 60 and a quarter."""
    return [
        time.strftime(template).format(index % 59, index % 12, quarter=time.quarter) for index, time in enumerate(TIMES)
    ]


@pytest.mark.parametrize(
    "template",
    [
        *("%m/%d", "%d.%m.", "%Y-%j", "%G-W%V", "%b-%y", "Q{quarter} %Y", "%A %d %B", "%Y%m%d_%H%M%S"),
        *("{0}'{1}\"", "{0}h {1}m", "{0} years {1} months", "<{0}{1}", "{0}°{1}'N", "Rs. {0}{1}", "{0}{1} sq ft"),
    ],
)
def test_rare_values_in_an_unknown_format_raise(read_columns, template):
    with pytest.raises(ValueError, match=r"column 'value'.*unknown format.*`categorical`.*`ignore`"):
        read_columns(value=["0", *fill_template(template)])


@pytest.mark.parametrize(
    "template",
    [
        *("u%j{0}", "P{0}", "#%j", "ORD-%Y-%j", "%Y-00%j", "%j-%M-7%j", "(555) %j-7%j", "06 %d %H %M %m"),
        *("10.{0}.{1}.1", "{0} Main St", "7%j-VHVEG", "E{0}.{1}"),
    ],
)
def test_identifiers_are_accepted(read_columns, template):
    assert read_columns(value=fill_template(template)).schema.columns[0].kind == "categorical"


def test_mixed_time_zones_are_read_as_utc(read_columns):
    times = [pd.Timestamp("1970-01-01 12:00", tz=zone) for zone in ("UTC", "Asia/Tokyo", "America/Lima")]
    assert read_columns(value=times).gather().x[:, 0].tolist() == [12 * 3600, 3 * 3600, 17 * 3600]


@pytest.mark.parametrize(
    ("other", "text", "expected"),
    [
        (["1,5", "2,5"], ["1.234", "847"], [1234, 847]),
        (["1,5", "2,5"], ["1,234", "2,345"], [1.234, 2.345]),
        (["1,5", "2,5"], ["1.916", "0.125"], [1.916, 0.125]),
        (["1.5", "2.5"], ["1,234", "847"], [1234, 847]),
        (["1,5", "2,5"], ["1.916", "2.125"], None),
        (["1,5", "2,5"], ["1,234", "847"], None),
    ],
)
def test_other_columns_resolve_a_decimal_mark_only_if_nothing_contradicts_them(read_columns, other, text, expected):
    if expected is None:
        with pytest.raises(ValueError, match="column 'value': the decimal mark"):
            read_columns(value=text, other=other)
    else:
        assert_allclose(read_columns(value=text, other=other).gather().x[:, 0], expected)


def test_unused_columns_are_described_with_a_reason(read_columns):
    source = read_columns(size=[1, 2, 3], remark=[None] * 3, key=["u1", "u2", "u3"])
    reasons = {column["name"]: column["reason"] for column in describe(source)["columns"] if "reason" in column}
    assert reasons == source.schema.excluded_columns
    assert reasons == {"remark": "every value is missing", "key": "no value is frequent; only missingness is used"}
    assert "remark (every value is missing)" in describe_text(source)
