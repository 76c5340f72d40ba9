"""The schema and the rows do not depend on row order, partitioning or container."""

from collections import Counter
from functools import reduce

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from dasknewton.data import Column, ReadOptions, as_source, convert, read_features, read_files
from dasknewton.data.inference import categories
from dasknewton.data.inference.categories import CategoryCounts, infer_categories

TASK, OPTIONS = "classification", ReadOptions(label="y")
DATES = st.dates(pd.Timestamp("1990-01-01").date(), pd.Timestamp("2030-01-01").date())
NUMBERS = st.integers(-9999, 9999).map(lambda value: value / 4)
VALUES = [
    NUMBERS,
    NUMBERS.map(lambda value: f"{value:,.2f} kg"),
    st.sampled_from(["Oslo", " Oslo", "Köln", "Ko\u0308ln", "NA", "7", "007", "a,b"]),
    st.sampled_from(["01067", "10115", "20095"]),
    st.integers(0, 10**6).map("user_{}".format),
    st.sampled_from(["true", "FALSE"]),
    DATES.map(str),
    DATES.map("{:%d %b %Y}".format),
    st.times().map("{:%H:%M:%S}".format),
]


@st.composite
def generate_tables(draw):
    row_count = draw(st.integers(12, 30))
    columns = {
        f"c{index}": draw(st.lists(values | st.none(), min_size=row_count, max_size=row_count))
        for index, values in enumerate(draw(st.lists(st.sampled_from(VALUES), min_size=1, max_size=3)))
    }
    return pd.DataFrame(columns).assign(row=range(row_count), y=np.resize(["no", "yes"], row_count))


def summarize(read_source):
    """Return the columns and the rows in their original order, or the type of the error."""
    try:
        source = read_source()
        x, y, _ = source.gather()
    except ValueError:
        return ValueError
    order = np.argsort(x[:, -1])
    return (
        source.schema.columns,
        source.rare,
        np.nan_to_num(x[order], nan=0.3).astype("f8").round(3).tolist(),
        y[order].tolist(),
    )


@settings(max_examples=15)
@given(generate_tables(), st.randoms(), st.integers(1, 3))
def test_schema_and_rows_are_invariant(tmp_path_factory, table, random, partition_count):
    expected = summarize(lambda: as_source(table.drop(columns="y"), table.y, task=TASK))
    shuffled = table.iloc[random.sample(range(len(table)), len(table))].reset_index(drop=True)
    lazy, directory = dd.from_pandas(shuffled, partition_count), tmp_path_factory.mktemp("parts")
    for index, rows in enumerate(np.array_split(np.arange(len(table)), partition_count)):
        shuffled.iloc[rows].to_csv(directory / f"{index}.csv", index=False)
        shuffled.iloc[rows].to_parquet(directory / f"{index}.parquet")
    assert summarize(lambda: as_source(lazy.drop(columns="y"), lazy.y, task=TASK)) == expected
    assert summarize(lambda: read_files(directory / "*.parquet", OPTIONS)) == expected
    assert summarize(lambda: convert(directory / "*.csv", directory / "store.zarr", OPTIONS)) == expected
    if expected is not ValueError:
        source = read_files(directory / "*.csv", OPTIONS)
        unknown_as_other = source.gather().x
        unknown_as_other[:, source.schema.categorical] = unknown_as_other[:, source.schema.categorical].clip(-1)
        assert_array_equal(read_features(shuffled, source.schema), unknown_as_other)


@given(st.lists(st.integers(0, 3) | st.integers(0, 60), min_size=1, max_size=200), st.randoms(), st.integers(1, 9))
def test_bounded_counter_finds_exactly_the_frequent_values(numbers, random, partition_count):
    values = [f"v{number:02}" for number in random.sample(numbers, len(numbers))]
    parts = [pa.array(part, pa.string()).dictionary_encode() for part in np.array_split(values, partition_count)]

    def count_values(candidates=None):
        return {0: reduce(CategoryCounts.merge, [CategoryCounts.from_text(part, candidates) for part in parts])}

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(categories, "MAX_COUNTER_BYTES", 10 * (3 + categories._ENTRY_BYTES))
        assert len(count_values()[0].values) <= 10
        (column,), _ = infer_categories([Column("")], count_values(), lambda candidates: count_values(candidates[0]))
    threshold = 1 if len(set(values)) <= 10 else max(len(values) / 10, 1)
    assert column.categories == tuple(sorted(value for value, count in Counter(values).items() if count > threshold))


@pytest.mark.parametrize("container", ["frame", "dask", "csv"])
def test_frequent_category_after_many_identifiers(container, tmp_path, monkeypatch):
    monkeypatch.setattr(categories, "MAX_COUNTER_BYTES", 1000)
    table = pd.DataFrame({"shop": [f"shop_{index}" for index in range(300)] + ["x", "z"] * 100, "y": [0, 1] * 250})
    table.to_csv(tmp_path / "data.csv", index=False)
    table = dd.from_pandas(table, 5) if container == "dask" else table
    is_file = container == "csv"
    source = read_files(tmp_path / "data.csv", OPTIONS) if is_file else as_source(table[["shop"]], table.y, task=TASK)
    assert source.gather().x[:, 0].tolist() == [-1] * 300 + [0, 1] * 100
    other_schema = as_source({"shop": ["shop_1"] * 2}, [0, 1], task=TASK).schema
    with pytest.raises(ValueError, match="column 'shop' lacks values that the model may know"):
        as_source(source, task=TASK, schema=other_schema).gather()
