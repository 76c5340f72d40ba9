"""C from MacKay's evidence: 1/C = γ / (l ‖θ‖²), where γ counts the weights that the data determine.

γ = Σ e / (e + 1/C) over the eigenvalues e of the Gauss-Newton matrix, approximated by those of the Kronecker factors.
"""

import numpy as np

from dasknewton.graphs.ops import Array, Ops, Vector
from dasknewton.graphs.sampling import BatchSpec
from dasknewton.kernels import sums
from dasknewton.kernels.dense import Scalar
from dasknewton.kernels.kronecker import KroneckerFactors
from dasknewton.kernels.spectrum import PRODUCT_EIGENVALUES, count_eigenvalues
from dasknewton.runtime import compile_function
from dasknewton.solver.kronecker import compute_factors
from dasknewton.solver.state import Baseline, run_forward_pass

_EPOCHS_TO_MEMORIZE = 35
_MIN_PENALTY, _MAX_PENALTY = 1e-3, 1e3  # of l / C


@compile_function
def compute_spectrum(ops: Ops, input_factors: Vector, output_factors: Vector) -> Array:
    """Return the histogram of the eigenvalues of all partitions' A ⊗ Γ, over `PRODUCT_EIGENVALUES`."""
    histograms = []
    with ops.fuse_tasks("evidence", "network"):
        for m in ops.grid.matrix_indices:
            a = ops.apply_kernel("evidence", count_eigenvalues, "i", (input_factors[m], "i"), m=m)
            gamma = ops.apply_kernel("evidence", count_eigenvalues, "o", (output_factors[m], "o"), m=m)
            histograms.append(ops.apply_kernel("evidence", np.convolve, "", (a, "i"), (gamma, "o"), m=m))
        return ops.apply_scalar("evidence", sums.sum_terms, *histograms)


@compile_function
def sample_spectrum(ops: Ops, weights: Vector, sample: BatchSpec) -> Array:
    """Like `compute_spectrum`, from the factors of `sample` alone, for a solver that keeps none."""
    with ops.fuse_tasks("factors", "remote"):
        factors = compute_factors(ops, KroneckerFactors(), weights, run_forward_pass(ops, weights, sample))
        return compute_spectrum(ops, *factors)


def update_l2_penalty(
    l2_penalty: Scalar,
    spectrum: np.ndarray,
    weight_square: Scalar,
    loss: Scalar,
    row_count: float,
    epoch_count: float,
    baseline: Baseline,
) -> Scalar:
    """Return 1/C, moved part of the way to its fixed point.

    The evidence is tempered by the remaining noise: in regression the residual variance, and in classification the
    loss divided by the baseline loss. Both are corrected for what γ weights memorise over many epochs.
    """
    row_count /= baseline.dispersion
    gamma = spectrum @ (PRODUCT_EIGENVALUES / (PRODUCT_EIGENVALUES + l2_penalty))
    memorized_loss, loss = min(epoch_count / _EPOCHS_TO_MEMORIZE, 1) * gamma / row_count, np.maximum(loss, 0.0)
    if baseline.is_regression:
        noise = 2.5 * np.minimum(loss / np.maximum(1 - memorized_loss, 0.25), baseline.loss)
    else:
        noise = 1.7 * np.float_power(np.minimum((loss + memorized_loss) / baseline.loss, 1.0), 1.8)
    fixed_point = (
        np.minimum(np.maximum(noise * gamma / (weight_square + 1e-30), _MIN_PENALTY), _MAX_PENALTY) * baseline.scale
    )
    return np.float_power(l2_penalty, 0.8) * np.float_power(fixed_point / (row_count * min(epoch_count, 1)), 0.2)
