"""Rows for the passes: batches, samples S, and iteration over all rows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from dasknewton import config
from dasknewton.data import Source
from dasknewton.encoding import NO_FOLD, Folds, Preprocessor
from dasknewton.graphs import sampling
from dasknewton.graphs.grid import Grid
from dasknewton.graphs.placement import Placement
from dasknewton.graphs.sampling import MAX_BUFFER_COUNT, BatchSpec, Cursor, ShuffleBuffer, Tiling, derive_seed
from dasknewton.session import Session, read_block
from dasknewton.solver.statistics import LabelledSource

ASSUMED_SPARSE_WIDTH = 256  # non-zeros in a sparse row, for estimates of memory and arithmetic
_TILE_ROW_MULTIPLE = 64


def build_block_encoder(rows: LabelledSource, preprocessor: Preprocessor) -> Callable[[Any, int], ShuffleBuffer]:
    """Return a function of (block, block index). It divides the weights by their mean magnitude."""
    source, targets, folds = rows
    magnitudes = targets.weight_magnitudes * (1.0 if preprocessor.class_weights is None else preprocessor.class_weights)
    if not magnitudes.sum() > 0:
        raise ValueError("Sample weights must contain at least one non-zero number: every row has weight zero")
    return partial(_encode_block, preprocessor, source.select, folds, float(magnitudes.sum() / targets.row_count))


def _encode_block(
    preprocessor: Preprocessor, select: Any, folds: Folds | None, mean_weight: float, block: Any, index: int
) -> ShuffleBuffer:
    rows, dtype = read_block(select, block, index), preprocessor.dtype
    assert rows.y is not None
    weights = preprocessor.compute_weights(rows)
    weights = np.ones(len(rows.y), dtype) if weights is None else (weights / mean_weight).astype(dtype)
    fold_indices = folds.assign(rows, index) if folds else None
    x, y = preprocessor.encoder.transform(rows.x, dtype, fold_indices), preprocessor.transform_targets(rows.y)
    return ShuffleBuffer(x, y, weights, np.full(len(y), NO_FOLD, np.int8) if fold_indices is None else fold_indices)


def estimate_encoded_bytes(row_count: int, input_count: int, is_sparse: bool, itemsize: int) -> int:
    return row_count * ((min(input_count, ASSUMED_SPARSE_WIDTH) if is_sparse else input_count) + 3) * itemsize


def estimate_buffer_bytes(encoded_bytes: int, window_bytes: int, worker_count: int) -> int:
    """Return what one worker holds: all of a small data set, or of a window its own buffers and the first."""
    if encoded_bytes <= 2 * window_bytes or worker_count == 1:  # Threads read one window ahead.
        return min(encoded_bytes, 2 * window_bytes)
    return window_bytes // min(worker_count, MAX_BUFFER_COUNT) + window_bytes // MAX_BUFFER_COUNT


def _count_windows(source: Source, preprocessor: Preprocessor) -> int:
    """Data of up to twice `dasknewton.window-bytes` stays in memory as one buffer."""
    encoder, window_bytes = preprocessor.encoder, config.get_window_bytes()
    encoded_bytes = estimate_encoded_bytes(source.n_rows, encoder.width, encoder.sparse, preprocessor.dtype.itemsize)
    max_count = sum(size > 0 for size in source.sizes) // MAX_BUFFER_COUNT
    return 1 if encoded_bytes <= 2 * window_bytes else max(min(-(-encoded_bytes // window_bytes), max_count), 1)


def get_max_pass_rows(grid: Grid) -> int:
    """Return the rows that a pass over all rows processes in one graph."""
    return 32768 if grid.is_fused else 8192


class DataLoader:
    """Keeps one window of a source on the workers. `buffer_count` must not exceed the tile count of a batch."""

    def __init__(
        self,
        session: Session,
        placement: Placement,
        rows: LabelledSource,
        preprocessor: Preprocessor,
        seed: int,
        buffer_count: int = MAX_BUFFER_COUNT,
    ) -> None:
        source = rows.source
        self.row_count, self.window_count = rows.targets.row_count, _count_windows(source, preprocessor)
        self.dtype = preprocessor.dtype
        self._runtime, self._placement, self._seed = session.runtime, placement, seed
        self._block_sizes, self._blocks = source.sizes, session.persist_source(source)
        self._encode_block = build_block_encoder(rows, preprocessor)
        self._buffer_count = 1 if self.window_count == 1 else min(buffer_count, MAX_BUFFER_COUNT)
        self._window_index: int | None = None
        self._buffers: tuple[Any, ...] = ()
        self._max_buffer_rows = 0

    def locate_batch(self, tiling: Tiling, step_index: int) -> tuple[int, int]:
        """Return the window of a step's batch, counted over all epochs, and the batch's position in it."""
        if self.window_count == 1:
            return 0, step_index
        return divmod(step_index, max(round(self.row_count / self.window_count / tiling.row_count), 1))

    def draw_batch(self, tiling: Tiling, step_index: int) -> BatchSpec:
        """Return the batch of a step. Each row occurs once in an epoch."""
        window_index, position = self.locate_batch(tiling, step_index)
        if self._runtime.is_remote and self._window_index not in (None, window_index):
            self._runtime.gather_values()  # so that a worker holds one window at a time
        self.load_window(window_index)
        return self._build_spec(
            tiling, Cursor(position, 1 / tiling.row_count, derive_seed(self._seed, 1, window_index))
        )

    def draw_sample(self, tiling: Tiling, sample_index: int, with_signs: bool) -> BatchSpec:
        """Return S: rows of the loaded window, drawn without replacement and independently for each index."""
        return self._build_spec(
            tiling, Cursor(0, 1 / tiling.row_count, derive_seed(self._seed, 2, sample_index), with_signs)
        )

    def iterate_all_rows(self, last_window_index: int = -1) -> Iterator[tuple[BatchSpec, bool]]:
        """Yield batches that cover all rows, and whether each is the last. `last_window_index` stays loaded."""
        for count in range(1, self.window_count + 1):
            if count > 1:
                self._runtime.gather_values()  # so that only one window is in memory
            self.load_window((last_window_index + count) % self.window_count)
            grid, row_count = self._placement.grid, self._max_buffer_rows * self._buffer_count
            batch_count = -(-row_count // get_max_pass_rows(grid))
            tile_count = max(Tiling.from_row_count(grid, -(-row_count // batch_count)).tile_count, self._buffer_count)
            tile_row_count = -(-row_count // (batch_count * tile_count))
            if self.window_count > 1:  # Windows differ slightly in size, and should share one template.
                tile_row_count = -(-tile_row_count // _TILE_ROW_MULTIPLE) * _TILE_ROW_MULTIPLE
            for position in range(batch_count):
                batch = self._build_spec(Tiling(tile_count, tile_row_count), Cursor(position, 1 / self.row_count))
                yield batch, (count, position + 1) == (self.window_count, batch_count)

    def load_window(self, window_index: int) -> None:
        if window_index == self._window_index:
            return
        epoch, position = divmod(window_index, self.window_count)
        nonempty_indices = [index for index, size in enumerate(self._block_sizes) if size]
        seed = derive_seed(self._seed, 3, epoch)
        assignment = sampling.assign_blocks(nonempty_indices, self.window_count, self._buffer_count, seed)[position]
        row_counts = [sum(self._block_sizes[index] for index in block_indices) for block_indices in assignment]
        buffers, worker_indices = [], self._placement.worker_indices
        for buffer_index, (block_indices, row_count) in enumerate(zip(assignment, row_counts)):
            arguments = (
                self._encode_block,
                block_indices,
                row_count,
                derive_seed(self._seed, 4, window_index, buffer_index),
            )
            fill = partial(self._runtime.submit_call, "read", sampling.fill_buffer, *arguments)
            # Each worker fills its own copy of a single buffer: one that is sent is held twice while it arrives.
            owner = worker_indices[buffer_index * len(worker_indices) // len(assignment)]
            for worker_index in worker_indices if self.window_count == 1 else [owner]:
                buffers.append(fill(*(self._blocks[index] for index in block_indices), worker_index=worker_index))
        self._window_index, self._buffers, self._max_buffer_rows = window_index, tuple(buffers), max(row_counts)

    def _build_spec(self, tiling: Tiling, cursor: Cursor) -> BatchSpec:
        return BatchSpec(self._buffers, cursor, tiling, self.window_count == 1)
