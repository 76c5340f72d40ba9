import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dasknewton.data import Rows
from dasknewton.data.storage.spill import SpillBuffer

NORMAL = np.random.default_rng(0).normal(size=500)


@pytest.mark.parametrize("batch_count", [1, 3, 100])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [(NORMAL, np.float32), (1e6 + NORMAL, np.float64), (np.r_[NORMAL, 2**24 + 1], np.float64)],
    ids=["ordinary", "large offset", "large integer last"],
)
def test_precision_is_chosen_over_all_batches(tmp_path, values, dtype, batch_count):
    spill = SpillBuffer(str(tmp_path))
    for batch in np.array_split(values[:, None], batch_count):
        spill.add_rows(Rows(batch))
    assert_array_equal(np.concatenate([rows.x[:, 0] for rows in spill.drain_rows()]), values.astype(dtype), strict=True)
    assert not list(tmp_path.iterdir())
