"""The rows of each step, as a pure function of the seed and the step index, so that a retried task reads the same rows.

Blocks of the source are encoded and shuffled into *shuffle buffers*. Data that fits in memory is one buffer. Larger
data is divided into *windows*, each of which takes one block from each of many ranges of the source and is consumed
before the next. A window is several buffers, and a tile reads from one of them.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from dasknewton.graphs.grid import Grid
from dasknewton.kernels.tiles import Tile

MAX_BUFFER_COUNT = 8
_TILE_VALUE_COUNT = 160_000  # activations of one layer that fit in a core's cache
_MIN_BLOCKWISE_TASK_FLOPS = 1 << 30  # Where every product is a task, tiles must amortise the task overhead.
_MIN_PARALLEL_TILE_ROWS = 128


def derive_seed(*numbers: int) -> int:
    """Return an independent seed for each tuple of `numbers`."""
    return random.Random(repr(numbers)).getrandbits(63)


class ShuffleBuffer(NamedTuple):
    x: Any  # (rows, 1 + inputs), encoded
    y: np.ndarray  # (rows,) class indices, or (rows, targets) scaled targets
    w: np.ndarray  # (rows,), with mean magnitude 1 over the source
    fold_indices: np.ndarray  # (rows,) int8

    def take_rows(self, rows: slice | np.ndarray) -> ShuffleBuffer:
        if isinstance(rows, slice) or sparse.issparse(self.x):
            return ShuffleBuffer(*(field[rows] for field in self))
        return ShuffleBuffer(*(field.take(rows, axis=0) for field in self))


def concatenate_buffers(parts: Sequence[ShuffleBuffer]) -> ShuffleBuffer:
    if len(parts) == 1:
        return parts[0]
    x, *others = zip(*parts)
    stacked = sparse.vstack(x, format="csr") if sparse.issparse(x[0]) else np.concatenate(x)
    return ShuffleBuffer(stacked, *map(np.concatenate, others))


def fill_buffer(
    encode: Callable[[Any, int], ShuffleBuffer], block_indices: Sequence[int], row_count: int, seed: int, *blocks: Any
) -> ShuffleBuffer:
    """Encode `blocks`, which hold `row_count` rows in all, in random order and without rows of weight zero."""
    order = np.random.default_rng(seed).permutation(row_count)
    buffer: ShuffleBuffer | None = None
    filled_count, sparse_parts = 0, []
    for block_index, block in zip(block_indices, blocks):
        part = encode(block, block_index)
        if sparse.issparse(part.x):
            sparse_parts.append(part)
            continue
        buffer = buffer or ShuffleBuffer(*(np.empty((row_count, *field.shape[1:]), field.dtype) for field in part))
        for destination, field in zip(buffer, part):  # Shuffling while filling avoids a second copy of the rows.
            destination[order[filled_count : filled_count + len(part.w)]] = field
        filled_count += len(part.w)
    buffer = buffer or concatenate_buffers(sparse_parts).take_rows(order)
    return buffer if buffer.w.all() else buffer.take_rows(np.flatnonzero(buffer.w))


def assign_blocks(
    block_indices: Sequence[int], window_count: int, buffer_count: int, seed: int
) -> list[list[list[int]]]:
    """Return the blocks of each window and buffer for one epoch. Any `window_count` adjacent blocks are spread out."""
    rng = np.random.default_rng(seed)
    assigned: list[list[list[int]]] = [[[] for _ in range(buffer_count)] for _ in range(window_count)]
    for range_index, start in enumerate(range(0, len(block_indices), window_count)):
        cycle_index, buffer_index = divmod(range_index, buffer_count)
        if cycle_index % 2:  # Alternate the order, so that no buffer is biased to one end of the source.
            buffer_index = buffer_count - 1 - buffer_index
        for block_index, window_index in zip(
            block_indices[start : start + window_count], rng.permutation(window_count)
        ):
            assigned[window_index][buffer_index].append(block_index)
    return assigned


def get_tile_row_count(grid: Grid) -> int:
    """Return the rows that a fused pass processes at a time."""
    return min(max(_TILE_VALUE_COUNT // max(grid.widths[1:]), 256), 2048)


@dataclass(frozen=True)
class Tiling:
    """Rows as tiles of equal size. It depends on the row count and the network, never on the core count."""

    tile_count: int
    tile_row_count: int

    @classmethod
    def from_row_count(cls, grid: Grid, row_count: int, min_tiles: int = 2, max_tiles: int = 64) -> Self:
        """Cover at least `row_count` rows with a tile count that is a power of two."""
        preferred_rows = get_tile_row_count(grid)
        if not grid.is_fused:
            largest_block = max(math.prod(grid.get_block_shape(*partition)) for partition in grid.partitions)
            preferred_rows, min_tiles = min(max(_MIN_BLOCKWISE_TASK_FLOPS // (2 * largest_block), 1024), 4096), 1
        tile_count = min(1 << max(round(math.log2(row_count / preferred_rows)), 0), max_tiles)
        tile_count = max(tile_count, min_tiles if row_count >= min_tiles * _MIN_PARALLEL_TILE_ROWS else 1)
        return cls(tile_count, -(-row_count // tile_count))

    @property
    def row_count(self) -> int:
        return self.tile_count * self.tile_row_count


@dataclass(frozen=True)
class Cursor:
    """The `position`-th run of a tiling's rows: in the buffer's order, or with a `seed` in a new order each epoch."""

    position: int
    row_coefficient: float  # of each row in the mean that is computed
    seed: int | None = None
    with_signs: bool = False
    held_out_folds: tuple[int, ...] | None = None  # for each member, the fold whose rows get weight zero


class BatchSpec(NamedTuple):
    """The rows of one pass. `tiling` and `is_replicated` are static in a compiled function."""

    buffers: tuple[Any, ...]  # handles of shuffle buffers
    cursor: Cursor
    tiling: Tiling
    is_replicated: bool  # The buffers are copies of one buffer, not the parts of a window.

    def list_tile_arguments(self) -> list[tuple[Any, ...]]:
        """Return for each tile its buffer, and the last three arguments of `take_tile`."""
        tile_count, buffer_count = self.tiling.tile_count, len(self.buffers)
        reader_count = tile_count if self.is_replicated else max(tile_count // buffer_count, 1)
        return [
            (
                self.buffers[index * buffer_count // tile_count],
                self.tiling.tile_row_count,
                index % reader_count,
                reader_count,
            )
            for index in range(tile_count)
        ]


@lru_cache(maxsize=64)
def _draw_stride(seed: int, epoch: int, row_count: int) -> tuple[int, int]:
    rng = random.Random(derive_seed(seed, epoch))
    while math.gcd(stride := rng.randrange(1, row_count + 1), row_count) != 1:
        pass
    return stride, rng.randrange(row_count)


def _permute_rows(seed: int, start: int, count: int, row_count: int) -> np.ndarray:
    """Return a run of an infinite sequence of permutations. The buffer is shuffled, so a random stride is enough."""
    runs = [np.zeros(0, np.intp)]
    while count and row_count:
        epoch, first = divmod(start, row_count)
        stride, offset = _draw_stride(seed, epoch, row_count)
        runs.append((np.arange(first, min(first + count, row_count)) * stride + offset) % row_count)
        start, count = start + len(runs[-1]), count - len(runs[-1])
    return np.concatenate(runs)


def encode_one_hot(y: np.ndarray, output_count: int, dtype: np.dtype) -> np.ndarray:
    """Return class indices as (rows, outputs) indicators, and targets unchanged. One output means the second class."""
    if y.dtype.kind != "i":
        return y
    return (np.arange(output_count == 1, max(output_count, 2))[:, None] == y[..., None, :]).astype(dtype).mT


def take_tile(
    output_count: int, cursor: Cursor, buffer: ShuffleBuffer, row_count: int, reader_index: int, reader_count: int
) -> Tile:
    """Return tile `reader_index` of the `reader_count` tiles that read from `buffer` in one step."""
    start = (cursor.position * reader_count + reader_index) * row_count
    if cursor.seed is None:
        x, y, w, fold_indices = buffer.take_rows(slice(start, start + row_count))
    else:
        x, y, w, fold_indices = buffer.take_rows(_permute_rows(cursor.seed, start, row_count, len(buffer.w)))
    signs = None
    if cursor.with_signs:
        bits = np.random.default_rng((cursor.seed or 0) + start).integers(2, size=(output_count, len(w)))
        signs = (2 * bits.astype(w.dtype) - 1).T
    if cursor.held_out_folds is not None:
        w = w * (fold_indices != np.array(cursor.held_out_folds)[:, None])
    return Tile(x, encode_one_hot(y, output_count, w.dtype), w * cursor.row_coefficient, signs)
