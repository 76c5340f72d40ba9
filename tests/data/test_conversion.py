import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from dasknewton.data import ReadOptions, as_source, convert, is_current, stream, write_store

LABEL = ReadOptions(label="y")
TEXT = "a,y\n1,x\n2,z\n"


@pytest.fixture
def convert_text(write_file):
    return lambda text, name, options=LABEL: convert(write_file(text, name), f"{name}.zarr", options)


def convert_first_column(location):
    return convert(location, "rows.zarr", LABEL).gather().x[:, 0].tolist()


def test_interrupted_conversion_leaves_no_files(write_file):
    def interrupt_conversion(row_count, fraction):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(write_file(TEXT), "rows.zarr", LABEL, interrupt_conversion)
    assert os.listdir() == ["data.csv"]


def test_store_is_reused_until_file_options_or_store_change(write_file):
    path, reports = write_file(TEXT), []
    convert(path, "rows.zarr", LABEL, lambda *report: reports.append(report))
    assert reports.pop() == (2, 1.0)
    convert(path, "rows.zarr", LABEL, lambda *_: pytest.fail("the file was read again"))
    assert not is_current(path, "rows.zarr", ReadOptions(label="y", missing=["1"]))
    os.remove("rows.zarr/labels/c.0")
    assert not is_current(path, "rows.zarr", LABEL)
    assert convert_first_column(path) == [1, 2]
    status = os.stat(path)
    os.utime(write_file(TEXT.replace("1", "7")), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert convert_first_column(path) == [7, 2]


@pytest.mark.parametrize("sends_etag", [True, False])
def test_store_of_url_is_reused_only_with_equal_etag_and_omits_credentials(write_file, file_server, sends_etag):
    url = file_server.url.replace("//", "//user:secret@") + "/rows.csv?signature=secret"
    file_server.files["/rows.csv"], file_server.sends_etag = TEXT.encode(), sends_etag
    assert convert_first_column(url) == [1, 2]
    assert is_current(url, "rows.zarr", LABEL) == sends_etag
    file_server.files["/rows.csv"] = TEXT.replace("1", "7").encode()
    assert convert_first_column(url) == [7, 2]
    assert "secret" not in Path("rows.zarr/zarr.json").read_text()


@pytest.mark.parametrize("url", ["s3://bucket/parts", "s3://bucket/parts/*.csv"])
def test_store_follows_s3_changes_by_another_client(write_file, s3_client, url):
    for key, value, expected in [("1", "1", [1, 2]), ("1", "7", [7, 2]), ("2", "8", [7, 2, 8, 2])]:
        s3_client.put_object(Bucket="bucket", Key=f"parts/{key}.csv", Body=TEXT.replace("1", value).encode())
        assert convert_first_column(url) == expected
        assert is_current(url, "rows.zarr", LABEL)


def test_separately_converted_store_is_read_with_training_schema(convert_text):
    schema = convert_text("n,city,grade,y\n" + "1,Lima,1,a\n2,Oslo,A,b\n3,Rome,B,c\n" * 2, "train").schema
    convert_text("y,grade,city,n,id\nc,1,Rome,5,k\nb,2,Bern,6,l\nc,,Bern,7,m\nc,1,,8,n\n", "test")
    test = as_source("test.zarr", task="classification", schema=schema)
    expected = [[5, 2, 0], [6, -1, -1], [7, -1, np.nan], [8, np.nan, 0]]
    assert_array_equal(test.gather().x, expected)
    assert (test.gather().y.tolist(), test.class_counts.tolist()) == ([2, 1, 2, 2], [0, 1, 3])
    (batch,) = stream("test.zarr", schema, keep=["id", "city", "y"])
    assert_array_equal(batch.x, expected)
    assert batch.kept.to_pydict() == {"id": list("klmn"), "city": ["Rome", "Bern", "Bern", None], "y": list("cbcc")}


def test_libsvm_store_follows_training_index_base_and_width(convert_text):
    schema = convert_text("1 0:1 2:1\n0 1:1\n", "train", ReadOptions()).schema
    for text, expected in [("1 1:5\n", [0, 5, 0]), ("1 2:5 900:1\n", [0, 0, 5])]:
        test = convert_text(text, "test", ReadOptions())
        assert as_source(test, task="classification", schema=schema).gather().x.tolist() == [expected]


def test_store_with_two_numeric_labels_supports_regression(convert_text):
    assert as_source(convert_text("a,y\n1,3\n2,-1\n", "train"), task="regression").gather().y.tolist() == [[3], [-1]]
    with pytest.raises(ValueError, match="classification"):
        as_source(convert_text("a,y\n1,0.5\n2,1\n3,2\n", "other"), task="classification")


def test_kept_csv_columns_are_untyped_text(convert_text, write_file):
    schema = convert_text(TEXT, "train").schema
    (batch,) = stream(write_file("id,a\n007,1.50\nNA,\n"), schema, keep=["id", "a"])
    assert_array_equal(batch.x, [[1.5], [np.nan]])
    assert batch.kept.to_pydict() == {"id": ["007", "NA"], "a": ["1.50", ""]}
    assert batch.kept.field("id").metadata == {b"untyped": b"true"}


def test_kept_parquet_columns_have_their_types(convert_text):
    table = pa.table({"id": [2**62 + 1, None], "raw": [b"a", b"b"], "a": pa.array([1, 2], pa.int8())})
    pq.write_table(table, "rows.parquet")
    (batch,) = stream("rows.parquet", convert_text(TEXT, "train").schema, keep=table.column_names)
    assert batch.kept.equals(table, check_metadata=True)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("7", pa.scalar(7)),
        (str(2**53 - 1), pa.scalar(2**53 - 1)),
        ("12345.67", pa.scalar(12345.67, pa.float32())),
        ("0.12345678901", None),
    ],
)
def test_kept_store_column_is_exact_or_refused(convert_text, cell, expected):
    schema = convert_text(f"id,y\n{cell},x\n" + ",x\n2,z\n" * 40, "train").schema
    if expected is None:
        with pytest.raises(ValueError, match="exact values of column 'id'"):
            next(stream("train.zarr", schema, keep=["id"]))
    else:
        column = next(stream("train.zarr", schema, keep=["id"])).kept["id"]
        assert column[0].equals(expected) and column.null_count == 40


def test_kept_store_column_of_19_digit_integers_is_refused(write_file):
    source = write_store(as_source(pa.table({"id": [2.0**60, 3]}), [0, 1], task="classification"), "rows.zarr")
    with pytest.raises(ValueError, match="exact values of column 'id'"):
        next(stream("rows.zarr", source.schema, keep=["id"]))
