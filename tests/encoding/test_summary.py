import numpy as np
import pytest
from encoding_helpers import read_blocks, summarize_blocks
from numpy.testing import assert_array_equal
from scipy import sparse

from dasknewton.data import Rows
from dasknewton.encoding import Summary
from dasknewton.encoding.summary import MAX_SAMPLE_ROWS


def test_samples_are_bounded_uniform_and_aligned_with_labels_and_weights():
    values = np.arange(120_000.0)
    schema, blocks = read_blocks(values[:, None], 2 * values, 1 + values)
    summary = summarize_blocks(schema, [*blocks, Rows(*(part[:0] for part in blocks[0]))])
    assert (summary.row_count, summary.low[0], summary.high[0]) == (120_000, 0, 119_999)
    assert 3000 < len(summary.sample_matrix()) <= 4096
    x, y, weights = summary.sample
    assert np.histogram(x, 8)[0] == pytest.approx(MAX_SAMPLE_ROWS / 8, rel=0.1)
    assert_array_equal(y, 2 * x)
    assert_array_equal(weights, 1 + x[:, 0])


@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
def test_ranges_are_exact(container):
    summary = summarize_blocks(*read_blocks(container([[2000, 0, np.nan, 0], [2024, -3, 5, 0]])))
    assert_array_equal(summary.low, [2000, -3, 5, 0])
    assert_array_equal(summary.high, [2024, 0, 5, 0])
    assert_array_equal(summary.has_missing, [False, False, True, False])


def test_infinity_is_rejected():
    schema, _ = read_blocks(np.eye(2))
    with pytest.raises(ValueError, match="infinity in column 1"):
        Summary.from_rows(schema, Rows(np.array([[0, -np.inf]])), 0, 1)
