"""Momentum SGD on the paper's model and objective: sigmoid layers, squared error against one-hot labels, C = l."""

from collections.abc import Iterator

import numpy as np

from dasknewton.graphs.grid import Grid
from dasknewton.solver.initialization import WeightInitializer

LEARNING_RATES = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32)
BATCH_SIZE, MOMENTUM, WARM_UP_FRACTION = 100, 0.9, 0.1
Layers = list[tuple[np.ndarray, np.ndarray]]


def initialize_weights(widths: tuple[int, ...], init: str, seed: int) -> Layers:
    """Return the sparse or dense initial weights of the Newton variants."""
    grid = Grid.from_widths(widths, [1] * len(widths))
    initializer = WeightInitializer(
        init, grid, np.dtype(np.float32), seed, mean_input_square=1, output_bias=0, activation="sigmoid"
    )
    return [(block[1:], block[0]) for block in (initializer(m, 0, 0) for m in grid.matrix_indices)]


def run_forward_pass(layers: Layers, x: np.ndarray) -> list[np.ndarray]:
    """Return each layer's input, followed by the outputs."""
    values = [x]
    for weights, bias in layers[:-1]:
        values.append(0.5 + 0.5 * np.tanh(0.5 * (values[-1] @ weights + bias)))
    return [*values, values[-1] @ layers[-1][0] + layers[-1][1]]


def compute_objective(layers: Layers, x: np.ndarray, targets: np.ndarray) -> float:
    penalty = sum(np.sum(part**2, dtype=np.float64) for layer in layers for part in layer) / 2
    return float((penalty + np.sum((run_forward_pass(layers, x)[-1] - targets) ** 2, dtype=np.float64)) / len(x))


def compute_gradient(layers: Layers, x: np.ndarray, targets: np.ndarray, C: float) -> Layers:
    *inputs, outputs = run_forward_pass(layers, x)
    delta, parts = 2 * (outputs - targets) / len(x), []
    for (weights, bias), z in zip(reversed(layers), reversed(inputs)):
        parts.append((z.T @ delta + weights / C, delta.sum(axis=0) + bias / C))
        if z is not x:
            delta = delta @ weights.T * z * (1 - z)
    return parts[::-1]


def train_epochs(
    initial_layers: Layers, x: np.ndarray, targets: np.ndarray, learning_rate: float, epoch_count: int, seed: int
) -> Iterator[Layers]:
    """Yield the weights after each epoch. The rate rises during the warm-up, then falls linearly to zero."""
    rng = np.random.default_rng(seed)
    layers = [(weights.copy(), bias.copy()) for weights, bias in initial_layers]
    velocity = [(np.zeros_like(weights), np.zeros_like(bias)) for weights, bias in initial_layers]
    batch_count = max(1, len(x) // BATCH_SIZE)
    progress = (np.arange(epoch_count * batch_count) + 0.5) / (epoch_count * batch_count)
    for epoch_rates in (
        np.interp(progress, (0, WARM_UP_FRACTION, 1), (0, learning_rate, 0)).reshape(epoch_count, batch_count).tolist()
    ):
        for rows, step_rate in zip(np.array_split(rng.permutation(len(x)), batch_count), epoch_rates):
            for layer_arrays in zip(layers, velocity, compute_gradient(layers, x[rows], targets[rows], len(x))):
                for part, part_velocity, part_gradient in zip(*layer_arrays):
                    part_gradient *= step_rate
                    part_velocity *= MOMENTUM
                    part_velocity -= part_gradient
                    part += part_velocity
        yield layers


def select_learning_rate(
    initial_layers: Layers, x: np.ndarray, targets: np.ndarray, epoch_count: int, seed: int
) -> float:
    """Return the learning rate with the lowest training objective after a short run."""

    def compute_final_objective(learning_rate: float) -> float:
        with np.errstate(over="ignore", invalid="ignore"):
            *_, layers = train_epochs(initial_layers, x, targets, learning_rate, epoch_count, seed)
            return np.nan_to_num(compute_objective(layers, x, targets), nan=np.inf)

    return min(LEARNING_RATES, key=compute_final_objective)
