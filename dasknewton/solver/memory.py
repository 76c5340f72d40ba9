"""Rejection of a fit that the cost model says exceeds the workers' memory, with a change that would make it fit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from dask.utils import format_bytes

from dasknewton import config
from dasknewton.graphs.grid import MAX_PARTITIONS, Grid
from dasknewton.runtime import Runtime
from dasknewton.solver.cost import Workload, estimate_cost
from dasknewton.solver.line_search import LineSearch

_MIN_WINDOW_BYTES = 1 << 24
_MIN_GROUP_SIZE, _MAX_PARTITIONS_PER_WORKER = 64, 8
_MIN_SAMPLE_ROWS = 32


def check_memory(workload: Workload, runtime: Runtime) -> None:
    """Raise `MemoryError` if `workload` does not fit on the runtime's workers."""
    worker_count, available_bytes = runtime.worker_count, min(runtime.get_available_memory())

    def estimate_bytes(candidate: Workload) -> int:
        return estimate_cost(candidate, worker_count, runtime.thread_count).memory_per_worker

    if (required_bytes := estimate_bytes(workload)) <= available_bytes:
        return
    alternatives = _list_alternatives(workload, worker_count)
    change = next((text for text, candidate in alternatives if estimate_bytes(candidate) <= available_bytes), None)
    location = f" on the most loaded of {worker_count} workers" if worker_count > 1 else ""
    advice = (
        f"It would fit with {change}."
        if change
        else "No split or sample size fits: use narrower layers or more workers."
    )
    raise MemoryError(
        f"Training the network {workload.grid} needs about {format_bytes(required_bytes)}{location}, and "
        f"{format_bytes(available_bytes)} are available. {advice}"
    )


def _list_alternatives(workload: Workload, worker_count: int) -> Iterator[tuple[str, Workload]]:
    """Yield smaller windows, then finer splits, which help only across workers, then smaller samples."""
    settings, grid, window_bytes = workload.settings, workload.grid, config.get_window_bytes()
    while (window_bytes := window_bytes // 2) >= _MIN_WINDOW_BYTES:
        text = f"the Dask setting dasknewton.window-bytes={window_bytes} (DASK_DASKNEWTON__WINDOW_BYTES)"
        yield text, workload._replace(window_bytes=window_bytes)
    grids, group_size = [("", grid)], max(grid.widths)
    while worker_count > 1 and (group_size := group_size // 2) >= _MIN_GROUP_SIZE:
        split = (*(-(-width // group_size) for width in grid.widths[:-1]), 1)
        if sum(a * b for a, b in pairwise(split)) > min(MAX_PARTITIONS, _MAX_PARTITIONS_PER_WORKER * worker_count):
            break
        grids[1:] = [(f" and split={split}", Grid.from_widths(grid.widths, split))]
        yield f"split={split}", workload._replace(grid=grids[1][1])
    rule: Any = settings.step
    schedule = rule.plan_schedule(grid, workload.row_count, settings.max_iter, settings.max_epochs)
    size = (schedule.sample if isinstance(rule, LineSearch) else schedule.batch).row_count
    while (size := size // 2) >= _MIN_SAMPLE_ROWS:
        changes = (
            {"sample": size} if isinstance(rule, LineSearch) else {"batch_size": size, "sample_size": min(size, 256)}
        )
        text = f"step={type(rule).__name__}({', '.join(f'{name}={value}' for name, value in changes.items())})"
        for split_text, split_grid in grids:
            yield (
                text + split_text,
                workload._replace(settings=replace(settings, step=replace(rule, **changes)), grid=split_grid),
            )
