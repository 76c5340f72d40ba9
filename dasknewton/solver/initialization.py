"""Initial weights. They depend on the seed and the widths, not on the split, and are created on their workers."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dasknewton.graphs.grid import Grid
from dasknewton.graphs.ops import Vector
from dasknewton.graphs.sampling import derive_seed
from dasknewton.runtime import Executor

INITIALIZATIONS = ("auto", "sparse", "dense")
# For each activation: the standard deviation of hidden weights times √fan-in, that of biases, and the first value at
# which a layer preserves the variance of its input.
_GAINS = {"relu": (1.05, 0.75, 1.41), "silu": (1.6, 1.2, 1.6), "tanh": (1.05, 0.1, 1.05), "sigmoid": (3.0, 0.1, 4.0)}
_MAX_ATTENUATING_LAYERS = 5
_NEURONS_PER_GENERATOR = 256


@dataclass(frozen=True, eq=False)
class WeightInitializer:
    kind: str  # one of `INITIALIZATIONS`
    grid: Grid
    dtype: np.dtype
    seed: int
    mean_input_square: float  # the mean of ‖x‖², so that unscaled features give no larger sums than scaled ones
    output_bias: Any
    activation: str
    input_gains: Any = 1.0  # a factor of the first layer's weights, or (inputs, 1) factors

    def __call__(self, m: int, i: int, o: int) -> np.ndarray:
        """Return the block of a partition."""
        rows, columns = self.grid.get_block_slices(m, i, o)
        first, last = columns.start // _NEURONS_PER_GENERATOR, (columns.stop - 1) // _NEURONS_PER_GENERATOR
        block = np.hstack([self._draw_columns(m, index)[rows].copy() for index in range(first, last + 1)])
        offset = first * _NEURONS_PER_GENERATOR
        block = block[:, columns.start - offset : columns.stop - offset]
        if self.kind == "auto" and m == self.grid.matrix_indices[-1] and i == 0:
            block[0] = np.broadcast_to(self.output_bias, self.grid.widths[-1])[columns]
        return np.ascontiguousarray(block, self.dtype)

    def _compute_gains(self) -> tuple[float, float]:
        """In a deep network, all layers together attenuate the features' signal only as much as a few do."""
        gain, bias_gain, critical_gain = _GAINS[self.activation]
        if (fraction := _MAX_ATTENUATING_LAYERS / len(self.grid.matrix_indices)) >= 1:
            return gain, bias_gain
        return critical_gain * (gain / critical_gain) ** fraction, bias_gain * fraction

    def _draw_columns(self, m: int, generator_index: int) -> np.ndarray:
        rng = np.random.default_rng(derive_seed(self.seed, 0, m, generator_index))
        fan_in, is_last = self.grid.widths[m], m == self.grid.matrix_indices[-1]
        neuron_count = min(self.grid.widths[m + 1] - generator_index * _NEURONS_PER_GENERATOR, _NEURONS_PER_GENERATOR)
        if self.kind == "sparse":
            weights, nonzero_count = np.zeros((1 + fan_in, neuron_count), np.float32), math.ceil(fan_in**0.5)
            for neuron in range(neuron_count):
                weights[1 + rng.choice(fan_in, nonzero_count, replace=False), neuron] = rng.standard_normal(
                    nonzero_count
                )
            return weights
        weights = rng.standard_normal((1 + fan_in, neuron_count), np.float32)
        if self.kind == "dense":
            weights[0] = 0
            return weights * (0.001 if is_last else 0.05 if m else 0.1)
        gain, bias_gain = self._compute_gains()
        weights[0] *= bias_gain
        weights[1:] *= (0.4 if is_last else gain if m else self.input_gains) / (
            fan_in if m else max(fan_in, self.mean_input_square)
        ) ** 0.5
        return weights


def create_zeros(executor: Executor, dtype: np.dtype) -> Vector:
    """Return a vector of zeros."""
    return executor.compute_vector(partial(_create_zero_block, executor.grid, executor.network.member_shape, dtype))


def _create_zero_block(grid: Grid, member_shape: tuple[int, ...], dtype: np.dtype, *partition: int) -> np.ndarray:
    return np.zeros((*member_shape, *grid.get_block_shape(*partition)), dtype)
