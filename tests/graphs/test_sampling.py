import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dasknewton.graphs.sampling import Cursor, ShuffleBuffer, assign_blocks, take_tile


def create_buffer(row_count):
    x, y = np.arange(row_count)[:, None], np.zeros((row_count, 1))
    return ShuffleBuffer(x, y, np.ones(row_count), np.zeros(row_count, np.int8))


@given(st.integers(1, 200), st.integers(1, 40), st.integers(0, 9))
def test_each_row_occurs_once_per_epoch(row_count, tile_row_count, seed):
    tiles = [
        take_tile(1, Cursor(position, 1.0, seed), create_buffer(row_count), tile_row_count, reader_index, 2)
        for position in range(row_count // tile_row_count + 1)
        for reader_index in (0, 1)
    ]
    indices = np.concatenate([tile.x[:, 0] for tile in tiles])
    assert sorted(indices[:row_count]) == sorted(indices[row_count : 2 * row_count]) == list(range(row_count))


def test_random_signs_are_uncorrelated():
    signs = take_tile(3, Cursor(0, 1.0, 5, with_signs=True), create_buffer(4000), 4000, 0, 1).signs
    assert set(signs.flat) == {-1, 1}
    assert_allclose(signs.T @ signs / 4000, np.eye(3), atol=0.06)


@given(st.integers(2, 9), st.integers(1, 8), st.integers(0, 100))
def test_every_window_spans_whole_source(window_count, buffer_count, extra_block_count):
    block_count = window_count * buffer_count + extra_block_count
    windows = assign_blocks(range(block_count), window_count, buffer_count, seed=1)
    assert sorted(index for window in windows for buffer in window for index in buffer) == list(range(block_count))
    for window in windows:
        assert all(window)
        range_indices = {index // window_count for buffer in window for index in buffer}
        assert range_indices >= set(range(block_count // window_count))
