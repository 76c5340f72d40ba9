"""The network's layer widths and its partition sets P_m."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Self

import numpy as np

from dasknewton import config
from dasknewton.kernels.activations import ACTIVATIONS, Activation
from dasknewton.kernels.losses import Loss

MAX_DEFAULT_GROUP_SIZE = 2048
MAX_PARTITIONS = 4096

type Chunks = tuple[tuple[int, ...], ...]
type Partition = tuple[int, int, int]  # matrix index m, input group i, output group o


def divide_evenly(total: int, part_count: int) -> tuple[int, ...]:
    """Return `part_count` sizes that add up to `total` and differ by at most one."""
    return tuple(total // part_count + (index < total % part_count) for index in range(part_count))


def build_slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def assign_bins(sizes: Sequence[float], bin_count: int) -> list[int]:
    """Return a bin index for each size: in descending order of size, each goes to the least loaded bin."""
    loads, bin_indices = [0.0] * bin_count, [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        bin_indices[index] = loads.index(min(loads))
        loads[bin_indices[index]] += sizes[index]
    return bin_indices


@dataclass(frozen=True)
class Grid:
    """`groups[m]` holds the sizes of layer m's neuron groups T_m, from the input layer to the output layer."""

    groups: Chunks

    @classmethod
    def from_widths(
        cls, widths: Sequence[int], split: Sequence[int | Sequence[int]] | None = None, is_sparse: bool = False
    ) -> Self:
        """Divide each layer into the number of groups, or the group sizes, that `split` gives for it."""
        if split is None:
            counts = [-(-width // MAX_DEFAULT_GROUP_SIZE) for width in widths]
            split = [1 if is_sparse else counts[0], *counts[1:-1], 1]
        description = "-".join(map(str, widths))
        if isinstance(split, str) or not np.iterable(split) or len(split) != len(widths):
            raise ValueError(
                f"split must have {len(widths)} entries, one for each layer of the network {description} "
                f"including input and output, got {split!r}"
            )
        grid = cls(
            tuple(_parse_group_sizes(index, widths[index], entry, description) for index, entry in enumerate(split))
        )
        if (partition_count := sum(a * b for a, b in pairwise(grid.split))) > MAX_PARTITIONS:
            raise ValueError(
                f"split must give at most {MAX_PARTITIONS} partitions, got {partition_count} from {split!r}"
            )
        return grid

    @cached_property
    def widths(self) -> tuple[int, ...]:
        return tuple(map(sum, self.groups))

    @cached_property
    def split(self) -> tuple[int, ...]:
        return tuple(map(len, self.groups))

    @property
    def is_split(self) -> bool:
        return max(self.split) > 1

    @property
    def is_fused(self) -> bool:
        """Whether a pass sends whole matrices to the rows. A large split network sends activations instead."""
        return not self.is_split or self.weight_count <= config.get_max_fused_weights()

    @property
    def matrix_indices(self) -> range:
        """Matrix m connects layer m to layer m + 1."""
        return range(len(self.groups) - 1)

    @cached_property
    def weight_count(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.widths))

    @cached_property
    def partitions(self) -> tuple[Partition, ...]:
        return tuple((m, i, o) for m in self.matrix_indices for i, o in np.ndindex(self.split[m : m + 2]))

    def get_chunks(self, m: int) -> Chunks:
        """Return the chunk grid of matrix m. Its leading row holds the biases, and is in the first input group."""
        first, *others = self.groups[m]
        return (1 + first, *others), self.groups[m + 1]

    def get_block_shape(self, m: int, i: int, o: int) -> tuple[int, int]:
        rows, columns = self.get_chunks(m)
        return rows[i], columns[o]

    def get_block_slices(self, m: int, i: int, o: int) -> tuple[slice, slice]:
        rows, columns = self.get_chunks(m)
        return build_slices(rows)[i], build_slices(columns)[o]

    def join_blocks(self, blocks: Iterable[np.ndarray]) -> list[np.ndarray]:
        """Return whole matrices from `blocks` in the order of `partitions`."""
        remaining = iter(blocks)
        return [np.block([[next(remaining) for _ in right] for _ in left]) for left, right in pairwise(self.groups)]

    def assign_partitions(self, bin_count: int) -> dict[Partition, int]:
        """Return the bin index of each partition, balanced by weight count."""
        sizes = [math.prod(self.get_block_shape(*partition)) for partition in self.partitions]
        return dict(zip(self.partitions, assign_bins(sizes, bin_count)))

    def __str__(self) -> str:
        return "-".join(map(str, self.widths))


def _parse_group_sizes(layer_index: int, width: int, entry: int | Sequence[int], description: str) -> tuple[int, ...]:
    if isinstance(entry, Integral) and 1 <= int(entry) <= width:
        return divide_evenly(width, int(entry))
    sizes = entry if isinstance(entry, list | tuple) else ()
    if all(isinstance(size, Integral) and int(size) > 0 for size in sizes) and sum(sizes) == width:
        return tuple(map(int, sizes))
    raise ValueError(
        f"split for layer {layer_index} of the network {description} must be a group count from 1 to {width}, "
        f"or group sizes that add up to {width}, got {entry!r}"
    )


@dataclass(frozen=True)
class Network:
    """Everything that defines the passes, apart from the weights. `member_shape` is () or (member_count,)."""

    grid: Grid
    activation_name: str
    loss: Loss
    member_shape: tuple[int, ...] = ()

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.activation_name]
