"""Types, roles, labels and value formats of files."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dasknewton.data import ReadOptions, as_source, describe, describe_text, read_files, stream

TABLE = "size,city,label\n1.5,Oslo,yes\n2.5,Lima,no\n,Oslo,no\n-3,Lima,yes\n"


@pytest.fixture
def read_text(write_file):
    return lambda text, schema=None, **options: read_files(write_file(text), ReadOptions(**options), schema=schema)


@pytest.fixture
def stream_text(write_file):
    def stream_rows(text, schema, **options):
        return np.concatenate([batch.x for batch in stream(write_file(text), schema, options=ReadOptions(**options))])

    return stream_rows


ERRORS = [
    (TABLE, {"label": None}, "set `label`.*its columns are 'size', 'city'"),
    (TABLE, {"label": "lable"}, "no such column; its columns are"),
    (TABLE, {"weight": "size"}, "line 4, column 'size': the weight is missing"),
    (TABLE, {"features": ["label"]}, "only one of"),
    (TABLE, {"task": "regression"}, "line 2, column 'label': 'yes' is not a number"),
    (TABLE.replace("-3,", "\n\ntbd,"), {}, "line 7, column 'size': 'tbd'.*`missing`"),
    (TABLE.replace("-3,", "-inf,"), {}, "line 5, column 'size': the value is infinity"),
    (TABLE.replace("Lima,no", "Lima,"), {}, "line 3, column 'label': the label is missing"),
    (TABLE.replace("Lima,no", "Lima,NA"), {}, "line 3.*may mean that it is missing"),
    (TABLE.replace("Lima,no", "Lima,No"), {}, "line 4.*'no' and 'No'"),
    (TABLE.replace("city", "size"), {}, "all called 'size'"),
    ("a;y\n1.234;x\n847;z\n", {}, "column 'a'.*`decimal`"),
    ("a,y\n1,1\n2,2\n3,5\n", {}, "`task`"),
    ("a,y\n1,0.5\n2,-999\n3,1\n", {"missing": [-999]}, "is -999.*missing"),
    (f"a,y\n1,{2**60}\n2,{2**60 + 1}\n", {}, "too many digits"),
    ("a,y\n" + "1,2.5\n1,1.5\n" * 6 + "12,24\n", {}, "line 14 is a total row"),
    ("a,y\n1,north\n2,south\n3,Total\n", {}, "total row: column 'y'"),
    ("a,y\n", {"label": "y"}, "no rows"),
    ("", {}, "is empty"),
]


@pytest.mark.parametrize(("text", "options", "message"), ERRORS, ids=[case[2] for case in ERRORS])
def test_invalid_file_raises(read_text, text, options, message):
    with pytest.raises(ValueError, match=message):
        read_text(text, **{"label": -1} | options)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a;y\n1,234;x\n2,345;z\n", {"decimal": ","}, 1.234),
        ("a;y\n1,234;x\n2,345;z\n", {"decimal": "."}, 1234),
        ("a,y\n01/02/1970,x\n03/04/1970,z\n", {"date_format": "%m/%d/%Y"}, 86400),
        ("a,y\n70/01/02,x\n70/01/03,z\n", {"date_format": "%y/%m/%d"}, 86400),
        ("a,y\n02JAN1970,x\n03JAN1970,z\n", {"date_format": "%d%b%Y"}, 86400),
        ("a,y\n19700102,x\n19700103,z\n", {"date_format": "%Y%m%d"}, 86400),
        ("a,y\n-999.0,x\n2,z\n", {"missing": [-999]}, np.nan),
        ("a,y\n0,0\n2,1\n", {"missing": [0]}, np.nan),
        ("a,y\n7,x\n7,z\n", {"categorical": ["a"]}, 0),
        ("a,y\nTotal,x\nEsso,z\nEsso,z\n", {"categorical": ["a"]}, -2),
    ],
)
def test_options_resolve_ambiguity(read_text, stream_text, text, options, expected):
    source = read_text(text, label="y", **options)
    assert_allclose(source.gather().x[0, 0], expected)
    decimal = options.get("decimal")
    assert_allclose(stream_text(text, source.schema, decimal=decimal)[0, 0], max(expected, -1))


@pytest.mark.parametrize(
    ("labels", "task", "classes"),
    [
        ("b a b", None, ["a", "b"]),
        ("TRUE false true", None, [False, True]),
        ("+1 -1 1.0", None, [-1, 1]),
        ("007 010 300", None, ["007", "010", "300"]),
        ("1 2 2.5", None, None),
        ("7 2 40", "classification", [2, 7, 40]),
        ("0 1 0", "regression", None),
    ],
)
def test_labels_determine_the_task(read_text, labels, task, classes):
    schema = read_text("a,y\n" + "".join(f"1,{label}\n" for label in labels.split()), label="y", task=task).schema
    assert schema.task == ("regression" if classes is None else "classification")
    assert repr(classes) == repr(None if schema.classes is None else schema.classes.tolist())


def test_total_row_in_test_data_raises(read_text):
    rows = "a,y\n" + "1,2.5e-12\n1,1.5e-12\n" * 6
    schema = read_text(rows, label="y", task="regression").schema
    with pytest.raises(ValueError, match="line 14 is a total row"):
        read_text(rows + "12,24e-12\n", schema=schema)


def test_types_are_inferred_from_all_rows(read_text):
    source = read_text("late,mixed,day,y\n" + ",1,01/02/1970,0\n" * 30000 + "red,a,13/01/1970,1\n" * 40000, label="y")
    assert [column.categories for column in source.schema.columns] == [("red",), ("1", "a"), ()]
    assert source.gather().x[[0, -1], 2].tolist() == [31 * 86400, 12 * 86400]
    assert source.class_counts.tolist() == [30000, 40000]
    with pytest.raises(ValueError, match="line 2, column 'a': 'pending' is not a date"):
        read_text("a,y\n" + "pending,0\n" * 30000 + "2020-01-01,1\n" * 40000, label="y")


def test_each_file_has_its_own_formats(write_file, stream_text):
    write_file("price;day;y\n1.234,5;13.01.1970;a\n", "parts/1.csv")
    write_file("price,day,y\n1.916,01/14/1970,b\n", "parts/2.csv")
    source = read_files("parts", ReadOptions(label="y"))
    assert source.gather().x.tolist() == [[1234.5, 12 * 86400], [1.916, 13 * 86400]]
    schema = read_files("parts/1.csv", ReadOptions(label="y")).schema
    assert stream_text("price,day\n1.916,01/14/1970\n", schema).tolist() == [[1.916, 13 * 86400]]
    assert stream_text("price;day\n1,916;01.02.1970\n", schema).tolist() == [[1.916, 31 * 86400]]
    with pytest.raises(ValueError, match="column 'price': the decimal mark"):
        stream_text("price;day\n1.916;01.02.1970\n", schema)


@pytest.mark.parametrize(("training", "other"), [("5 kg", "5 lb"), ("$5", "€5")])
def test_other_unit_than_in_training_raises(read_text, stream_text, training, other):
    schema = read_text(f"a,y\n{training},x\n{training},z\n", label="y").schema
    assert stream_text(f"a\n{training}\n7\n", schema).tolist() == [[5], [7]]
    with pytest.raises(ValueError, match=r"column 'a'.*unit"):
        stream_text(f"a\n{other}\n", schema)
    with pytest.raises(ValueError, match=r"column 'a'.*unit"):
        as_source(read_text(f"a,y\n{other},x\n", label="y"), task="classification", schema=schema)


@pytest.mark.parametrize("wide_name", ["0.csv", "2.csv"])
def test_column_of_only_some_parts_raises_unless_ignored(write_file, wide_name):
    write_file("a,y\n1,x\n", "parts/1.csv")
    write_file("a,discount,y\n1,2,z\n", f"parts/{wide_name}")
    with pytest.raises(ValueError, match="'discount'"):
        read_files("parts", ReadOptions(label="y"))
    schema = read_files("parts", ReadOptions(label="y", ignore="discount")).schema
    assert schema.excluded_columns == {"discount": "ignored on request"}
    with pytest.raises(ValueError, match="`ignore` typo"):
        read_files("parts", ReadOptions(label="y", ignore=("discount", "typo")))


def test_roles_and_their_description(read_text):
    source = read_text(",a,b,w,y,z\n0,1,2,-0.5,3,4\n1,5,6,2,7,8\n", label=("y", "z"), weight="w", ignore=["a"])
    rows = source.gather()
    assert (rows.x.tolist(), rows.y.tolist(), rows.w.tolist()) == ([[2], [6]], [[3, 4], [7, 8]], [-0.5, 2])
    roles = [column["role"] for column in describe(source)["columns"]]
    assert roles == ["ignored", "ignored", "feature", "weight", "label", "label"]
    assert source.schema.excluded_columns == {"": "row index or unnamed column", "a": "ignored on request"}
    assert "2 rows, 1 features, regression" in describe_text(source)


def test_further_files_match_by_name(read_text, stream_text):
    schema = read_text(TABLE, label="label").schema
    assert_array_equal(stream_text("ref,CITY,size\n7,Rome,1.5\n8,,\n", schema), [[1.5, -1], [np.nan, np.nan]])
    with pytest.raises(ValueError, match="lacks the column 'city'"):
        stream_text("size,town\n1,Oslo\n", schema)
    with pytest.raises(ValueError, match=r"line 3, column 'label'.*'maybe' is none of the classes"):
        read_text(TABLE.replace("Lima,no", "Lima,maybe"), schema=schema)


def test_files_without_names_match_by_position(read_text, stream_text):
    file_schema = read_text("1,10,20\n0,30,40\n", label=0).schema
    array_schema = as_source(np.eye(2), [0, 1], task="classification").schema
    for text, schema, options in [
        ("1,5,6\n", file_schema, {}),
        (",5,6\n", file_schema, {}),
        ("5,6\n", file_schema, {}),
        ("a,b\n5,6\n", array_schema, {}),
        ("5,6,1\n", array_schema, {"label": 2}),
    ]:
        assert stream_text(text, schema, **options).tolist() == [[5, 6]]
    assert read_text("5,6,1\n", schema=array_schema, label=-1).gather().y.tolist() == [1]
    with pytest.raises(ValueError, match="3 feature columns, and the model expects 2"):
        stream_text("5,6,1\n", array_schema)
