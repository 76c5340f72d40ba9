"""Direction solvers, step rules, and the training loop that pairs any solver with any rule."""

from dasknewton.kernels.kronecker import KroneckerFactors, Preconditioner
from dasknewton.kernels.losses import Loss
from dasknewton.solver.diagonal import Diagonal
from dasknewton.solver.kronecker import Kronecker
from dasknewton.solver.line_search import LineSearch
from dasknewton.solver.subsampled import Subsampled
from dasknewton.solver.trust_region import TrustRegion

__all__ = [
    "Diagonal",
    "Kronecker",
    "KroneckerFactors",
    "LineSearch",
    "Loss",
    "Preconditioner",
    "Subsampled",
    "TrustRegion",
]
