"""From settings and statistics to what training needs: the preprocessing, the network and its initial weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from dasknewton import data
from dasknewton.data import Schema, Source
from dasknewton.encoding import Encoder, Preprocessor, Summary, prune_schema
from dasknewton.graphs.grid import Grid, Network
from dasknewton.graphs.sampling import derive_seed
from dasknewton.model import Member, Model
from dasknewton.model.weights import unflatten_matrices
from dasknewton.solver.baseline import fit_constant_model
from dasknewton.solver.initialization import WeightInitializer
from dasknewton.solver.settings import Settings
from dasknewton.solver.state import Baseline, Schedule
from dasknewton.solver.statistics import LabelledSource, TargetStatistics

_MIN_ROWS_FOR_VALIDATION = 50_000
_VALIDATION_FRACTION, _MAX_VALIDATION_ROWS = 0.02, 20_000
_MIN_ROWS_PER_WEIGHT_FOR_SILU = 2


@dataclass(frozen=True)
class NetworkProblem:
    """One network to train. Without an `initializer`, `model` holds its initial weights."""

    settings: Settings
    seed: int
    training: LabelledSource
    validation: LabelledSource | None
    network: Network
    model: Model
    initializer: Callable[[int, int, int], np.ndarray] | None
    schedule: Schedule
    baseline: Baseline


def split_validation(settings: Settings, source: Source, seed: int) -> tuple[Source, Source | None]:
    """By default only large data sets give up rows for validation, since the evidence chooses C without any."""
    row_count, fraction = source.n_rows, settings.validation_fraction
    if fraction is not None:
        count = max(round(fraction * row_count), 1) if fraction else 0
    else:
        count = min(round(_VALIDATION_FRACTION * row_count), _MAX_VALIDATION_ROWS) * (
            row_count >= _MIN_ROWS_FOR_VALIDATION
        )
    training, validation = data.draw(source, count, derive_seed(seed, 5)) if count else (source, None)
    return (training, validation) if validation is not None and validation.n_rows else (source, None)


def build_grid(
    settings: Settings, schema: Schema, input_count: int, hidden_layer_sizes: tuple[int, ...], is_sparse: bool
) -> Grid:
    widths = input_count, *hidden_layer_sizes, settings.resolve_loss(schema).output_count
    return Grid.from_widths(widths, settings.split, is_sparse)


def build_problem(
    settings: Settings,
    training: LabelledSource,
    summary: Summary,
    encoder: Encoder,
    validation: LabelledSource | None,
    seed: int,
    warm_start: Model | None,
) -> NetworkProblem:
    """With `warm_start`, training continues from that model's weights, with its encoder and target scaling."""
    schema, targets = training.source.schema, training.targets
    loss, link, _ = settings.resolve_loss(schema)
    preprocessor = build_preprocessor(settings, schema, targets, encoder, warm_start)
    if warm_start:
        preprocessor = replace(preprocessor, target_transform=warm_start.preprocessor.target_transform)
    grid = build_grid(settings, schema, encoder.width, settings.single_layer_sizes, encoder.sparse)
    activation = settings.activation
    if activation == "auto":
        has_many_rows = targets.row_count >= _MIN_ROWS_PER_WEIGHT_FOR_SILU * grid.weight_count
        activation = warm_start.members[0].activation if warm_start else "silu" if has_many_rows else "relu"
    member, initializer = Member(preprocessor, grid, activation, []), None
    output_bias, baseline = fit_constant_model(settings, preprocessor, targets, schema)
    if warm_start or not isinstance(settings.init, str):
        transform = warm_start.preprocessor.target_transform if warm_start else None
        member = replace(member, preprocessor=replace(preprocessor, target_transform=transform))
        weights = _parse_initial_weights(warm_start.members[0] if warm_start else settings.init, grid, settings.dtype)
        member = replace(member, weights=weights)
    else:
        input_square = compute_mean_input_square(encoder, summary)
        initializer = WeightInitializer(
            settings.init, grid, settings.dtype, seed, input_square, output_bias, activation
        )
    model = Model(prune_schema(schema, [encoder]), (member,), settings.loss_name, link)
    schedule = settings.step.plan_schedule(grid, targets.row_count, settings.max_iter, settings.max_epochs)
    network = Network(grid, activation, loss)
    return NetworkProblem(settings, seed, training, validation, network, model, initializer, schedule, baseline)


def build_preprocessor(
    settings: Settings, schema: Schema, targets: TargetStatistics, encoder: Encoder, warm_start: Model | None
) -> Preprocessor:
    shift, scale = np.zeros(1), np.ones(1)
    if schema.classes is None:
        shift, scale = targets.compute_scaling(settings.resolve_loss(schema).loss, settings.scale)
    if warm_start:
        shift, scale = warm_start.preprocessor.target_shift, warm_start.preprocessor.target_scale
    return Preprocessor(
        encoder, settings.dtype, shift, scale, _resolve_class_weights(settings.class_weight, schema, targets)
    )


def compute_mean_input_square(encoder: Encoder, summary: Summary) -> float:
    """Return the mean of ‖x‖² over a sample of encoded rows."""
    x = encoder.transform(summary.sample_matrix()[:256], np.float64)
    return float(np.square(x.data if sparse.issparse(x) else x).sum()) / max(x.shape[0], 1)


def _resolve_class_weights(class_weight: Any, schema: Schema, targets: TargetStatistics) -> np.ndarray | None:
    if class_weight is None or schema.classes is None:
        return None
    if class_weight == "balanced":
        sums = targets.weight_sums
        return np.divide(sums.mean(), sums, out=np.zeros(len(sums)), where=sums > 0)
    classes = schema.classes.tolist()
    # A key for an absent class is expected in a cross-validation fold, but is a typo if a class has no weight.
    if (unknown := class_weight.keys() - set(classes)) and not class_weight.keys() >= set(classes):
        raise ValueError(f"the keys of class_weight must be among the classes {classes}, got {list(unknown)}")
    weights = np.array([class_weight.get(label, 1.0) for label in classes], np.float64)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError(f"class_weight must hold finite weights >= 0, got {class_weight!r}")
    return weights


def _parse_initial_weights(provided: Any, grid: Grid, dtype: np.dtype) -> Any:
    """Return weights for `grid` from a member, a flat θ, or a pair (coefs, intercepts)."""
    if isinstance(provided, Member):
        if provided.grid == grid and provided.preprocessor.dtype == dtype and not isinstance(provided.weights, list):
            return provided.weights
        provided = tuple(zip(*provided.read_layers()))
    if isinstance(provided, list | tuple) and len(provided) == 2 and np.iterable(provided[0]):
        shapes = [(np.shape(w), np.shape(b)) for w, b in zip(*provided)]
        expected = [(grid.widths[m : m + 2], grid.widths[m + 1 : m + 2]) for m in grid.matrix_indices]
        if shapes != expected:
            raise ValueError(f"this network needs initial weights of the shapes {expected}, got {shapes}")
        matrices = [np.vstack([np.asarray(b), np.asarray(w)]).astype(dtype, order="C") for w, b in zip(*provided)]
    else:
        matrices = unflatten_matrices(grid, provided, dtype)
    if not all(np.isfinite(matrix).all() for matrix in matrices):
        raise ValueError("the initial weights must be finite, got NaN or infinity")
    return matrices
