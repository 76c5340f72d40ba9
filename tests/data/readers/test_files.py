import bz2
import gzip
import lzma
import os
from compression import zstd
from zipfile import ZipFile

import pytest

from dasknewton.data import ReadOptions, read_files
from dasknewton.data.readers.files import find_files

LABEL = ReadOptions(label="y")
TEXT = b"a,y\n1,x\n2,z\n"


def find_names(location):
    return [file.name for file in find_files(location)]


def read_first_column(location):
    return read_files(location, LABEL).gather().x[:, 0].tolist()


@pytest.mark.parametrize("codec", [gzip, bz2, lzma, zstd])
def test_archive_is_read_completely_or_refused(write_file, codec):
    text = b"a,y\n" + "".join(f"{index},{index % 2}\n" for index in range(50_000)).encode()
    archive = codec.compress(text[:1000]) + codec.compress(text[1000:])
    assert read_first_column(write_file(archive, "data")) == list(range(50_000))
    for length in (len(archive) // 4, len(archive) - 3):
        with pytest.raises(OSError, match="data is truncated"):
            read_first_column(write_file(archive[:length], "data"))


@pytest.mark.parametrize(
    ("content", "format_name"),
    [
        (b"% comment\n@RELATION shapes\n@attribute a real\n@data\n1,x\n", "ARFF"),
        (b'{"a": 1, "y": 2}\n{"a": 2, "y": 3}\n', "JSON"),
        (b"PK\x03\x04\x14\x00", "Excel"),
        (b"<!DOCTYPE html>\n<p>1,2</p>\n", "HTML"),
        (b"ARROW1\0\0\xff\xff", "Arrow"),
    ],
)
def test_unsupported_format_is_named(write_file, content, format_name):
    with pytest.raises(ValueError, match=f"{format_name}.* not supported"):
        read_files(write_file(content), LABEL)


@pytest.mark.parametrize("location", ["parts", "parts/", "parts/*"])
def test_parts_are_in_natural_order_and_matched_by_name(write_file, location):
    write_file("a,y\n1,x\n", "parts/part-2.csv")
    write_file(gzip.compress(b"y,a\nz,2\n"), "parts/part-10.csv.gz")
    write_file("a,y\n", "parts/part-1.csv")
    write_file("", "parts/part-0.csv")
    assert read_first_column(location) == [1, 2]


@pytest.mark.parametrize("location", ["parts", "parts/*", "parts/**/*"])
def test_directory_skips_metadata_and_training_outputs_only(write_file, location):
    expected = ["_key=1/0.csv", "licensed_users.csv", "readme_clicks.csv", "sales.history.csv"]
    skipped = ["README", "LICENSE.txt", "_SUCCESS", ".hidden.csv", "_temporary/0.csv", "notes.md", "m.zarr/w/c/0"]
    skipped += ["m.report.html", "m.curves.png", "m.history.csv", "m.checkpoint/fit-0123456789abcdef/writer"]
    for name in [*expected, *skipped, "store/zarr.json", "store/features/c.0.0"]:
        write_file(TEXT, f"parts/{name}")
    assert find_names(location) == [f"parts/{name}" for name in expected]


def test_glob_characters_in_existing_names_are_literal(write_file):
    for name in ("run[1]/a[b].csv", "run[1]/ab.csv", "run1/ab.csv", "team::ml/a#1?.csv"):
        write_file(TEXT, name)
    assert find_names("run[1]/a[b].csv") == ["run[1]/a[b].csv"]
    assert find_names("run[1]/*.csv") == ["run[1]/a[b].csv", "run[1]/ab.csv"]
    assert find_names("run[0-9]/*.csv") == ["run1/ab.csv"]
    assert read_first_column("team::ml/a#1?.csv") == [1, 2]
    for location in ("run1/*.tsv", "absent.csv"):
        with pytest.raises(FileNotFoundError, match="no data file"):
            find_files(location)


def test_symbolic_links_are_followed_once(write_file):
    write_file(TEXT, "rows/year=2024/0.csv")
    write_file(TEXT, "archive/0.csv")
    os.symlink("../archive", "rows/year=2023")
    os.symlink("year=2024", "rows/latest")
    os.symlink("..", "rows/year=2024/cycle")
    assert find_names("rows") == ["rows/year=2023/0.csv", "rows/year=2024/0.csv"]


@pytest.mark.parametrize(
    "location", ["run=1/rows", "run=1/rows/*/*.csv", ["run=1/rows/site=a%20b/0.csv", "run=1/rows/site=c/0.csv"]]
)
def test_partition_directories_below_input_become_columns(write_file, location):
    for site in ("a%20b", "c"):
        write_file(TEXT, f"run=1/rows/site={site}/0.csv")
    schema = read_files(location, LABEL).schema
    assert schema.feature_names == ("a", "site")
    assert set(schema.columns[1].categories) == {"a b", "c"}


@pytest.mark.parametrize(
    ("marker", "location", "format_name"),
    [
        ("_delta_log/0.json", "table", "Delta"),
        ("_delta_log/0.json", "table/*.csv", "Delta"),
        ("metadata/v1.metadata.json", "table", "Iceberg"),
        (".hoodie/hoodie.properties", "table", "Hudi"),
    ],
)
def test_transactional_table_is_refused(write_file, marker, location, format_name):
    write_file(TEXT, "table/0.csv")
    write_file("{}", f"table/{marker}")
    with pytest.raises(ValueError, match=format_name):
        find_files(location)


def test_s3_directory_markers_are_skipped(s3_client):
    for key in ("parts/", "parts/year=2024/", "parts/year=2024_$folder$"):
        s3_client.put_object(Bucket="bucket", Key=key, Body=b"")
    s3_client.put_object(Bucket="bucket", Key="parts/year=2024/0", Body=TEXT)
    for location in ("s3://bucket/parts", "s3://bucket/parts/*"):
        assert find_names(location) == ["s3://bucket/parts/year=2024/0"]
        assert read_first_column(location) == [1, 2]


def test_signed_url_is_streamed_without_range_requests(file_server):
    row = b"1,x," + b"n" * 1000 + b"\n2,z,n\n"
    file_server.files["/rows.csv.gz"] = gzip.compress(b"a,y,note\n" + row * 7000, compresslevel=0)
    source = read_files(f"{file_server.url}/rows.csv.gz?signature=a/b", ReadOptions(label="y", ignore=["note"]))
    assert (source.name, source.n_rows) == ("rows.csv.gz", 14_000)


def test_http_failures_name_the_file(file_server):
    with pytest.raises(PermissionError, match=r"rows\.csv: HTTP status 403"):
        read_files(f"{file_server.url}/rows.csv", LABEL)
    file_server.files["/rows.csv"], file_server.disconnect_offset = TEXT + TEXT[4:], len(TEXT)
    with pytest.raises(OSError, match=r"rows\.csv.*not completed"):
        read_files(f"{file_server.url}/rows.csv", LABEL)


def test_chained_url_is_resolved_by_fsspec(write_file):
    with ZipFile(write_file("", "rows.zip"), "w") as archive:
        archive.writestr("rows.csv", TEXT)
    assert read_first_column("zip://rows.csv::rows.zip") == read_first_column("zip://*.csv::rows.zip") == [1, 2]
