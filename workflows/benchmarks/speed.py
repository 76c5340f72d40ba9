"""The engine's speed on simulated collisions: arithmetic rate, overhead, prediction, and growth with batch and time."""

import gc
import tracemalloc
from functools import cache, partial
from importlib.util import find_spec
from itertools import pairwise
from time import perf_counter
from typing import Any

import dask.threaded
import numpy as np
from dask.callbacks import Callback
from dask.task_spec import Task, TaskRef
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dasknewton
from dasknewton.data.simulate import collisions
from dasknewton.solver import TrustRegion
from workflows.benchmarks.adamw import build_torch_network
from workflows.benchmarks.tasks import TASKS
from workflows.measurement import get_iteration_seconds, measure_matmul_gflops, measure_min_seconds
from workflows.results import Results, format_section

HIDDEN_SIZES = TASKS["collisions"].hidden_sizes
ROW_COUNT, GRADIENT_ROWS = 1_000_000, 32_768
BATCH_SIZES = (1024, 2048, 4096, 8192, 16_384, 32_768)


@cache
def _get_data() -> tuple[np.ndarray, np.ndarray]:
    return collisions(ROW_COUNT, 0)


def _fit_classifier(iteration_count: int, batch_size: int | None = None, **parameters: Any) -> Any:
    if batch_size:
        parameters["step"] = TrustRegion(batch_size=batch_size)
    estimator = dasknewton.NewtonClassifier(
        HIDDEN_SIZES, feature_encoding="standard", max_iter=iteration_count, random_state=0, verbose=False, **parameters
    )
    return estimator.fit(*_get_data())


def count_gradient_flops(widths: tuple[int, ...]) -> int:
    """Count one row's forward, weight-gradient and backward products. The first layer has no backward product."""
    sizes = [input_count * output_count for input_count, output_count in pairwise(widths)]
    return 6 * sum(sizes) - 2 * sizes[0]


def _compute_rates(estimator: Any, row_count: float, seconds: float) -> dict[str, float]:
    widths = (estimator.coefs_[0].shape[0], *(weights.shape[1] for weights in estimator.coefs_))
    gflops = row_count * count_gradient_flops(widths) / seconds / 1e9
    return {"rows": row_count, "seconds": seconds, "gflops": gflops, "product_gflops": measure_matmul_gflops()}


def measure_gradient() -> dict[str, float]:
    estimator, (X, y) = _fit_classifier(2), (part[:GRADIENT_ROWS] for part in _get_data())
    return _compute_rates(
        estimator, len(y), measure_min_seconds(lambda: dasknewton.linearize(estimator, X, y).gradient, 10)
    )


def measure_step() -> dict[str, float]:
    estimator = _fit_classifier(200)
    last = estimator.history_[-1]
    return _compute_rates(estimator, last["rows"] / last["iteration"], get_iteration_seconds(estimator.history_))


def _do_nothing(*_: Any) -> None:
    pass


def measure_overhead() -> dict[str, float]:
    """Measure a fit's time outside Dask's scheduler, and the time of the same graphs with empty tasks."""
    graphs, timestamps, round_ends = [], [], []

    def record_graph(graph: Any) -> None:
        timestamps.append(perf_counter())
        graphs.append([(key, task.dependencies) for key, task in graph.items() if isinstance(task, Task)])

    def record_round(event: Any) -> None:
        round_ends.append((event.iteration, len(graphs)))

    with Callback(start=record_graph, finish=lambda *_: timestamps.append(perf_counter())):
        _fit_classifier(80, callbacks=[record_round])
    (first_iteration, first), (last_iteration, last) = round_ends[0], round_ends[-1]
    build_seconds = sum(timestamps[2 * index] - timestamps[2 * index - 1] for index in range(first, last))
    run_seconds, task_count = 0.0, 0
    for structure in graphs[first:last]:
        keys = {key for key, _ in structure}
        graph = {key: Task(key, _do_nothing, *map(TaskRef, dependencies & keys)) for key, dependencies in structure}
        run_seconds += measure_min_seconds(partial(dask.threaded.get, graph, list(keys)), 3)
        task_count += len(keys)
    return {
        "building": build_seconds / (last_iteration - first_iteration),
        "running": run_seconds / (last_iteration - first_iteration),
        "tasks": task_count / (last_iteration - first_iteration),
    }


def measure_batch_prediction() -> dict[str, float]:
    import torch

    estimator, (X, _) = _fit_classifier(2), _get_data()
    network = build_torch_network(estimator.model_.members[0].read_layers(), estimator.activation_).requires_grad_(
        False
    )
    mean, scale = torch.from_numpy(X.mean(axis=0)), torch.from_numpy(X.std(axis=0))

    def predict_with_torch(chunk_rows: int) -> None:
        torch.cat([network((part - mean) / scale).sigmoid() for part in torch.from_numpy(X).split(chunk_rows)])

    return {
        "ours": measure_min_seconds(lambda: estimator.predict_proba(X), 3),
        "peer": min(
            measure_min_seconds(partial(predict_with_torch, chunk_rows), 1) for chunk_rows in (512, 2048, 8192)
        ),
    }


def measure_row_prediction() -> dict[str, float]:
    X, y = _get_data()
    network = MLPClassifier(HIDDEN_SIZES, random_state=0).partial_fit(X[:200], y[:200], classes=np.unique(y))
    models = {
        "ours": _fit_classifier(2),
        "peer": make_pipeline(StandardScaler().fit(X[:200]), network),
        "unscaled": network,
    }
    return {key: measure_min_seconds(partial(model.predict_proba, X[:1]), 5, 200) for key, model in models.items()}


def measure_batch_sizes() -> list[tuple[int, float]]:
    return [(batch_size, get_iteration_seconds(_fit_classifier(40, batch_size).history_)) for batch_size in BATCH_SIZES]


def measure_memory() -> list[tuple[int, int]]:
    """Return the iteration and the bytes that Python and NumPy have allocated after each round."""
    samples = []

    def record_memory(event: Any) -> None:
        gc.collect()
        samples.append((event.iteration, tracemalloc.get_traced_memory()[0]))

    _get_data()
    tracemalloc.start()
    try:
        _fit_classifier(600, 1024, callbacks=[record_memory])
    finally:
        tracemalloc.stop()
    return samples


def measure_all(results: Results) -> None:
    for function in (
        measure_gradient,
        measure_step,
        measure_overhead,
        measure_batch_prediction,
        measure_row_prediction,
        measure_batch_sizes,
        measure_memory,
    ):
        if function is measure_batch_prediction and not find_spec("torch"):
            print("Skipped, because PyTorch is not installed: batch prediction")
        else:
            results.measure(f"speed/{function.__name__.removeprefix('measure_')}", ROW_COUNT, function)


def format_report(results: Results) -> str:
    rows = []
    for key, title in (("gradient", "Gradient through `linearize`"), ("step", "Whole training step")):
        if rate := results.get(f"speed/{key}"):
            fraction = f"{rate['gflops'] / rate['product_gflops']:.0%} of the {rate['product_gflops']:.0f} GFLOP/s"
            rows.append(
                [f"{title}, {rate['rows']:,.0f} rows", f"{rate['seconds'] * 1e3:.1f} ms, {fraction} product rate"]
            )
    if overhead := results.get("speed/overhead"):
        building, running = overhead["building"] * 1e3, overhead["running"] * 1e3
        parts = f"{building:.2f} to build its {overhead['tasks']:.0f} tasks, {running:.2f} to run them empty"
        rows.append(["Dask's overhead for a step", f"{building + running:.2f} ms: {parts}"])
    if batch_times := results.get("speed/batch_prediction"):
        rows.append(
            [f"Predicting {ROW_COUNT:,} rows", f"{batch_times['ours']:.2f} s; PyTorch {batch_times['peer']:.2f} s"]
        )
    if row_times := results.get("speed/row_prediction"):
        ours, scaled, unscaled = (f"{row_times[key] * 1e6:.0f} µs" for key in ("ours", "peer", "unscaled"))
        rows.append(["Predicting one row", f"{ours}; scikit-learn {scaled}, or {unscaled} without its scaler"])
    for batch_size, seconds in results.get("speed/batch_sizes") or ():
        rows.append(
            [f"Step of {batch_size:,} rows", f"{seconds * 1e3:.1f} ms, {seconds / batch_size * 1e6:.2f} µs a row"]
        )
    if samples := results.get("speed/memory"):
        for iteration, size in (samples[len(samples) // 4], samples[len(samples) // 2], samples[-1]):
            rows.append([f"Memory held at iteration {iteration}", f"{size / 1e6:.1f} MB"])
    description = (
        f"Simulated collisions, hidden layers {'-'.join(map(str, HIDDEN_SIZES))}, float32, on threads. "
        "Rates count only the gradient's matrix products, not the curvature's. The product rate is measured "
        "directly after each. Memory is measured by `tracemalloc`, without the data."
    )
    return format_section("The engine", description, ["Operation", "Result"], rows)
