import json

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from numpy.testing import assert_array_equal
from scipy import sparse

from dasknewton.data import Schema, as_source, slice_rows, write_store

TASK = "classification"
X4, Y4 = np.arange(8.0).reshape(4, 2), np.array([0, 1, 0, 1])


@pytest.fixture(scope="module")
def wide_data():
    """Enough features for blocks of 64 rows."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(300, 2100)).astype(np.float32), rng.integers(3, size=300), rng.random(300)


def assert_same_blocks(actual, expected):
    assert_array_equal(actual.counts, expected.counts)
    for actual_rows, expected_rows in zip(actual.read_all(), expected.read_all(), strict=True):
        for pair in zip(actual_rows, expected_rows):
            assert_array_equal(*(part.toarray() if sparse.issparse(part) else part for part in pair))


def hide_chunk_sizes(array):
    return da.from_array(array, chunks=(70, *array.shape[1:]))[da.ones(len(array), chunks=70, dtype=bool)]


def write_zarr(array, path, chunk_length):
    return zarr.create_array(path, data=array, chunks=(chunk_length, *array.shape[1:]))


CONTAINERS = {
    "lists": lambda X, y, w, _: (X.tolist(), y.tolist(), w.tolist()),
    "pandas": lambda X, y, w, _: (pd.DataFrame(X), pd.Series(y), pd.Series(w)),
    "big-endian": lambda X, y, w, _: (X.astype(">f4"), y.astype(">i4"), w.astype(">f8")),
    "column chunks": lambda X, y, w, _: (da.from_array(X, (100, 800)), da.from_array(y, 37), w),
    "empty chunks": lambda X, y, w, _: (da.from_array(X, ((0, 130, 0, 170, 0), -1)), y, da.from_array(w, ((0, 300),))),
    "unknown chunks": lambda X, y, w, _: map(hide_chunk_sizes, (X, y, w)),
    "lazy labels": lambda X, y, w, _: (X, da.from_array(y, 50), w),
    "zarr": lambda X, y, w, path: (write_zarr(X, path / "x", 50), write_zarr(y, path / "y", 99), w),
    "tall zarr": lambda X, y, w, path: (write_zarr(X, path / "x", 290), y, w),
    "store": lambda X, y, w, path: (write_store(as_source(X, y, w, task=TASK), path / "s") and path / "s",),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_blocks(wide_data, container, tmp_path):
    expected = as_source(*wide_data, task=TASK)
    assert expected.sizes == (64, 64, 64, 64, 44)
    assert np.shares_memory(expected.read(1).x, wide_data[0])
    assert_same_blocks(as_source(*CONTAINERS[container](*wide_data, tmp_path), task=TASK), expected)


def test_zarr_array_with_rectilinear_chunks(tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        array = zarr.create_array(tmp_path / "x", shape=(4, 2), dtype="float64", chunks=[[1, 3], [2]])
        array[:] = X4
        assert_array_equal(as_source(array, Y4, task=TASK).gather().x, X4)


@pytest.mark.parametrize("chunks", [None, (2, 2), (3, 1)])
def test_masked_features_are_missing(chunks):
    X = np.ma.masked_greater(X4, 4) if chunks is None else da.ma.masked_greater(da.from_array(X4, chunks), 4)
    assert_array_equal(as_source(X, Y4, task=TASK).gather().x, np.where(X4 > 4, np.nan, X4))


def test_dask_frame_is_typed_over_all_partitions_on_a_cluster(client):
    index = np.arange(200)
    frame = pd.DataFrame({"city": np.where(index < 60, None, np.array(["Oslo", "Lima"])[index % 2]), "size": index})
    frame["label"] = np.where(index % 3, "yes", "no")
    lazy, frame = (table[(table["size"] < 80) | (table["size"] >= 120)] for table in (dd.from_pandas(frame, 5), frame))
    source, expected = (as_source(table[["city", "size"]], table.label, task=TASK) for table in (lazy, frame))
    assert source.schema == expected.schema
    assert source.schema.columns[0].categories == ("Lima", "Oslo")
    assert_same_blocks(source, expected)
    assert_array_equal(slice_rows(source, 5, 50).gather().x, expected.gather().x[5:50])


def test_sparse_data_stays_sparse_in_every_container(tmp_path):
    X, y = sparse.random(5000, 300, 0.01, format="coo", random_state=0), np.arange(5000.0)
    expected = as_source(X, y, task="regression")
    lazy = as_source(da.from_array(X.tocsr(), (900, -1), asarray=False), y, task="regression")
    for source in (lazy, write_store(expected, tmp_path / "s")):
        assert source.schema.sparse and sparse.issparse(source.read(1).x)
        assert_same_blocks(source, expected)


@pytest.mark.parametrize(
    "labels",
    [["b", "a"], [True, False], [1, -1], [40, 3, 1000], [2.0, 1.0], np.array(["x", "y"], object), np.uint8([9, 7])],
)
def test_classes_keep_their_values_and_dtype(labels):
    y = np.resize(labels, 12)
    source = as_source(np.eye(12), y, task=TASK)
    classes = Schema.from_json(json.loads(json.dumps(source.schema.to_json()))).classes
    assert classes.dtype == y.dtype
    assert_array_equal(classes[source.gather().y], y)


def test_labels_that_differ_in_unicode_form_or_padding_are_one_class():
    source = as_source(X4, ["Köln", "Ko\u0308ln", "Oslo", "Oslo "], task=TASK)
    assert (source.schema.classes.tolist(), source.gather().y.tolist()) == (["Köln", "Oslo"], [0, 0, 1, 1])


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize(
    ("X", "y", "w", "message"),
    [
        (np.where(X4 == 5, np.inf, X4), Y4, None, "infinity in row 2, column 1"),
        (X4, np.array([0, 1, np.nan, 1]), None, "row 2 is missing"),
        (X4, np.ma.masked_equal([0, 1, -9, 1], -9), None, "row 2 is missing"),
        (X4, Y4[:3], None, "X has 4 rows and y has 3"),
        (X4, Y4 * 0, None, "one class"),
        (X4, X4[:, 0] / 3, None, "continuous"),
        (X4[:, 0], Y4, None, "Reshape your data"),
        (X4[:0], Y4[:0], None, "0 sample"),
        (X4, None, None, "requires y"),
        (X4, Y4, np.array([1, -2, 1, 1]), "class 1 add up to -1"),
        (X4, Y4, np.array([1, 0, 1, 0]), "only one class"),
        (X4, Y4, np.zeros(4), "add up to zero"),
        (X4, Y4, np.array([1, 1, np.inf, 1]), "sample_weight contains infinity"),
        (X4, Y4, np.ones(5), "sample_weight has 5"),
    ],
)
def test_invalid_input_raises(X, y, w, message, is_lazy):
    arguments = [da.from_array(value, 2) if is_lazy and value is not None else value for value in (X, y, w)]
    with pytest.raises(ValueError, match=message):
        as_source(*arguments, task=TASK).gather()


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (dd.from_pandas(pd.Series(Y4), 2), Y4, "Reshape your data"),
        (__file__, None, "is a file, not a store"),
        (X4, Y4.astype("timedelta64[s]"), "y must hold numbers, got timedelta64"),
    ],
)
def test_unsupported_container_raises(X, y, message):
    with pytest.raises(ValueError, match=message):
        as_source(X, y, task="regression")


def test_validation_labels_use_the_training_classes():
    schema = as_source(X4, ["a", "b", "c", "c"], task=TASK).schema
    assert as_source(X4, ["c"] * 4, task=TASK, schema=schema).class_counts.tolist() == [0, 0, 4]
    with pytest.raises(ValueError, match="'d' are not among the classes"):
        as_source(X4, ["c", "c", "d", "a"], task=TASK, schema=schema)


@pytest.mark.parametrize("names", [["cost", "days"], [2023, 2024]])
def test_target_columns_match_by_name(names):
    targets = pd.DataFrame(X4, columns=names)
    schema = as_source(X4, targets, task="regression").schema
    reversed_targets = targets[names[::-1]]
    for data in ((X4, reversed_targets), (as_source(X4, reversed_targets, task="regression"),)):
        assert_array_equal(as_source(*data, task="regression", schema=schema).gather().y, X4)
    with pytest.raises(ValueError, match=f"y lacks the column '{names[1]}'"):
        as_source(X4, targets.rename(columns={names[1]: "other"}), task="regression", schema=schema)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_total_row_of_a_frame_raises(task):
    table = pd.DataFrame({"a": np.arange(30), "y": np.arange(30) % 2})
    table.loc["Total"] = table.sum()
    with pytest.raises(ValueError, match="total row"):
        as_source(table[["a"]], table.y, task=task)


def test_weights_stay_with_their_rows_after_a_shuffle():
    values = np.arange(200.0)
    table = pd.DataFrame({"a": values, "y": values, "w": values + 1, "key": values % 7}, index=values // 4)
    shuffled = dd.from_pandas(table, npartitions=5).shuffle("key")
    x, y, w = as_source(shuffled[["a"]], shuffled.y, shuffled.w, task="regression").gather()
    assert sorted(x[:, 0]) == values.tolist()
    assert_array_equal(np.c_[y, w], x + np.array([0, 1]))


def test_arrow_tables_keep_large_integers_and_match_targets_by_name():
    keys, targets = [2**60 + 1, 2**60 + 2] * 2, pd.DataFrame({"cost": [1.0] * 4, "days": [2.0] * 4})
    schema = as_source(pd.DataFrame({"key": pd.Categorical(keys)}), targets, task="regression").schema
    X, y = pa.table({"key": [keys[1], None]}), pa.table({"days": [2, 4], "cost": [1, 3]})
    rows = as_source(X, y, task="regression", schema=schema).gather()
    assert_array_equal(np.c_[rows.x, rows.y], [[1, 1, 2], [np.nan, 3, 4]])
