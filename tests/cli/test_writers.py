import csv
from datetime import date, timedelta
from decimal import Decimal
from io import BytesIO
from uuid import UUID

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dasknewton.cli.writers import open_table_writer
from dasknewton.cli.writers.delimited import write_delimited

IDENTIFIER = UUID(int=2**100)


def write_column(path, *batches):
    """Write each batch as the column `value`. A list of strings is untyped text, as from a CSV file."""
    with open_table_writer(str(path), overwrite=False, escape_formulas=True) as write_table:
        for batch in batches:
            is_untyped = isinstance(batch, list)
            array = pa.array(batch, pa.string()) if is_untyped else batch
            field = pa.field("value", array.type, metadata={"untyped": "true"} if is_untyped else None)
            write_table(pa.table([array], schema=pa.schema([field])))


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        *(
            (pa.array(["=1+1"], data_type), "'=1+1")
            for data_type in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())
        ),
        (pa.array([b"=1+1"], pa.binary_view()), "'=1+1"),
        (pa.array([b"=1+1"], pa.binary(4)), "'=1+1"),
        (pa.array([b"=1+1"]).dictionary_encode(), "'=1+1"),
        (pa.array(["=1+1"], pa.json_()), "'=1+1"),
        (pa.array([IDENTIFIER.bytes], pa.uuid()), str(IDENTIFIER)),
        (pa.array(pd.Series(pd.period_range("2024-03", periods=1, freq="M"))), "2024-03"),
        (pa.array([timedelta(minutes=90)]), "1:30:00"),
        (pa.array([Decimal("-1.50")]), "-1.50"),
        (pa.array([[1, 2]]), "[1, 2]"),
        (pa.array([-(2**63)]), str(-(2**63))),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_csv_formats_every_arrow_type_and_escapes_formulas(tmp_path, array, expected):
    write_column(tmp_path / "out.csv", array)
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == [["value"], [expected]]


def test_csv_rejects_invalid_utf8(tmp_path):
    with pytest.raises(ValueError, match=r"'value'.*Parquet"):
        write_column(tmp_path / "out.csv", pa.array([b"\xff"]))


@pytest.mark.parametrize(("is_terminal", "expected"), [(True, rb"a\x1b[2J"), (False, b"a\x1b[2J")])
def test_control_characters_are_escaped_only_on_a_terminal(is_terminal, expected):
    class File(BytesIO):
        def isatty(self):
            return is_terminal

    with write_delimited(file := File(), ",", escape_formulas=False) as write_table:
        write_table(pa.table({"a\x1b[2J": ["a\x1b[2J"]}))
    assert file.getvalue() == b'"%s"\n' % expected * 2


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        ([["1", ""], [None, "-9007199254740993"]], pa.array([1, None, None, -9007199254740993])),
        ([["1"], ["18446744073709551615"]], pa.array([1, 2**64 - 1], pa.uint64())),
        ([["1"], ["2.0", "0.25"]], pa.array([1, 2, 0.25])),
        ([["2024-02-29"]], pa.array([date(2024, 2, 29)])),
        ([["1"], ["007"]], pa.array(["1", "007"])),
        ([["1.1", "1.10"]], pa.array(["1.1", "1.10"])),
        ([["0.5"], ["9007199254740993"]], pa.array(["0.5", "9007199254740993"])),
        ([pa.array(["1"])], pa.array(["1"])),
        ([pa.array([1], pa.int8()), pa.array([300], pa.int16())], pa.array([1, 300], pa.int16())),
        ([pa.nulls(1), pa.array(["a"])], pa.array([None, "a"])),
        ([pa.array(["a"]).dictionary_encode(), pa.array(["b"])], pa.array(["a", "b"])),
        ([pa.array([1]), ["A2"]], pa.array(["1", "A2"])),
        ([pa.array([IDENTIFIER.bytes], pa.uuid())], pa.array([IDENTIFIER.bytes], pa.uuid())),
    ],
)
def test_parquet_type_represents_every_batch_exactly(tmp_path, batches, expected):
    write_column(tmp_path / "out.parquet", *batches)
    assert pq.read_table(tmp_path / "out.parquet")["value"].combine_chunks() == expected


def test_parquet_widens_dictionary_indices(tmp_path):
    values = [f"region {index}" for index in range(300)]
    write_column(tmp_path / "out.parquet", pa.array(pd.Categorical(["north"])), pa.array(pd.Categorical(values)))
    column = pq.read_table(tmp_path / "out.parquet")["value"]
    assert pa.types.is_dictionary(column.type) and column.to_pylist() == ["north", *values]
