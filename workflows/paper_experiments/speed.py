"""The speed of the paper's method: a CG step against the matrix-product rate, and a cluster against threads."""

from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import numpy as np

from dasknewton import NewtonClassifier
from dasknewton.runtime import connect
from dasknewton.solver import Diagonal, LineSearch
from dasknewton.solver.line_search import CG_SAMPLE
from workflows.datasets import Dataset
from workflows.measurement import measure_matmul_gflops, measure_min_seconds
from workflows.paper_experiments.settings import NETWORKS, PROPOSED, get_parameters
from workflows.results import Results, format_section

ITERATIONS = 30
CG_STEPS = (8, 72)
WORKER_COUNT = 2
REPEAT_COUNT = 3


def count_cg_flops(widths: tuple[int, ...], split: tuple[int, ...], row_count: int) -> int:
    """Count one product in every partition: Z V and Zᵀ U, and each partition's two contractions with its M."""
    layers = zip(pairwise(widths), split)
    return sum(
        4 * row_count * output_count * (input_count + 1 + group_count * widths[-1])
        for (input_count, output_count), group_count in layers
    )


def measure_cg_step(name: str, data: Dataset, seed: int) -> dict[str, Any]:
    """Derive the time of one CG step from two fits that differ only in their fixed number of steps."""
    network, row_count = NETWORKS[name], round(CG_SAMPLE * len(data.y))
    steps, seconds = [], []
    for limit in CG_STEPS:
        fixed = {"method": Diagonal(tolerance=0, max_steps=limit), "step": LineSearch(sample=row_count, damping=1e-3)}
        estimator = NewtonClassifier(**{**get_parameters(name, PROPOSED, 2, seed), **fixed})
        seconds.append(measure_min_seconds(partial(estimator.fit, data.X, data.y), 3))
        steps.append(sum(record["cg_steps"] for record in estimator.history_))
    step_seconds = (seconds[1] - seconds[0]) / (steps[1] - steps[0])
    flops = count_cg_flops((data.X.shape[1], *network.hidden_sizes, len(np.unique(data.y))), network.split, row_count)
    return {
        "set": name,
        "seconds": step_seconds,
        "gflops": flops / step_seconds / 1e9,
        "product_gflops": measure_matmul_gflops(),
    }


def measure_cluster(name: str, data: Dataset, iteration_count: int, seed: int) -> dict[str, Any]:
    def measure_seconds(worker_count: int | None) -> float:
        with connect(None, worker_count):
            NewtonClassifier(**get_parameters(name, PROPOSED, 1, seed)).fit(data.X, data.y)  # imports, not timed
            estimator = NewtonClassifier(**get_parameters(name, PROPOSED, iteration_count, seed))
            return measure_min_seconds(lambda: estimator.fit(data.X, data.y), 1)

    threads, workers = zip(
        *[
            (measure_seconds(None), measure_seconds(WORKER_COUNT))
            for _ in range(REPEAT_COUNT if iteration_count > 1 else 1)
        ]
    )
    return {"set": name, "iterations": iteration_count, "threads": median(threads), "cluster": median(workers)}


def measure_all(results: Results, name: str, data: Dataset, iteration_count: int, seed: int) -> None:
    results.measure("speed/cg-step", [name, seed], lambda: measure_cg_step(name, data, seed))
    results.measure(
        "speed/cluster", [name, iteration_count, seed], lambda: measure_cluster(name, data, iteration_count, seed)
    )


def format_report(results: Results) -> str:
    rows = []
    if cg := results.get("speed/cg-step"):
        fraction = f"{cg['gflops'] / cg['product_gflops']:.0%} of the {cg['product_gflops']:.0f} GFLOP/s product rate"
        rows.append(["A CG step over all partitions", cg["set"], f"{cg['seconds'] * 1e3:.2f} ms, {fraction}"])
    if run := results.get("speed/cluster"):
        times = f"{run['cluster']:.3g} s against {run['threads']:.3g} s, {run['cluster'] / run['threads']:.2f}×"
        rows.append(
            [
                f"{run['iterations']} iterations, {WORKER_COUNT} workers against threads",
                run["set"],
                times,
            ]
        )
    description = (
        "The product rate is measured directly after the CG step. Runs on threads and workers alternate; times are "
        f"medians of {REPEAT_COUNT}. Starting the local cluster is not timed."
    )
    return format_section("Speed", description, ["Operation", "Data set", "Result"], rows)
