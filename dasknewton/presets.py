"""Settings to unpack into an estimator: `NewtonClassifier(**presets.PAPER, hidden_layer_sizes=(300, 300))`."""

from typing import Any

from dasknewton.solver import Diagonal

# The paper's proposed method on its model and objective. With the line search, C is the number of rows.
PAPER: dict[str, Any] = {
    "method": Diagonal(sync=0.5),
    "step": "line_search",
    "init": "sparse",
    "activation": "sigmoid",
    "loss": "squared_error",
    "scale": False,
    "validation_fraction": 0.0,
}
