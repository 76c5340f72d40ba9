import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from dasknewton.data import ReadOptions, read_files
from dasknewton.data.readers import parquet_files
from dasknewton.data.readers.files import find_files

LABEL = ReadOptions(label="y")
FRAME = pd.DataFrame({"a": [1.5, 2.5, np.nan, 4], "y": ["p", "q", "q", "p"]}, index=[9, 4, 7, 1])


def read_batches(path):
    return list(parquet_files.ParquetFile(find_files(path)[0]).read_batches([0], {}, None))


def test_index_is_not_a_feature_and_partition_is_a_column(tmp_path):
    FRAME.to_parquet(tmp_path / "no-suffix")
    FRAME.to_parquet(tmp_path / "parts", partition_cols=["y"])
    assert_array_equal(read_files(tmp_path / "no-suffix", LABEL).gather().x, FRAME[["a"]])
    rows = read_files(tmp_path / "parts", LABEL).gather()
    assert_array_equal(rows.x[:, 0], [1.5, 4, 2.5, np.nan])
    assert rows.y.tolist() == [0, 0, 1, 1]


def test_truncated_file_is_refused(write_file):
    with pytest.raises(OSError, match=r"rows\.parquet cannot be read as Parquet"):
        read_files(write_file(FRAME.to_parquet()[:-20], "rows.parquet"), LABEL)


def test_file_is_read_over_http(file_server):
    file_server.files["/rows.parquet"] = FRAME.to_parquet()
    assert_array_equal(read_files(f"{file_server.url}/rows.parquet?signature=s", LABEL).gather().x, FRAME[["a"]])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([b"red", None], pa.array(["red", None])),
        (pd.Categorical([7, 3]), pa.array([7, 3]).dictionary_encode()),
        (pd.PeriodIndex(["2024-02", None], freq="M"), pa.array(np.array(["2024-02", "NaT"], "datetime64[us]"))),
    ],
    ids=["binary", "integer category", "period"],
)
def test_logical_type_is_restored(tmp_path, values, expected):
    pd.DataFrame({"a": values}).to_parquet(tmp_path / "rows.parquet")
    assert read_batches(tmp_path / "rows.parquet")[0][0].equals(expected)


def test_int96_timestamp_does_not_overflow(tmp_path):
    expected = pa.array(np.array(["9999-12-31", "2024-01-01"], "datetime64[us]"))
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"a": expected}), tmp_path / "rows.parquet", **options)
    assert read_batches(tmp_path / "rows.parquet")[0][0].equals(expected)


@pytest.mark.parametrize(
    "notes",
    [["n" * 1000] * 1000, [""] * 100 + [f"{index:01000}" for index in range(900)]],
    ids=["dictionary-encoded", "long values late"],
)
def test_batches_are_bounded_in_bytes(tmp_path, monkeypatch, notes):
    monkeypatch.setattr(parquet_files, "_BATCH_BYTES", 50_000)
    monkeypatch.setattr(parquet_files, "_MAX_BATCH_BYTES", 50_000)
    pq.write_table(pa.table({"note": notes}), tmp_path / "rows.parquet")
    arrays = [batch[0] for batch in read_batches(tmp_path / "rows.parquet")]
    assert pa.concat_arrays(arrays).to_pylist() == notes
    assert max(array.nbytes for array in arrays) < 100_000
