"""A data set as fixed blocks of rows, in memory, in a store or in a Dask graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.delayed import Delayed
from scipy import sparse

from dasknewton.data.schema import Schema

_BLOCK_VALUES = 2**18
_SPARSE_BLOCK_ROWS = 4096
_BLOCKS_PER_COMPUTE = 128


class Rows(NamedTuple):
    x: Any  # (n, d) raw features: float32 or float64, dense or CSR; NaN is missing
    y: np.ndarray | None = None  # (n,) int32 class codes, or (n, k) float64 targets
    w: np.ndarray | None = None  # (n,) float64

    def take(self, indices: slice | np.ndarray) -> Rows:
        return Rows(
            self.x[indices], None if self.y is None else self.y[indices], None if self.w is None else self.w[indices]
        )


def compute_block_length(n_features: int, is_sparse: bool = False) -> int:
    """Return the row count of a block: a power of two that gives about 1 MiB of float32."""
    if is_sparse:
        return _SPARSE_BLOCK_ROWS
    return 1 << (min(max(_BLOCK_VALUES // n_features, 64), 16384).bit_length() - 1)


def get_block_slices(row_count: int, schema: Schema) -> list[slice]:
    length = compute_block_length(schema.n_features, schema.sparse)
    return [slice(start, min(start + length, row_count)) for start in range(0, row_count, length)]


def stack_matrices(parts: Sequence[Any]) -> Any:
    """Concatenate dense or sparse matrices along their rows."""
    if len(parts) == 1:
        return parts[0]
    return sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else np.concatenate(parts)


def convert_layout(x: Any, is_sparse: bool) -> Any:
    """Return a dense or CSR matrix as CSR if `is_sparse`, and otherwise as a C-contiguous array."""
    if sparse.issparse(x):
        return x if is_sparse else x.toarray()
    return sparse.csr_matrix(x) if is_sparse else np.ascontiguousarray(x)


def concatenate(blocks: Sequence[Rows]) -> Rows:
    return Rows(*(None if parts[0] is None else stack_matrices(parts) for parts in zip(*blocks)))


def regroup_rows(parts: Iterable[Rows], length: int) -> Iterator[Rows]:
    """Yield the rows of `parts` in blocks of `length` rows; the last block may be shorter."""
    pending: list[Rows] = []
    capacity = length
    for part in parts:
        start, row_count = 0, part.x.shape[0]
        while start < row_count:
            step = min(capacity, row_count - start)
            pending.append(part.take(slice(start, start + step)))
            start, capacity = start + step, capacity - step
            if not capacity:
                yield concatenate(pending)
                pending, capacity = [], length
    if pending:
        yield concatenate(pending)


def get_strata(rows: Rows) -> np.ndarray:
    """Return each row's class code, or zeros if there are no classes."""
    return rows.y if rows.y is not None and rows.y.dtype.kind == "i" else np.zeros(rows.x.shape[0], np.int32)


def count_strata(rows: Rows, stratum_count: int) -> np.ndarray:
    return np.bincount(get_strata(rows), minlength=stratum_count)


def select_all_rows(rows: Rows, index: int) -> Rows:
    return rows


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """Rows split into blocks by their global index, so that the same data gives the same blocks from any container.

    A block is `Rows` in memory, a small picklable callable that reads them, or a `Delayed`. `select` is applied to a
    block once it is loaded, and `counts[i, c]` is the number of rows of class c that block i then has.

    `rare` lists, for a categorical column, the values too rare to be categories; the i-th has the code -2 - i. They
    are unknown to a model trained on this source, but may be categories of another model.
    """

    schema: Schema
    name: str
    blocks: tuple[Rows | Callable[[], Rows] | Delayed, ...]
    counts: np.ndarray
    select: Callable[[Rows, int], Rows] = select_all_rows
    labelled: bool = True
    rare: dict[int, tuple[str, ...]] = field(default_factory=dict)
    class_weights: np.ndarray | None = None  # total weight of each class, where it is known without reading

    @classmethod
    def from_rows(cls, schema: Schema, name: str, rows: Rows) -> Source:
        """Return a source whose blocks are views of `rows`."""
        blocks = tuple(rows.take(part) for part in get_block_slices(rows.x.shape[0], schema))
        counts = np.array([count_strata(block, schema.n_strata) for block in blocks])
        return cls(schema, name, blocks, counts, labelled=rows.y is not None)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.counts.sum(axis=1).tolist())

    @property
    def n_rows(self) -> int:
        return sum(self.sizes)

    @property
    def class_counts(self) -> np.ndarray | None:
        return self.counts.sum(axis=0) if self.labelled and self.schema.classes is not None else None

    def read(self, index: int) -> Rows:
        """Load one block into this process."""
        block = self.blocks[index]
        if isinstance(block, Delayed):
            return self.select(Rows(*block.compute()), index)
        return self.select(block if isinstance(block, Rows) else block(), index)

    def read_all(self) -> Iterator[Rows]:
        """Load the blocks into this process in turn. Lazy ones are computed in groups, since they share inputs."""
        for first in range(0, len(self.blocks), _BLOCKS_PER_COMPUTE):
            group = self.blocks[first : first + _BLOCKS_PER_COMPUTE]
            if all(isinstance(block, Delayed) for block in group):
                yield from (self.select(Rows(*rows), first + i) for i, rows in enumerate(dask.compute(*group)))
            else:
                yield from map(self.read, range(first, first + len(group)))

    def gather(self) -> Rows:
        """Load every row into this process."""
        return concatenate(list(self.read_all()))

    def __repr__(self) -> str:
        return f"<Source {self.name}: {self.n_rows:,} rows of {self.schema.n_features:,} features>"
