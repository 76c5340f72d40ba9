from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from dasknewton.data import as_source, read_features

PEOPLE = pd.DataFrame(
    {
        "age": pd.array([20, None, 40, 50], "Int64"),
        "city": ["Oslo", "Lima", "Oslo", "Lima"],
        "grade": pd.Categorical([1, 2, 1, 2]),
        "active": [True, False, True, True],
        "joined": pd.date_range("2020-01-01", periods=4, tz="UTC"),
        "remark": None,
    }
)
RECORD = {"remark": "late", "joined": pd.Timestamp("1970-01-02"), "active": True, "grade": 2, "city": "Oslo", "age": 3}


def infer_schema(frame, **options):
    return as_source(frame, np.arange(len(frame)) % 2, task="classification", **options).schema


@pytest.mark.parametrize("repeat_count", [1, 20], ids=["scalar path", "Arrow path"])
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [3, 1, 1, 1, 86400, np.nan]),
        ({"age": None, "city": "Paris", "grade": np.nan}, [np.nan, -1, np.nan, 1, 86400, np.nan]),
        ({"age": "3.5", "city": " OSLO", "grade": 2.0, "active": "FALSE"}, [3.5, 1, 1, 0, 86400, np.nan]),
        ({"joined": "1970-01-02T01:00:00+01:00"}, [3, 1, 1, 1, 86400, np.nan]),
        ({"city": b"Lima", "joined": "02 Jan 1970"}, [3, 0, 1, 1, 86400, np.nan]),
        ({"city": "NA", "joined": 1_600_000_000}, [3, np.nan, 1, 1, 1.6e9, np.nan]),
    ],
)
def test_records_and_frames_give_the_same_rows(changes, expected, repeat_count):
    records, schema = [RECORD | changes] * repeat_count, infer_schema(PEOPLE)
    frame = pd.DataFrame(records)
    for X in (records, frame, frame.to_dict("list"), frame.rename(columns=lambda name: f" {name.upper()}")):
        assert_array_equal(read_features(X, schema), [expected] * repeat_count)
    assert_array_equal(read_features(records[0], schema), [expected])


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (PEOPLE.drop(columns="grade"), "lacks the column 'grade'"),
        ({"age": 3}, "lacks the columns 'city'"),
        (RECORD | {"joined": 1_600_000_000_000}, "column 'joined': 1600000000000 is not a date"),
        (RECORD | {"joined": "01/02/2020"}, "column 'joined': the order of day"),
        (RECORD | {"age": pd.Timestamp("2020-01-01")}, "column 'age'.* is a date, not a number"),
        (RECORD | {"age": "3 months"}, "column 'age': '3 months' is not a number"),
        (RECORD | {"age": np.inf}, "infinity"),
        (RECORD | {"city": ["Oslo"], "age": [[3]]}, "column 'age' has the type list"),
    ],
)
def test_invalid_prediction_input_raises(X, message):
    with pytest.raises(ValueError, match=message):
        read_features(X, infer_schema(PEOPLE))


def test_frame_without_rows():
    assert read_features(PEOPLE[:0], infer_schema(PEOPLE)).shape == (0, 6)


@pytest.mark.parametrize("names", [[0, 1], [2023, 2024], [("price", "min"), ("price", "max")]])
def test_non_string_column_names_match_by_name(names):
    values = np.arange(20.0).reshape(10, 2)
    frame = pd.DataFrame(values, columns=pd.Index(names))
    schema = infer_schema(frame)
    assert schema.feature_names is None
    for X in (frame.iloc[:, ::-1], values, pd.DataFrame(values)):
        assert_array_equal(read_features(X, schema), values)


def test_declared_marker_is_missing():
    frame = pd.DataFrame({"size": [1.5, "2", "tbd", 4]})
    assert_array_equal(read_features(frame, infer_schema(frame, missing_values="tbd"))[:, 0], [1.5, 2, np.nan, 4])


DAYS = pd.Series(pd.to_datetime(["2024-01-01 00:00", "2024-01-02 10:30"]))


@pytest.mark.parametrize(
    ("categories", "values", "expected"),
    [
        (DAYS.astype("datetime64[us]"), DAYS.astype("datetime64[ns]"), [0, 1]),
        (DAYS, DAYS.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"), [0, 1]),
        (DAYS, ["2024-01-01T00:00:00", "2024-01-02 10:30:00.000"], [0, 1]),
        (np.array([1, 2], "m8[s]"), np.array([1000, 2000], "m8[ms]"), [0, 1]),
        (np.float32([0.1, 0.2]), np.float32([0.1, 0.2]).astype(float), [0, 1]),
        ([2**60, 2**60 + 1], [2**60 + 1, 2**60 + 50], [1, -1]),
        (["Köln", "Oslo"], ["Ko\u0308ln", "Oslo   "], [0, 1]),
        (pd.interval_range(0, 2), pd.Categorical(pd.interval_range(0, 2)), [0, 1]),
        ([(1, 2), (3, 4)], pd.Categorical([(3, 4)]), [1]),
    ],
)
def test_category_identity_does_not_depend_on_dtype(categories, values, expected):
    schema = infer_schema(pd.DataFrame({"value": pd.Categorical(categories)[[0, 1, 0, 1]]}))
    assert read_features(pd.DataFrame({"value": values}), schema)[:, 0].tolist() == expected


def test_pruned_category_matches_nothing():
    schema = infer_schema(PEOPLE[["city"]])
    schema = replace(schema, columns=(replace(schema.columns[0], categories=(None, "Oslo")),))
    assert_array_equal(read_features({"city": ["Lima", "None", None, "Oslo"]}, schema)[:, 0], [-1, -1, np.nan, 1])
