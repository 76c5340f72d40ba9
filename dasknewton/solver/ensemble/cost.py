"""The cost model of an ensemble, whose groups are independent workloads."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from dask.utils import format_bytes

from dasknewton.graphs.placement import assign_workers
from dasknewton.runtime import Runtime
from dasknewton.solver.cost import Workload, estimate_cost
from dasknewton.solver.ensemble.portfolio import GroupPlan, resolve_member_settings
from dasknewton.solver.plan import Plan


def count_group_threads(worker_indices: range, worker_count: int, thread_count: int) -> int:
    """Return the threads of the workers `worker_indices`, where all `worker_count` workers have `thread_count`."""
    return max(thread_count * len(worker_indices) // worker_count, 1)


def estimate_ensemble_cost(
    workloads: Sequence[Workload], groups: Sequence[GroupPlan], is_stacked: bool, worker_count: int, thread_count: int
) -> Plan:
    """`workloads` holds one network of each type. A group's partitions are summed over its members."""
    costs = [group.count_weights(workloads[group.type_index].grid) for group in groups]
    plans, worker_bytes, busy_indices = [], [0] * worker_count, set[int]()
    for group, worker_indices in zip(groups, assign_workers(costs, worker_count)):
        workload, size = workloads[group.type_index], len(group.fold_indices)
        workload = workload._replace(settings=resolve_member_settings(workload.settings, workload.row_count))
        resources = (
            (1, 1)
            if is_stacked
            else (len(worker_indices), count_group_threads(worker_indices, worker_count, thread_count))
        )
        plan = estimate_cost(workload, *resources)
        for index in worker_indices[: plan.busy_workers]:
            worker_bytes[index] += plan.memory_per_worker + (size - 1) * plan.total("memory")
            busy_indices.add(index)
        partitions = tuple(
            replace(cost, memory=size * cost.memory, flops=size * cost.flops) for cost in plan.partitions
        )
        plans.append(replace(plan, weights=size * plan.weights, partitions=partitions))
    member_counts = Counter(str(workloads[group.type_index].grid) for group in groups for _ in group.fold_indices)
    return replace(
        plans[0],
        weights=sum(plan.weights for plan in plans),
        workers=worker_count,
        busy_workers=len(busy_indices),
        memory_per_worker=max(worker_bytes),
        partitions=tuple(cost for plan in plans for cost in plan.partitions),
        members=dict(member_counts),
    )


def check_ensemble_memory(
    workloads: Sequence[Workload], groups: Sequence[GroupPlan], is_stacked: bool, runtime: Runtime
) -> None:
    """Raise `MemoryError` if the groups do not fit on the runtime's workers."""
    plan = estimate_ensemble_cost(workloads, groups, is_stacked, runtime.worker_count, runtime.thread_count)
    if plan.memory_per_worker > (available_bytes := min(runtime.get_available_memory())):
        raise MemoryError(
            f"Training the ensemble needs about {format_bytes(plan.memory_per_worker)} on a worker, and "
            f"{format_bytes(available_bytes)} are available. Lower n_estimators (1 is a single network) or the Dask "
            "setting dasknewton.window-bytes, or add workers."
        )
