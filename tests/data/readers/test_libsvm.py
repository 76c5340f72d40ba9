import pytest
from scipy import sparse

from dasknewton.data import read_files, stream


def test_model_keeps_index_base_and_width(write_file):
    source = read_files(write_file("# a comment\n+1 1:0.5 3:2 # note\n-1\n\n-1 qid:4 2:7\n", "train"))
    assert source.gather().x.tolist() == [[0.5, 0, 2], [0, 0, 0], [0, 7, 0]]
    assert source.schema.classes.tolist() == [-1, 1]
    for text, expected in [("1 2:4\n", [0, 4, 0]), ("1 3:1 9:5\n", [0, 0, 1]), ("1\n", [0, 0, 0])]:
        assert read_files(write_file(text, "test"), schema=source.schema).gather().x.tolist() == [expected]
        assert [batch.x.tolist() for batch in stream("test", source.schema)] == [[expected]]
    with pytest.raises(ValueError, match=r"line 2: index 0 occurs.*`zero_based`"):
        read_files(write_file("1 1:1\n1 0:1\n", "test"), schema=source.schema)
    zero_based_schema = read_files(write_file("1 0:1 2:3\n0 1:1\n", "train")).schema
    assert read_files(write_file("1 1:4\n", "test"), schema=zero_based_schema).gather().x.tolist() == [[0, 4, 0]]


@pytest.mark.parametrize("line", ["1 2:x", "1 3:1 2:1", "1 2:inf", "nan 1:1", "1 99999999999:1", "1 20000000:1"])
def test_invalid_line_is_reported_by_number(write_file, line):
    with pytest.raises(ValueError, match="train, line 38: "):
        read_files(write_file("1 1:1\n" * 36 + f"\n{line}\n" + "0 1:2\n" * 9, "train"))


def test_wide_file_stays_sparse(write_file):
    x = read_files(write_file("1 1:2 5000:3\n0 7:1\n", "train")).gather().x
    assert sparse.issparse(x) and (x.shape, x.indices.tolist()) == ((2, 5000), [0, 4999, 6])
