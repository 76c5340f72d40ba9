from collections import Counter

import pytest
from problems import create_ensemble, make_rings

from dasknewton import plan
from dasknewton.runtime import Runtime

X, y = make_rings(400)


def test_plan_from_data_describes_fitted_members():
    fitted, planned = create_ensemble(n_estimators=6).fit(X, y), plan(X, y, n_estimators=6, max_iter=16, workers=2)
    grids = [member.grid for member in fitted.model_.members]
    assert planned.members == Counter(map(str, grids)) and planned.weights == sum(grid.weight_count for grid in grids)
    assert (planned.iterations, planned.batch) == (fitted.n_iter_, fitted.history_[0]["rows"])
    assert planned.busy_workers == 2 and "ensemble" in str(planned)


def test_plan_from_shape_approximates_plan_from_data():
    from_shape, from_data = plan((400, 4, 3), workers=2), plan(X, y, workers=2)
    assert sum(from_shape.members.values()) == sum(from_data.members.values()) > 1
    assert from_shape.iterations == from_data.iterations
    assert 1 / 3 < from_shape.weights / from_data.weights < 3
    assert plan((10**8, 28, 2)).members is None


def test_memory_error_names_member_count(monkeypatch):
    monkeypatch.setattr(Runtime, "get_available_memory", lambda _: [1000])
    with pytest.raises(MemoryError, match="n_estimators"):
        create_ensemble().fit(X, y)
