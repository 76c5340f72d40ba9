"""The cost model: the memory, arithmetic and traffic of one iteration, from the shapes alone."""

import math
from typing import NamedTuple

from dasknewton import config
from dasknewton.graphs.grid import Grid
from dasknewton.graphs.placement import Placement
from dasknewton.graphs.sampling import Tiling
from dasknewton.solver.line_search import LineSearch
from dasknewton.solver.loader import (
    ASSUMED_SPARSE_WIDTH,
    estimate_buffer_bytes,
    estimate_encoded_bytes,
    get_max_pass_rows,
)
from dasknewton.solver.plan import PartitionCost, Plan
from dasknewton.solver.settings import Settings
from dasknewton.solver.state import PartitionSizes

_VECTOR_COUNT = 8  # that a step keeps in memory: θ, its copies for rollback, gradient, momentum, direction


class Workload(NamedTuple):
    settings: Settings
    grid: Grid
    row_count: int
    is_sparse: bool = False
    window_bytes: int | None = None  # None is the Dask setting


def estimate_cost(workload: Workload, worker_count: int, thread_count: int) -> Plan:
    """`thread_count` is the total on all workers."""
    settings, grid, row_count, is_sparse, window_bytes = workload
    schedule = settings.step.plan_schedule(grid, row_count, settings.max_iter, settings.max_epochs)
    solver, itemsize, is_line_search = settings.method, settings.dtype.itemsize, isinstance(settings.step, LineSearch)
    resources = range(worker_count), thread_count, schedule.is_small_step, solver.spreads_partitions
    placement = Placement.from_resources(grid, *resources)
    batch_size, sample_size, is_fused = schedule.batch.row_count, schedule.sample.row_count, placement.is_fused
    resident = (
        Tiling.from_row_count(grid, min(batch_size, get_max_pass_rows(grid))) if is_line_search else schedule.batch
    )
    owner_count = placement.owner_count
    if is_fused:
        shard_count = -(-resident.tile_count // placement.get_shard_length(resident.tile_count))
        busy_count = replica_count = max(min(placement.worker_count, shard_count), owner_count)
    else:
        shard_count = resident.tile_count
        replica_count = min(placement.worker_count // owner_count, shard_count)
        busy_count = owner_count * replica_count
    replicates_update = placement.replicates_update and not is_line_search
    # Vectors that each further replica sends or receives in an iteration.
    pass_count = -(-batch_size // resident.row_count)
    sent_vectors = 4 + (replica_count > 2) if replicates_update else 2 * pass_count + 4 * (is_line_search and is_fused)

    def estimate_partition(m: int, i: int, o: int) -> PartitionCost:
        (input_count, output_count), has_sparse_input = grid.get_block_shape(m, i, o), is_sparse and m == 0
        dense_input_count, block_size = 0 if has_sparse_input else input_count, input_count * output_count
        sizes = PartitionSizes(
            input_count=input_count,
            output_count=output_count,
            is_sparse=has_sparse_input,
            is_first_layer=m == 0,
            network_output_count=grid.widths[-1],
            product_flops=min(input_count, ASSUMED_SPARSE_WIDTH) * output_count if has_sparse_input else block_size,
            neuron_count=dense_input_count + output_count,
            replica_count=replica_count,
            remote_probability=1 - 1 / owner_count,
            is_fused=is_fused,
            replicates_update=replicates_update,
        )
        cost = solver.estimate_cost(sizes, schedule)
        memory = cost.memory + block_size * (_VECTOR_COUNT + min(shard_count, thread_count + 1))
        traffic = cost.traffic + sent_vectors * block_size * (replica_count - 1)
        if is_fused:  # A fused pass holds each group's values once, however many partitions share them.
            memory += sample_size * (dense_input_count / grid.split[m + 1] + output_count / grid.split[m])
        else:
            memory += (sample_size + 3 * resident.row_count) * sizes.neuron_count
            traffic += sizes.neuron_count * (2 * batch_size + 3 * sample_size) * sizes.remote_probability
        flops = cost.flops + sizes.product_flops * (
            batch_size * (6 if m else 4) + sample_size * (10 if is_line_search else 6)
        )
        totals = int(memory * itemsize), flops, cost.cg_flops, int(traffic * itemsize), int(cost.cg_traffic * itemsize)
        return PartitionCost(m + 1, i, o, input_count, output_count, *totals)

    costs = {partition: estimate_partition(*partition) for partition in grid.partitions}
    worker_bytes = [0] * worker_count
    for partition, owner_index in placement.owner_indices.items():
        worker_bytes[owner_index] += costs[partition].memory
    tile_bytes = (
        is_fused * -(-thread_count // worker_count) * resident.tile_row_count * 5 * sum(grid.widths[1:]) * itemsize
    )
    encoded_bytes = estimate_encoded_bytes(row_count, grid.widths[0], is_sparse, itemsize)
    buffer_bytes = estimate_buffer_bytes(encoded_bytes, window_bytes or config.get_window_bytes(), worker_count)
    term_counts = {
        "input groups": max(grid.split[:-1]),
        "output groups": max(grid.split[1:]),
        "row shards": shard_count,
    }
    return Plan(
        widths=grid.widths,
        split=grid.split,
        weights=grid.weight_count,
        rows=row_count,
        iterations=schedule.step_count,
        batch=batch_size,
        sample=sample_size,
        workers=worker_count,
        busy_workers=busy_count,
        tree_depth={
            name: math.ceil(round(math.log(count, placement.fan_in), 9)) for name, count in term_counts.items()
        },
        memory_per_worker=max(worker_bytes) + tile_bytes + buffer_bytes,
        partitions=tuple(costs.values()),
    )
