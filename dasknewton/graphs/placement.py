"""Which worker runs each task, and which operations share a task. No decision here changes a result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

from dasknewton import config
from dasknewton.graphs.grid import Grid, Partition, assign_bins, divide_evenly

# What a section of a step consists of. `Placement.get_fusion_scope` decides which tasks it becomes.
type Granularity = Literal[
    "network",  # little arithmetic on all partitions
    "remote",  # arithmetic that is worth dividing among threads, but not among workers
    "update",  # like "remote", and cheap enough for each worker to repeat
    "thread",  # arithmetic on each partition that is worth one task for each thread
    "worker",  # element-wise arithmetic on each partition
    "route",  # selection of the blocks that each worker needs
]
type FusionScope = Literal["all", "thread", "worker", "route"]

_MAX_REPLICATED_WEIGHTS = 500_000  # Sending fewer, with their momentum, is faster than waiting for another task.


@dataclass(frozen=True)
class FusionGroup:
    """Graph layers that become one task in all, or one for each thread, worker, or route between workers."""

    name: str
    scope: FusionScope = "all"
    is_replicable: bool = False  # faster to repeat on every worker than to wait for


@dataclass(frozen=True)
class LayerAnnotation:
    """What placement and `graphs.template` need to know of a graph layer."""

    index: str = ""  # the axes of its keys
    block_counts: tuple[int, ...] = ()
    matrix_index: int | None = None  # the weight matrix whose partitions the layer belongs to
    fusion_group: FusionGroup | None = None
    merges_with: Literal["producer", "consumer", "nothing"] | None = None

    def get_partition(self, key: tuple[Any, ...]) -> Partition:
        block_index = dict(zip(self.index, key[1:]))
        return self.matrix_index or 0, block_index.get("i", 0), block_index.get("o", 0)


@dataclass(frozen=True)
class Placement:
    """The workers of one network, or of one group of members, and how they share its work.

    A partition's tasks run where its weights are, and a shard's where its rows are. Workers beyond the partition count
    repeat that assignment for other tiles of rows. A fused network counts as one partition, so that the optimiser's
    state stays on one worker, unless `spreads_partitions` is set.
    """

    grid: Grid
    worker_count: int = 1
    thread_count: int = 1  # on all of these workers
    is_single_task: bool = False
    spreads_partitions: bool = False
    is_fused: bool = True
    fan_in: int = 4
    worker_offset: int = field(default=0, compare=False)  # Worker indices in a template are relative to this.

    @classmethod
    def from_resources(
        cls,
        grid: Grid,
        worker_indices: range,
        thread_count: int,
        is_small_step: bool = False,
        spreads_partitions: bool = False,
    ) -> Self:
        """`is_small_step` means that dividing a step among threads costs more than it saves."""
        is_single_task = is_small_step and grid.is_fused
        counts = (1, 1) if is_single_task else (len(worker_indices), thread_count)
        return cls(
            grid, *counts, is_single_task, spreads_partitions, grid.is_fused, config.get_fan_in(), worker_indices[0]
        )

    @property
    def worker_indices(self) -> range:
        return range(self.worker_offset, self.worker_offset + self.worker_count)

    @property
    def is_remote(self) -> bool:
        return self.worker_count > 1

    @property
    def is_eager(self) -> bool:
        """Whether every array is one block on one thread, so that a task can run many steps without a graph."""
        return self.is_single_task and not self.grid.is_split

    @property
    def replicates_update(self) -> bool:
        """Whether each worker receives the state and repeats the update. Otherwise one broadcasts the new weights."""
        return self.is_fused and (self.worker_count - 1) * self.grid.weight_count <= _MAX_REPLICATED_WEIGHTS

    @cached_property
    def owner_indices(self) -> dict[Partition, int]:
        """The relative index of the worker that holds each partition."""
        return self.grid.assign_partitions(self.worker_count if self.spreads_partitions or not self.is_fused else 1)

    @cached_property
    def owner_count(self) -> int:
        return len(set(self.owner_indices.values()))

    @cached_property
    def thread_indices(self) -> dict[Partition, int]:
        return self.grid.assign_partitions(self.thread_count)

    def get_worker_index(self, annotation: LayerAnnotation, key: tuple[Any, ...]) -> int | None:
        """Return the relative worker index of the task `key`, or None if it follows its first argument."""
        if not self.is_remote:
            return 0
        row_axis = annotation.index.find("r")
        row_fraction = key[1 + row_axis] / annotation.block_counts[row_axis] if row_axis >= 0 else 0.0
        if annotation.matrix_index is not None:
            replica_index = int(row_fraction * (self.worker_count // self.owner_count))
            return self.owner_indices[annotation.get_partition(key)] + self.owner_count * replica_index
        return int(row_fraction * self.worker_count) if annotation.index == "r" else None

    def get_fusion_scope(self, granularity: Granularity) -> FusionScope | None:
        """Return the unit that gets one task, or None if each block gets one."""
        has_single_thread_workers = self.is_remote and self.thread_count == self.worker_count
        match granularity:
            case "network" if self.is_fused:
                return "all"
            case "remote" | "update" if self.is_fused and self.is_remote:
                return "all"
            case "thread" if self.is_fused and not has_single_thread_workers:
                return "thread"
            case "worker" if has_single_thread_workers:
                return "worker"
            case "route" if self.is_fused and self.is_remote:
                return "route"
        return None

    def get_shard_length(self, tile_count: int) -> int:
        """Return the tiles in a shard: the largest power of two that keeps the threads about as busy as any."""
        lengths = [1 << power for power in range((tile_count - 1).bit_length() + 1)]
        return min(
            lengths,
            key=lambda length: -(-tile_count // (length * self.thread_count)) * (min(length, tile_count) + 0.25),
        )


def assign_workers(costs: Sequence[float], worker_count: int) -> list[range]:
    """Return the worker indices of each of several independent networks, given their relative `costs`."""
    if len(costs) >= worker_count:
        return [range(index, index + 1) for index in assign_bins(costs, worker_count)]
    counts = divide_evenly(worker_count, len(costs))
    return [range(sum(counts[:index]), sum(counts[: index + 1])) for index in range(len(costs))]
