import numpy as np
import pandas as pd
import pytest
from problems import create_ensemble

from dasknewton.solver.ensemble.blending import allocate_groups, fit_type_weights


def test_type_weights_approach_inverse_error_variances():
    rng = np.random.default_rng(0)
    y = rng.standard_normal((20_000, 1))
    outputs = y + np.array([1, 2, 2])[:, None, None] * rng.standard_normal((3, *y.shape))

    def compute_negative_log_likelihood(weights):
        return len(y) / 2 * np.log(np.mean((np.tensordot(weights, outputs, 1) - y) ** 2))

    weights = fit_type_weights(compute_negative_log_likelihood, 3)
    assert weights == pytest.approx([4 / 6, 1 / 6, 1 / 6], abs=0.02)


def test_new_groups_move_counts_towards_weights():
    assert sorted(allocate_groups(np.array([0.6, 0.4, 0.0]), np.array([1, 1, 0]), 3)) == [0, 0, 1]


def test_out_of_fold_score_of_random_labels_is_chance():
    """A level's one-hot input and its target mean would reveal any label that is in the training rows' means."""
    rng = np.random.default_rng(0)
    table = {"code": [f"code {index}" for index in rng.integers(200, size=1600)], "noise": rng.random(1600)}
    fitted = create_ensemble(max_iter=40).fit(pd.DataFrame(table), rng.random(1600) < 0.5)
    assert fitted.oof_score_ == pytest.approx(0.5, abs=0.1)
