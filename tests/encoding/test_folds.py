import numpy as np
import pandas as pd
import pytest
from encoding_helpers import read_blocks, summarize_blocks
from numpy.testing import assert_array_equal
from scipy import sparse

from dasknewton.encoding import NO_FOLD, Folds


def assign_folds(X, y, fold_count=10, seed=0, sample_weight=None):
    schema, blocks = read_blocks(X, y, sample_weight)
    folds = Folds.from_summary(schema, summarize_blocks(schema, blocks), fold_count, seed)
    return np.concatenate([folds.assign(rows, index) for index, rows in enumerate(blocks)])


def count_fold_sizes(fold_indices):
    return np.bincount(fold_indices, minlength=10)


@pytest.mark.parametrize("class_sizes", [(2, 3, 4), (93, 7, 15), (19_001, 997, 2)])
@pytest.mark.parametrize("level_count", [1, 2, 30, 10**7])
def test_folds_are_stratified_and_balanced_for_any_number_of_distinct_rows(class_sizes, level_count):
    rng = np.random.default_rng(0)
    y = rng.permutation(np.repeat([0, 1, 2], class_sizes))
    fold_indices = assign_folds((rng.permutation(len(y)) % level_count)[:, None] * 1.0, y)
    assert fold_indices.dtype == np.int8 and np.ptp(count_fold_sizes(fold_indices)) <= 1
    for label in range(3):
        assert np.ptp(count_fold_sizes(fold_indices[y == label])) <= 1


def test_folds_are_balanced_when_rows_exceed_the_sample():
    rng = np.random.default_rng(0)
    y = np.append(rng.random(99_999) < 0.1, 2)
    fold_indices = assign_folds(rng.normal(size=(100_000, 2)), y)
    assert fold_indices[-1] == NO_FOLD
    assert count_fold_sizes(fold_indices[y == 0]) == pytest.approx(9000, rel=0.04)
    assert count_fold_sizes(fold_indices[y == 1]) == pytest.approx(1000, rel=0.12)


@pytest.mark.parametrize("copy_count", [20, 200])
@pytest.mark.parametrize("is_discrete", [False, True])
def test_copies_of_a_row_share_a_fold_despite_identifiers(copy_count, is_discrete):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 3, (300, 20)) if is_discrete else rng.normal(size=(300, 3))
    indices = rng.permutation(np.repeat(np.arange(300), copy_count))
    table = pd.DataFrame(X[indices]).add_prefix("x").assign(id=[f"row {index}" for index in range(len(indices))])
    fold_indices = assign_folds(table, indices % 2)
    assert len(set(zip(indices, fold_indices))) == 300
    assert count_fold_sizes(fold_indices).min() > 15 * copy_count


@pytest.mark.parametrize("is_noisy", [False, True])
def test_rows_that_are_equal_by_chance_are_spread(is_noisy):
    rng = np.random.default_rng(0)
    shops = rng.integers(0, 100, 5000)
    # Labels that differ identify separate observations even if the columns are correlated.
    X, y = (np.c_[shops, shops // 2], rng.random(5000)) if is_noisy else (shops[:, None], shops % 2)
    assert len(set(zip(shops, assign_folds(X * 1.0, y)))) > 950


def test_occasional_duplicates_share_a_fold_even_if_their_targets_differ():
    rng = np.random.default_rng(0)
    fold_indices = assign_folds(rng.normal(size=(900, 3))[np.arange(1000) % 900], rng.normal(size=1000))
    assert_array_equal(fold_indices[900:], fold_indices[:100])


def test_frequent_row_is_spread_while_other_copies_stay_together():
    X = np.r_[np.zeros((500, 9)), np.random.default_rng(0).normal(size=(250, 9)).repeat(2, axis=0)]
    fold_indices = assign_folds(X, X[:, 0] > 0)
    assert count_fold_sizes(fold_indices[:500]).min() > 30
    assert_array_equal(fold_indices[500::2], fold_indices[501::2])


@pytest.mark.parametrize("copy_count", [1, 3])
def test_class_with_one_distinct_row_is_never_held_out(copy_count):
    indices = np.r_[np.arange(100), np.full(copy_count, 100)]
    y = np.where(indices == 100, 2, indices % 2)
    assert_array_equal(assign_folds(np.random.default_rng(0).normal(size=(101, 3))[indices], y) == NO_FOLD, y == 2)


def test_rows_of_weight_zero_do_not_affect_the_balance():
    weights = (np.arange(1000) % 4 == 0) * 1.0
    fold_indices = assign_folds(np.zeros((1000, 1)), np.arange(1000.0), sample_weight=weights)
    assert_array_equal(count_fold_sizes(fold_indices[weights > 0]), 25)


def test_folds_depend_on_the_seed_but_not_on_row_order_or_container():
    rng = np.random.default_rng(0)
    X, y, order = rng.normal(size=(500, 20)).clip(0), rng.integers(0, 2, 500), rng.permutation(500)
    expected = assign_folds(X, y)
    assert_array_equal(assign_folds(sparse.csr_matrix(X[order].astype(np.float32)), y[order]), expected[order])
    assert np.mean(assign_folds(X, y, seed=1) == expected) < 0.2


def test_fold_count_is_checked():
    with pytest.raises(ValueError, match="fold_count must be between 1 and 127, got 128"):
        assign_folds(np.eye(4), [0, 1, 0, 1], fold_count=128)
