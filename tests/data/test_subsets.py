import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from dasknewton.data import as_source, draw, slice_rows


def build_indexed_source(y):
    """Return a source of 64-row blocks whose first feature is the row index."""
    X = np.zeros((len(y), 2100), np.float32)
    X[:, 0] = np.arange(len(y))
    return as_source(X, y, task="classification")


def get_row_indices(source):
    rows = source.gather()
    assert_array_equal(np.bincount(rows.y, minlength=len(source.class_counts)), source.class_counts)
    assert source.sizes == tuple(len(block.y) for block in source.read_all())
    return rows.x[:, 0].astype(int).tolist()


@given(st.lists(st.integers(1, 120), min_size=2, max_size=4), st.floats(0, 1), st.integers(0, 2**32))
def test_nested_samples_partition_the_rows(class_counts, fraction, seed):
    source = build_indexed_source(np.repeat(np.arange(len(class_counts)), class_counts))
    remaining, test = draw(source, int(fraction * source.n_rows), seed)
    train, validation = draw(remaining, remaining.n_rows // 5, seed)
    assert test.n_rows == min(int(fraction * source.n_rows), source.n_rows - len(class_counts))
    assert train.class_counts.min() >= 1
    indices = [index for part in (train, validation, test) for index in get_row_indices(part)]
    assert sorted(indices) == list(range(source.n_rows))


def test_sample_is_seeded_and_stratified_by_class_and_block():
    source = build_indexed_source(np.repeat([0, 1], [512, 128]))
    sample, repeated, reseeded = (draw(source, 160, seed)[1] for seed in (0, 0, 1))
    assert (sample.class_counts.tolist(), sample.sizes) == ([128, 32], (16,) * 10)
    assert sample.name == "a 25% sample of the given rows"
    assert get_row_indices(sample) == get_row_indices(repeated) != get_row_indices(reseeded)


@given(st.integers(0, 149), st.integers(1, 150))
def test_slice_rows_takes_a_range_of_the_selected_rows(start, length):
    remaining, stop = draw(build_indexed_source(np.arange(200) % 3), 50, 0)[0], min(start + length, 150)
    assert get_row_indices(slice_rows(remaining, start, stop)) == get_row_indices(remaining)[start:stop]
