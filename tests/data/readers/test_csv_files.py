import csv
import io

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dasknewton.data import ReadOptions, read_files, stream
from dasknewton.data.readers import csv_files, files

CLEAN = "size,city,label\n1.5,Zürich,yes\n2.25,New York,no\n,Zürich,no\n-3,New York,yes\n"
CLEAN_FEATURES = np.c_[[1.5, 2.25, np.nan, -3], [1, 0, 1, 0]]
MANY_ROWS = "a,note,y\n" + "1.5,p,x\n2.5,q,z\n" * 20_000  # longer than the sample from which the dialect is detected


def quote_cells(text, quote):
    return "".join(quote + line.replace(",", f"{quote},{quote}") + quote + "\n" for line in text.splitlines())


def stream_features(path, schema):
    return np.concatenate([batch.x for batch in stream(path, schema)])


def read_cells(path, **options):
    table = csv_files.CsvFile(files.find_files(path)[0], ReadOptions(**options))
    batches = table.read_batches(range(len(table.names)), {}, None)
    return [list(row) for batch in batches for row in zip(*(batch[index].to_pylist() for index in sorted(batch)))]


@pytest.mark.parametrize("delimiter", ";:")
def test_excel_declaration_sets_the_delimiter(write_file, delimiter):
    path = write_file("sep=;\r\n1,5;a\r\n2,5;b\r\n".replace(";", delimiter))
    assert read_cells(path) == [["1,5", "a"], ["2,5", "b"]]


LAYOUTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "double quotes": quote_cells(CLEAN, '"'),
    "single quotes": quote_cells(CLEAN, "'"),
    "blank rows": "\n" + CLEAN.replace("no\n", "no\n\n,,\n  \n") + "\n\n",
    "title": "\ufeffCustomers\n\n" + CLEAN,
    "padded title": "Customers,,\n,,\n" + CLEAN,
    "comment": "# exported,on,Monday\n" + CLEAN,
    "spaces and case": CLEAN.replace("size", " Size").replace("label", "LABEL ").replace(",", ", "),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "no final newline": CLEAN.rstrip(),
}


@pytest.mark.parametrize("label", ["label", 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_the_rows_of_the_clean_file(write_file, layout, label):
    schema = read_files(write_file(CLEAN), ReadOptions(label=label)).schema
    source = read_files(path := write_file(LAYOUTS[layout]), ReadOptions(label=label))
    assert_array_equal(source.gather().x, CLEAN_FEATURES)
    assert source.schema.classes[source.gather().y].tolist() == ["yes", "no", "no", "yes"]
    assert_array_equal(stream_features(path, schema), CLEAN_FEATURES)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a;b;y\n1,92;3,25;7,94\n2,5;1,5;3,5\n", ["1,92", "3,25", "7,94"]),
        ("1,5\t2,5\n3,5\t4,5\n", ["1,5", "2,5"]),
        ("1,a;b,0\n2,c;d,1\n", ["1", "a;b", "0"]),
        ("a,b\n1,'Lima, Peru'\n2,Oslo\n3,Rome\n", ["1", "Lima, Peru"]),
        ("a,b\n1,'90s\n2,Lovers'\n3,Rome\n4,Bern\n", ["1", "'90s"]),
        ('a,b\n1,"the \\"big\\" one"\n2,x\n', ["1", 'the "big" one']),
        ('a,b\n1,"C:\\"\n2,"D:\\x"\n', ["1", "C:\\"]),
        ('a,b,c\n1,5" nail,7" nail\n', ["1", '5" nail', '7" nail']),
        ('a,b,c\n1,"Main St, 4\nLima, Peru",2\n2,x,3\n', ["1", "Main St, 4\nLima, Peru", "2"]),
        ("a,b\n1,\"say 'hi' now\"\n2,\"say 'bye' now\"\n", ["1", "say 'hi' now"]),
        ("tags\na;b\nc\nd\n", ["a;b"]),
        ("2020-01-01,x\n2020-01-02,z\n", ["2020-01-01", "x"]),
    ],
)
def test_first_row_is_split_by_detected_dialect(write_file, text, expected):
    assert read_cells(write_file(text))[0] == expected


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    notes=st.lists(st.text('a", \né', max_size=6), min_size=1, max_size=12),
    piece_bytes=st.integers(4, 40),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_rows_do_not_depend_on_piece_size(write_file, monkeypatch, notes, piece_bytes, newline):
    monkeypatch.setattr(csv_files, "_MAX_PIECE_BYTES", piece_bytes)
    rows, text = [[str(index), note, "1", note] for index, note in enumerate(notes)], io.StringIO()
    csv.writer(text, lineterminator=newline).writerows([list("wxyz"), *rows])
    assert read_cells(write_file(text.getvalue()), header=True) == rows


ERRORS = {
    "line 3: 2 values, but the header has 3": CLEAN.replace("New York,no", "no"),
    "line 3: a quote is not closed": CLEAN.replace("York,no", 'York,"no'),
    "line 3: a quote is opened": 'a\tb\ty\n1\tp\tx\n2\t"Untitled\tz\n3\tsingle 7"\tx\n4\tp\tz\n',
    "line 40002: a quote is opened": MANY_ROWS + '1,"open,x\n2,p,z\n3,7",x\n',
    "line 40002: a quote is escaped with a backslash": MANY_ROWS + '1,"the \\"big\\" one",x\n',
    "line 40002: the header is repeated": MANY_ROWS + "\ufeff" + MANY_ROWS,
    "line 40005, column 'a'": MANY_ROWS + '1,"two\nlines",x\n\noops,p,x\n',
    "is not UTF-8 text.*0xfc.*`encoding`": CLEAN.encode("cp1252"),
    "is not UTF-8 text.*null bytes": CLEAN.encode("utf-16"),
    "is not UTF-8 text.*0xe9": MANY_ROWS.encode() + b"1,p,\xe9\n",
    "line 1: cannot tell.*`header`": "1,?,0\n2,3,1\n4,5,0\n",
}


@pytest.mark.parametrize("message", ERRORS)
def test_malformed_file_is_reported_even_in_an_ignored_column(write_file, message):
    with pytest.raises(ValueError, match=message):
        read_files(write_file(ERRORS[message]), ReadOptions(label=-1, ignore=[1]))


def test_space_aligned_file_is_refused(write_file):
    with pytest.raises(ValueError, match="fixed width"):
        read_cells(write_file("   a   y\n 1.5   x\n-2.5   z\n"), delimiter=" ")


@pytest.mark.parametrize("preceding_text", ["a,note,y\n", MANY_ROWS], ids=["first", "late"])
def test_line_is_read_up_to_the_limit(write_file, monkeypatch, preceding_text):
    monkeypatch.setattr(csv_files, "_MAX_PIECE_BYTES", 2**16)
    for module in (files, csv_files):
        monkeypatch.setattr(module, "MAX_LINE_BYTES", 2**20)
    assert len(read_cells(write_file(f"{preceding_text}1,{'n' * 900_000},x\n"))[-1][1]) == 900_000
    with pytest.raises(ValueError, match="limit of 1 MB"):
        read_cells(write_file(f"{preceding_text}1,{'n' * 2_000_000},x\n"))


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a y\n7 x\n2 z\n", {"delimiter": " "}, 7),
        ("?,x\n2,z\n", {"header": False, "missing": ["?"]}, np.nan),
        ("1,2\n3,4\n5,x\n6,z\n", {"skip": 2, "header": False}, 5),
        ("é,y\n7,x\n2,z\n".encode("utf-16"), {"encoding": "utf-16"}, 7),
    ],
)
def test_options_override_detection(write_file, text, options, expected):
    assert_allclose(read_files(write_file(text), ReadOptions(label=-1, **options)).gather().x[0, 0], expected)


@pytest.mark.parametrize(
    ("text", "expected"), [("0,1\n1,2\n", ("mass",)), ("y,a\n0,1\n1,2\n", ("a",)), ("0,1,2\n1,2,3\n", None)]
)
def test_column_names_apply_to_headerless_file_of_that_width(write_file, text, expected):
    schema = read_files(write_file(text), ReadOptions(label=0, column_names=("label", "mass"))).schema
    assert (schema.feature_names, schema.named) == (expected, expected is not None)


def test_row_is_not_mistaken_for_title_header_or_blank_line(write_file):
    options = ReadOptions(label=0)
    assert read_files(write_file("x,,,\n#z,1,2,3\nx,4,5,6\n"), options).n_rows == 3
    assert read_files(write_file("# y,a\n1,2\n0,3\n"), options).schema.feature_names == ("a",)
    source = read_files(write_file("e,x,s\np,b,y\ne,x,y\np,b,s\n"), options)
    assert source.n_rows == 4
    assert stream_features(write_file("b,y\n"), source.schema).tolist() == [[0, 1]]
    missing = [np.nan] * 2
    assert_array_equal(stream_features(write_file(",\nb,y\n,\n\n"), source.schema), [missing, [0, 1], missing])


@pytest.mark.parametrize("header", ["a\n", ""])
def test_empty_line_in_one_column_file_is_a_missing_value(write_file, header):
    schema = read_files(write_file("a,y\n1,x\n2,z\n"), ReadOptions(label="y")).schema
    assert_array_equal(stream_features(write_file(header + "\n1\n\n2\n"), schema)[:, 0], [np.nan, 1, np.nan, 2])
