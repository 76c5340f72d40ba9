"""A loss and a preconditioner as a user would write them, outside the package."""

from dataclasses import dataclass

import numpy as np


@dataclass
class SmoothedLoss:
    width: float = 0.05


class QuantileLoss(SmoothedLoss):
    """The smoothed pinball loss width * softplus(r / width) - quantile * r, with r = z - y.

    The inherited `__eq__` compares `width` only, so losses of different quantiles compare equal.
    """

    def __init__(self, quantile):
        super().__init__()
        self.quantile = quantile

    def value(self, z, y):
        return (np.logaddexp(0, (z - y) / self.width) * self.width - self.quantile * (z - y)).sum(axis=1)

    def gradient(self, z, y):
        return 0.5 + 0.5 * np.tanh((z - y) / (2 * self.width)) - self.quantile

    def curvature(self, z, y, v):
        return v

    def root(self, z, y, v):
        return v


class JacobiPreconditioner:
    def summarize(self, values):
        return np.square(values).sum(axis=1)

    def prepare(self, inputs, outputs, shift, relative):
        diagonal = np.outer(inputs, outputs)
        return 1 / (diagonal + shift + relative * diagonal.mean())

    def apply(self, prepared, block):
        return prepared * block
