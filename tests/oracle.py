"""A dense float64 reference that shares no code with the package: complex-step derivatives of a plain forward pass."""

from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

COMPLEX_STEP = 1e-30
ACTIVATIONS = {
    "sigmoid": lambda s: 1 / (1 + np.exp(-s)),
    "tanh": np.tanh,
    "relu": lambda s: s * (s.real > 0),
    "silu": lambda s: s / (1 + np.exp(-s)),
}


def _compute_huber_loss(z, y):
    r = (z - y) * np.sign((z - y).real)
    return np.where(r.real <= 1, r**2 / 2, r - 0.5).sum(1)


LOSSES = {
    "squared_error": lambda z, y: ((z - y) ** 2).sum(1),
    "log_loss": lambda z, y: np.log(np.exp(z).sum(1) + (z.shape[1] == 1)) - (y * z).sum(1),
    "huber": _compute_huber_loss,
    "poisson": lambda z, y: (np.exp(z) - y * z + y * np.log(y) - y).sum(1),
}


def compute_derivative(function, point):
    """Return the derivative in each coordinate, stacked along the last axis."""
    units = np.eye(len(point))
    return np.stack([function(point + COMPLEX_STEP * 1j * unit).imag / COMPLEX_STEP for unit in units], axis=-1)


class Partition(NamedTuple):
    matrix_index: int
    input_indices: np.ndarray  # neurons of the previous layer; the index after its last neuron is the bias
    theta_indices: np.ndarray  # (inputs, outputs)
    bias_indices: np.ndarray  # in θ, of the output neurons


@dataclass
class Oracle:
    widths: tuple
    activation: str
    loss: str
    X: np.ndarray
    Y: np.ndarray
    C: float
    w: np.ndarray

    @property
    def weight_count(self):
        return sum((a + 1) * b for a, b in pairwise(self.widths))

    def compute_layers(self, theta):
        """Return the (rows, neurons) values of each layer, from the inputs to the outputs."""
        layers = [self.X]
        for m, (a, b) in enumerate(pairwise(self.widths), 2):
            s, theta = layers[-1] @ theta[: a * b].reshape(b, a).T + theta[a * b : a * b + b], theta[a * b + b :]
            layers.append(ACTIVATIONS[self.activation](s) if m < len(self.widths) else s)
        return layers

    def compute_outputs(self, theta):
        return self.compute_layers(theta)[-1]

    def compute_loss(self, theta):
        return self.w @ LOSSES[self.loss](self.compute_outputs(theta), self.Y) / abs(self.w).sum()

    def compute_objective(self, theta):
        return theta @ theta / (2 * self.C) + self.compute_loss(theta)

    def compute_gradient(self, theta):
        return compute_derivative(self.compute_objective, theta)

    def compute_jacobian(self, theta):
        """Return ∂z/∂θ as (rows, outputs, weights)."""
        return compute_derivative(self.compute_outputs, theta)

    def compute_loss_curvature(self, theta):
        """Return B as (rows, outputs, outputs)."""
        z, identity = self.compute_outputs(theta), np.eye(self.widths[-1])
        if self.loss == "log_loss":
            p = np.exp(z) / (np.exp(z).sum(1, keepdims=True) + (z.shape[1] == 1))
            return p[:, :, None] * (identity - p[:, None, :])
        diagonal = {"squared_error": 2 + 0 * z, "poisson": np.exp(z), "huber": 1 / np.maximum(abs(z - self.Y), 1)}
        return diagonal[self.loss][:, :, None] * identity

    def compute_gauss_newton(self, theta, rows=slice(None)):
        J, B = self.compute_jacobian(theta)[rows], self.compute_loss_curvature(theta)[rows]
        w = abs(self.w[rows]) / abs(self.w).mean()
        return np.eye(self.weight_count) / self.C + np.einsum("i,ika,ikl,ilb->ab", w, J, B, J, optimize=True) / len(w)

    def multiply_hessian(self, theta, v, h=1e-4):
        """Return H v, by fourth-order differences of the exact gradient."""
        g = [self.compute_gradient(theta + k * h * v) for k in (-2, -1, 1, 2)]
        return (g[0] - 8 * g[1] + 8 * g[2] - g[3]) / (12 * h)

    def list_partitions(self, groups):
        """`groups` holds each layer's group sizes. The biases are the last row of the first input group."""
        partitions, start = [], 0
        for m, (a, b) in enumerate(pairwise(self.widths)):
            indices = start + np.vstack([np.arange(a * b).reshape(b, a).T, a * b + np.arange(b)])
            inputs, outputs = (np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]) for sizes in groups[m : m + 2])
            inputs[0] = np.append(inputs[0], a)
            partitions += [Partition(m, i, indices[np.ix_(i, o)], indices[a, o]) for i, o in product(inputs, outputs)]
            start += (a + 1) * b
        return partitions
