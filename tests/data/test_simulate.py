import gzip
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dasknewton.data.simulate import _format_scientific, collision_source, collisions, write_csv

FINITE = st.floats(width=32, allow_nan=False, allow_infinity=False)


def test_a_row_depends_on_seed_and_index_alone():
    x, y = collisions(9000, seed=1)
    assert (x.shape, x.dtype) == ((9000, 28), np.float32)
    np.testing.assert_array_equal(collisions(8500, seed=1)[0], x[:8500])
    assert not np.array_equal(collisions(10, seed=2)[0], x[:10])
    source = collision_source(9000, seed=1)
    np.testing.assert_array_equal(source.gather().x, x)
    np.testing.assert_array_equal(source.class_counts, np.bincount(y))
    with pytest.raises(ValueError, match="n_rows"):
        collisions(0)


def test_derived_masses_separate_the_classes():
    x, y = collisions(30_000)
    assert np.isfinite(x).all()
    assert y.mean() == pytest.approx(0.53, abs=0.01)
    assert (np.diff(x[:, 5:21:4] * [110, 75, 55, 40]) <= 1e-3).all()  # jets come hardest first
    two_tags = (x[:, 8:21:4].sum(axis=1) == 4) & (y == 1)
    assert np.median(150 * x[two_tags, 25]) == pytest.approx(125, rel=0.05)  # the light Higgs boson
    assert np.median(500 * x[y == 1, 27]) == pytest.approx(425, rel=0.1)  # the heavy one


@given(arrays(np.float32, (3, 4), elements=FINITE))
def test_scientific_format_matches_uci_and_round_trips(table):
    cells = [line.split(",") for line in _format_scientific(table).decode().splitlines()]
    assert all(re.fullmatch(r"-?\d\.\d{18}e[+-]\d\d", cell) for line in cells for cell in line)
    np.testing.assert_array_equal(np.array(cells, float).astype(np.float32), table)


@pytest.mark.parametrize("by_label", [False, True])
def test_write_csv_writes_the_simulated_rows(tmp_path, by_label):
    write_csv(tmp_path / "c.csv.gz", 8300, seed=3, sort_by_label=by_label)
    x, y = collisions(8300, seed=3)
    order = np.argsort(y, kind="stable") if by_label else slice(None)
    with gzip.open(tmp_path / "c.csv.gz") as file:
        np.testing.assert_array_equal(np.loadtxt(file, np.float32, delimiter=","), np.column_stack([y, x])[order])
