"""AdamW with a one-cycle schedule, in PyTorch and in JAX.

Both take their scaling, initial weights, batches and schedule from one `TrainingPlan`, so hyperparameters mean the
same in both. The measured time includes building the plan and training, but not imports and compilation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np
from scipy.special import softmax

from workflows.benchmarks.tasks import FitResult, Task, get_epochs
from workflows.datasets import Dataset

PREDICTION_ROWS = 4096


@dataclass(frozen=True)
class Hyperparameters:
    activation: str
    learning_rate: float
    batch_size: int
    weight_decay: float
    budget_level: int


class TrainingPlan:
    """The framework-independent inputs of a run."""

    def __init__(self, task: Task, data: Dataset, hyperparameters: Hyperparameters, seed: int) -> None:
        self.rng, self.hyperparameters = np.random.default_rng(seed), hyperparameters
        sample = data.X[:: max(1, len(data.X) // 100_000)]
        self.mean = sample.mean(axis=0, dtype=np.float64).astype(np.float32)
        self.x = data.X - self.mean
        sample = self.x[:: max(1, len(data.X) // 100_000)]
        variance = np.einsum("ij,ij->j", sample, sample) / len(sample)
        self.scale = np.sqrt(variance.max() if task.is_image else np.where(variance > 0, variance, 1))
        self.x /= self.scale
        classes = np.unique(data.y)
        self.y = np.searchsorted(classes, data.y)
        self.layers = [
            tuple(
                self.rng.uniform(-1, 1, shape).astype(np.float32) * input_count**-0.5
                for shape in ((input_count, output_count), output_count)
            )
            for input_count, output_count in pairwise((data.X.shape[1], *task.hidden_sizes, len(classes)))
        ]
        self.batch_size = min(hyperparameters.batch_size, len(self.y))
        self.step_count = max(2, round(get_epochs(hyperparameters.budget_level) * len(self.y) / self.batch_size))

    def iterate_epochs(self) -> Any:
        """Yield each epoch's row indices (steps, batch), learning rates, momenta and number of steps to run."""
        steps_per_epoch = len(self.y) // self.batch_size
        for first_step in range(0, self.step_count, steps_per_epoch):
            rows = self.rng.permutation(len(self.y))[: steps_per_epoch * self.batch_size].reshape(
                steps_per_epoch, self.batch_size
            )
            learning_rates, momenta = compute_one_cycle(
                (first_step + np.arange(steps_per_epoch)) / (self.step_count - 1), self.hyperparameters.learning_rate
            )
            yield rows, learning_rates, momenta, min(steps_per_epoch, self.step_count - first_step)

    def make_predictor(self, compute_logits: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray], np.ndarray]:
        def predict(X: np.ndarray) -> np.ndarray:
            parts = (X[start : start + PREDICTION_ROWS] for start in range(0, len(X), PREDICTION_ROWS))
            outputs = [np.asarray(compute_logits((part - self.mean) / self.scale)) for part in parts]
            return softmax(np.concatenate(outputs, dtype=np.float64), axis=1)

        return predict


def compute_one_cycle(progress: np.ndarray, max_rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the learning rate and momentum of PyTorch's default OneCycleLR, for progress from 0 to 1."""
    level = (1 - np.cos(np.pi * np.interp(progress, (0, 0.3, 1), (0, 1, 0)))) / 2
    min_rate = np.where(progress < 0.3, max_rate / 25, max_rate / 25e4)
    return (min_rate + (max_rate - min_rate) * level).astype(np.float32), (0.95 - 0.1 * level).astype(np.float32)


def build_torch_network(layers: list[Any], activation: str) -> Any:
    """Return a PyTorch module with these (W, b) pairs."""
    import torch
    from torch import nn

    modules = []
    for weights, bias in layers:
        linear = nn.Linear(*weights.shape)
        linear.load_state_dict({"weight": torch.tensor(weights.T), "bias": torch.tensor(bias)})
        modules += [linear, {"relu": nn.ReLU, "silu": nn.SiLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}[activation]()]
    return nn.Sequential(*modules[:-1])


def fit_torch(task: Task, data: Dataset, hyperparameters: Hyperparameters, seed: int) -> FitResult:
    import torch

    torch.optim.AdamW([torch.zeros(1)], fused=True)  # the first optimizer spends over a second on imports
    start_time = perf_counter()
    plan = TrainingPlan(task, data, hyperparameters, seed)
    network = build_torch_network(plan.layers, hyperparameters.activation)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=hyperparameters.weight_decay, fused=True)
    x, y = torch.from_numpy(plan.x), torch.from_numpy(plan.y)
    for rows, learning_rates, momenta, step_count in plan.iterate_epochs():
        for batch, learning_rate, momentum in zip(
            torch.from_numpy(rows[:step_count]), learning_rates.tolist(), momenta.tolist()
        ):
            optimizer.param_groups[0].update(lr=learning_rate, betas=(momentum, 0.999))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(x.index_select(0, batch)), y.index_select(0, batch)).backward()
            optimizer.step()
    seconds = perf_counter() - start_time
    network.requires_grad_(False)
    return FitResult(seconds, plan.make_predictor(lambda part: network(torch.from_numpy(part))))


@cache
def _build_jax_functions(activation: str) -> tuple[Any, Any, Any]:
    import jax
    import optax

    def run_forward_pass(layers: Any, z: Any) -> Any:
        for weights, bias in layers[:-1]:
            z = getattr(jax.nn, activation)(z @ weights + bias)
        return z @ layers[-1][0] + layers[-1][1]

    def compute_loss(layers: Any, x: Any, y: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(run_forward_pass(layers, x), y).mean()

    def run_epoch(
        state: Any, x: Any, y: Any, weight_decay: Any, rows: Any, learning_rates: Any, momenta: Any, step_count: Any
    ) -> Any:
        def apply_step(i: Any, state: Any) -> Any:
            layers, moments = state
            gradient = jax.grad(compute_loss)(layers, x[rows[i]], y[rows[i]])
            updates, moments = optax.adamw(learning_rates[i], momenta[i], weight_decay=weight_decay).update(
                gradient, moments, layers
            )
            return optax.apply_updates(layers, updates), moments

        # The loop that `lax.scan` lowers to, with a dynamic length so that one compilation serves every budget.
        return jax.lax.fori_loop(0, step_count, apply_step, state)

    init_state = jax.jit(lambda layers: (layers, optax.adamw(0.0).init(layers)))
    return jax.jit(run_forward_pass), init_state, jax.jit(run_epoch, donate_argnums=0)


def fit_jax(task: Task, data: Dataset, hyperparameters: Hyperparameters, seed: int) -> FitResult:
    import jax

    run_forward_pass, init_state, run_epoch = _build_jax_functions(hyperparameters.activation)
    jax.devices()
    start_time = perf_counter()
    plan = TrainingPlan(task, data, hyperparameters, seed)
    constants = jax.block_until_ready(jax.device_put((plan.x, plan.y, np.float32(hyperparameters.weight_decay))))
    state, compile_seconds = None, 0.0
    for *schedule, step_count in plan.iterate_epochs():
        if state is None:
            compile_start_time = perf_counter()
            state = jax.block_until_ready(run_epoch(init_state(plan.layers), *constants, *schedule, 0))
            compile_seconds = perf_counter() - compile_start_time
        state = run_epoch(state, *constants, *schedule, step_count)
    layers, _ = jax.block_until_ready(state)
    seconds = perf_counter() - start_time - compile_seconds
    return FitResult(
        seconds, plan.make_predictor(lambda part: run_forward_pass(layers, part)), {"compile_seconds": compile_seconds}
    )


FRAMEWORKS = {"pytorch": fit_torch, "jax": fit_jax}
