"""The loss and the score on validation rows."""

from functools import partial
from typing import Any

import numpy as np

from dasknewton.data import Schema
from dasknewton.graphs import passes
from dasknewton.graphs.ops import Array, Ops, Vector
from dasknewton.graphs.sampling import BatchSpec
from dasknewton.kernels import scores
from dasknewton.kernels.losses import LINKS, Loss
from dasknewton.kernels.tiles import Tile
from dasknewton.runtime import Executor, compile_function
from dasknewton.solver.loader import DataLoader
from dasknewton.solver.state import Record


def get_score_name(schema: Schema) -> str:
    return "R2" if schema.classes is None else "AUC" if len(schema.classes) == 2 else "accuracy"


def score_outputs(loss: Loss, score_name: str, outputs: np.ndarray, y: np.ndarray, w: np.ndarray) -> Record:
    """Return Σ w ξ and the score. `outputs` and `y` have the shape (rows, outputs), and `w` (rows,)."""
    if not w.sum():  # such as an empty fold
        score = np.nan
    elif score_name == "AUC":
        score = scores.compute_auc(y[:, -1] > 0, outputs[:, -1] - (outputs[:, 0] if outputs.shape[1] == 2 else 0), w)
    elif score_name == "accuracy":
        score = scores.compute_accuracy(y.argmax(axis=1), outputs.argmax(axis=1), w)
    else:
        score = scores.compute_r2(y, LINKS[getattr(loss, "link", "identity")](outputs), w)
    return {"validation_loss": float(w @ loss.value(outputs, y)), "validation_score": score}


def submit_validation(executor: Executor, loader: DataLoader, weights: Vector, score_name: str) -> Array:
    """Return a handle to the result of `score_outputs` on all rows of `loader`."""
    result = None
    for batch, is_last in loader.iterate_all_rows():
        result = _validate_batch(executor, weights, batch, result, is_last, score_name=score_name)
    return result


@compile_function
def _validate_batch(
    ops: Ops, weights: Vector, batch: BatchSpec, earlier_tiles: Array, is_last: bool, *, score_name: str
) -> Array:
    """Return the outputs of all tiles so far, or after the last batch their score."""
    outputs = ops.map_tiles("validate", _compute_labelled_outputs, ops.load_tiles(batch), weights)
    tiles = ops.collect_tiles("validate", _append_tiles, outputs, *([] if earlier_tiles is None else [earlier_tiles]))
    return (
        ops.apply_scalar("validate", partial(_score_tiles, ops.network.loss, score_name), tiles) if is_last else tiles
    )


def _compute_labelled_outputs(ops: Ops, tile: Array, weights: Vector) -> Array:
    outputs = passes.compute_outputs(ops, tile, weights)
    return ops.apply_kernel("validate", _attach_labels, "r", (outputs, "r"), (tile, "r"))


def _attach_labels(outputs: np.ndarray, tile: Tile) -> tuple[np.ndarray, ...]:
    return outputs.T, tile.y, tile.w


def _append_tiles(tiles: list[Any], earlier_tiles: Any = ()) -> list[Any]:
    return [*earlier_tiles, *tiles]


def _score_tiles(loss: Loss, score_name: str, tiles: list[tuple[np.ndarray, ...]]) -> Record:
    return score_outputs(loss, score_name, *(np.concatenate(field, dtype=np.float64) for field in zip(*tiles)))
