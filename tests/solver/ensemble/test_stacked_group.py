import numpy as np
import pytest
from numpy.testing import assert_array_equal
from problems import create_ensemble, get_theta, make_waves

from dasknewton import NewtonRegressor, data
from dasknewton.encoding import Summary
from dasknewton.solver.encoders import create_folds


@pytest.mark.parametrize("split", [None, (1, 2, 1)], ids=["stacked", "single networks"])
def test_member_does_not_train_on_its_validation_fold(split):
    """Permuting the targets of one fold keeps their mean, which is exact for integers."""
    X, y = make_waves(256)
    y = np.round(8 * y)
    source = data.as_source(X, y, task="regression")
    rows = source.gather()
    fold_indices = create_folds(source, Summary.from_rows(source.schema, rows, 0, 1)).assign(rows, 0)
    permuted_y = y.copy()
    permuted_y[fold_indices == 0] = y[fold_indices == 0][::-1]

    # With C, the folds set no penalty. With validation rows, they select no weights.
    estimator = create_ensemble(NewtonRegressor, hidden_layer_sizes=(8,), split=split, n_estimators=4, C=100.0)
    estimator.set_params(scale=False, max_iter=8 if split else 1)  # Stacked members share a damping from step 2 on.
    original, permuted = (estimator.fit(X, target, X_val=X, y_val=y).estimators_ for target in (y, permuted_y))
    is_unchanged = [np.array_equal(get_theta(first), get_theta(second)) for first, second in zip(original, permuted)]
    assert_array_equal(is_unchanged, [member.model_.members[0].fold_index == 0 for member in original])
    assert any(is_unchanged)
