import numpy as np
from numpy.testing import assert_allclose

from dasknewton.kernels.spectrum import PRODUCT_EIGENVALUES, count_eigenvalues


def test_convolved_histograms_give_eigenvalues_of_kronecker_product():
    counts = np.convolve(count_eigenvalues([np.diag([1.0, 100.0])]), count_eigenvalues([np.diag([0.01, 0.0, 3.0])]))
    assert_allclose(np.repeat(PRODUCT_EIGENVALUES, counts.astype(int)), [0.01, 1, 3, 300], rtol=0.3)
