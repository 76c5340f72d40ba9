import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dasknewton.kernels.activations import ACTIVATIONS


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_is_finite_for_extreme_inputs_and_does_not_modify_them(name):
    inputs = np.float32([[-1e30, -100, 100, 1e30]])
    s, z = inputs.copy(), np.empty_like(inputs)
    derivative = ACTIVATIONS[name].write_values(s, z, True)
    assert_allclose(derivative, [[0, 0, 1, 1]] if name in ("relu", "silu") else 0)
    assert np.isfinite(z).all()
    assert_array_equal(s, inputs)
