import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dasknewton.kernels.kronecker import KroneckerFactors


@given(st.integers(1, 150), st.integers(1, 4))
def test_apply_inverts_damped_kronecker_product(input_count, output_count):
    rng, factors = np.random.default_rng(input_count), KroneckerFactors()
    z, delta, g = map(rng.standard_normal, ((input_count, 20), (output_count, 20), (input_count, output_count)))
    solution = factors.apply(factors.prepare(factors.summarize(z), factors.summarize(delta), 0.3, 0.0), g)
    A, gamma = z @ z.T, delta @ delta.T
    pi = np.sqrt(A.trace() / input_count / (gamma.trace() / output_count))
    matrix = np.kron(A + pi * 0.3**0.5 * np.eye(input_count), gamma + 0.3**0.5 / pi * np.eye(output_count))
    assert_allclose(matrix @ solution.ravel(), g.ravel(), atol=1e-8)
