"""The cost of a fit, estimated before anything is trained."""

import os
from numbers import Integral
from typing import Any

import numpy as np

from dasknewton import data
from dasknewton.data import Schema, Source
from dasknewton.encoding import EncodingSpec, estimate_width
from dasknewton.estimators import NewtonClassifier, NewtonRegressor
from dasknewton.runtime import create_local_runtime, get_active_client
from dasknewton.session import Session
from dasknewton.solver.cost import Workload, estimate_cost
from dasknewton.solver.encoders import get_fold_count
from dasknewton.solver.ensemble.cost import estimate_ensemble_cost
from dasknewton.solver.ensemble.portfolio import (
    assign_folds,
    is_stackable,
    list_member_types,
    plan_groups,
    uses_ensemble,
)
from dasknewton.solver.ensemble.problem import EnsembleProblem
from dasknewton.solver.plan import Plan
from dasknewton.solver.preparation import list_workloads, prepare_problem
from dasknewton.solver.problem import build_grid
from dasknewton.solver.settings import Settings


def plan(X: Any, y: Any = None, *, task: str | None = None, workers: int | None = None, **parameters: Any) -> Plan:
    """Return each partition's size, memory, arithmetic and traffic, for the estimator with these parameters.

    `X` is what `fit` takes, or the three numbers (rows, features, classes or targets). `task` is a store's own, and
    otherwise "classification" unless given. `workers` counts one-thread workers; the default is the active cluster.
    """
    if workers is not None and workers < 1:
        raise ValueError(f"the number of workers must be at least 1, got {workers}")
    X = data.open_store(X) if isinstance(X, str | os.PathLike) else X
    task = X.schema.task if isinstance(X, Source) else task or "classification"
    estimator = {"classification": NewtonClassifier, "regression": NewtonRegressor}[task](**parameters)
    settings = estimator._resolve_settings()
    client = get_active_client()
    thread_counts = (
        [1] * workers
        if workers
        else list(client.nthreads().values())
        if client
        else [create_local_runtime().thread_count]
    )
    resources = len(thread_counts) or 1, sum(thread_counts) or 1
    if isinstance(X, tuple) and len(X) == 3 and all(isinstance(number, Integral) for number in X):
        row_count, feature_count, output_count = X
        schema = Schema(
            feature_count, task, np.arange(output_count) if task == "classification" else None, output_count
        )
        return _estimate_from_schema(settings, schema, row_count, *resources)
    source = estimator._read_source(X, y, None, None)
    with Session() as session:
        problem = session.run_with_retries(lambda: prepare_problem(session, settings, source, None, 0, None))
    if isinstance(problem, EnsembleProblem):
        return estimate_ensemble_cost(list_workloads(problem), problem.groups, problem.is_stacked, *resources)
    return estimate_cost(list_workloads(problem)[0], *resources)


def _estimate_from_schema(settings: Settings, schema: Schema, row_count: int, *resources: int) -> Plan:
    def build_workload(spec: EncodingSpec, hidden_layer_sizes: tuple[int, ...]) -> Workload:
        input_count = estimate_width(schema, spec) if settings.scale else schema.n_features
        return Workload(settings, build_grid(settings, schema, input_count, hidden_layer_sizes, False), row_count)

    if not uses_ensemble(settings, schema, row_count):
        return estimate_cost(build_workload(settings.single_encoding, settings.single_layer_sizes), *resources)
    workloads = [
        build_workload(item.encoding, item.hidden_layer_sizes) for item in list_member_types(settings, row_count)
    ]
    is_stacked = all(is_stackable(settings, workload.grid, is_sparse=False) for workload in workloads)
    groups = plan_groups(assign_folds(settings, len(workloads), get_fold_count(row_count), row_count), is_stacked)
    return estimate_ensemble_cost(workloads, groups, is_stacked, *resources)
