"""The networks for the paper's ten data sets, and the variants that are compared on them.

The widths, splits and input scales are this project's settings: the paper's supplement does not list them.
"""

from dataclasses import dataclass
from typing import Any

from dasknewton import presets
from dasknewton.solver import Diagonal, Kronecker, KroneckerFactors, LineSearch, Subsampled
from workflows.datasets import Catalog, Dataset


@dataclass(frozen=True)
class NetworkSettings:
    hidden_sizes: tuple[int, ...]
    split: tuple[int, ...]
    divisor: float = 1  # of the inputs
    init: str = "sparse"
    expected_accuracy: float | None = None  # the minimum for the proposed method after ITERATIONS iterations


ITERATIONS = 100
QUICK_DATASET = "small-digits"
NETWORKS = {
    "pendigits": NetworkSettings((300, 300), (1, 2, 2, 1), divisor=100, expected_accuracy=0.973),
    "usps": NetworkSettings((300, 300), (1, 1, 1, 1), expected_accuracy=0.948),
    "satimage": NetworkSettings((1000, 500), (1, 2, 2, 1), expected_accuracy=0.893),
    "poker": NetworkSettings((200,) * 3, (1, 1, 1, 1, 1), expected_accuracy=0.99),
    "letter": NetworkSettings((300,) * 4, (1, 2, 1, 1, 1, 1), expected_accuracy=0.96),
    "higgs": NetworkSettings((300, 300), (2, 2, 1, 1), init="dense"),
    "mnist": NetworkSettings((800, 800), (1, 1, 3, 1), divisor=255),
    "sensit": NetworkSettings((300, 300), (1, 2, 2, 1)),
    "sensorless": NetworkSettings((300,) * 3, (1, 2, 1, 2, 1)),
    "svhn": NetworkSettings((4000, 4000), (3, 2, 2, 1), divisor=255),
    QUICK_DATASET: NetworkSettings((16, 16), (1, 2, 2, 1), divisor=16),
}

PROPOSED = "sync-50"
#: What each Newton variant changes in `presets.PAPER`.
VARIANT_OVERRIDES: dict[str, dict[str, Any]] = {
    PROPOSED: {"method": Diagonal(sync=0.5)},
    "sync-25": {"method": Diagonal(sync=0.25)},
    "diagonal": {"method": Diagonal(sync=1.0)},
    "subsampled": {"method": Subsampled()},
    "no-damping": {"step": LineSearch(levenberg_marquardt=False)},
    "no-combination": {"step": LineSearch(combine=False)},
    "kronecker": {"method": "kronecker"},
    "kronecker-whole": {"method": Kronecker(KroneckerFactors(widest=1024)), "split": None},
    "kronecker-cg": {"method": Subsampled(preconditioner="kronecker", max_steps=5)},
}
KRONECKER_VARIANTS = ("kronecker", "kronecker-whole", "kronecker-cg")
KRONECKER_ITERATION_FACTOR = 2  # an iteration with little or no CG is far cheaper
VARIANTS = (*VARIANT_OVERRIDES, "sgd", "default")


def load_dataset(catalog: Catalog, name: str) -> Dataset:
    data, divisor = catalog.load(name), NETWORKS[name].divisor
    return data._replace(X=data.X / divisor, X_test=data.X_test / divisor)


def get_parameters(name: str, variant: str, iteration_count: int, seed: int) -> dict[str, Any]:
    """Return `NewtonClassifier`'s parameters. The default variant sets only the network, and not the budget."""
    network = NETWORKS[name]
    common: dict[str, Any] = {"hidden_layer_sizes": network.hidden_sizes, "feature_encoding": "standard"}
    common |= {"random_state": seed, "verbose": False}
    if variant == "default":
        return common
    iteration_count *= KRONECKER_ITERATION_FACTOR if variant in KRONECKER_VARIANTS else 1
    structure = {"split": network.split, "init": network.init, "max_iter": iteration_count}
    return {**presets.PAPER, **common, **structure, **VARIANT_OVERRIDES[variant]}
