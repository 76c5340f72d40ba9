"""Validation and test rows, chosen without reading the data."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from dask.delayed import Delayed, delayed

from dasknewton.data.source import Rows, Source, count_strata, get_strata

type Select = Callable[[Rows, int], Rows]


def _select_stratified(
    select: Select, quotas: np.ndarray, seed: int, keeps_sampled: bool, rows: Rows, index: int
) -> Rows:
    """Sample `quotas[index, class]` rows of a block at random, and return either those or their complement."""
    rows = select(rows, index)
    classes, quota = get_strata(rows), quotas[index]
    shuffled = np.random.default_rng([seed, index, len(classes)]).permutation(len(classes))
    by_class = shuffled[np.argsort(classes[shuffled].astype(np.uint16), kind="stable")]
    counts = np.bincount(classes, minlength=len(quota))
    is_sampled = np.empty(len(classes), bool)
    is_sampled[by_class] = np.arange(len(classes)) < np.repeat(np.cumsum(counts) - counts + quota, counts)
    return rows.take(np.flatnonzero(is_sampled == keeps_sampled))


def _select_range(select: Select, first: int, last: int, start: int, stop: int, rows: Rows, index: int) -> Rows:
    """Select from row `start` of block `first` to row `stop` of block `last`. `index` counts from `first`."""
    index += first
    return select(rows, index).take(slice(start if index == first else 0, stop if index == last else None))


def _allocate_quotas(totals: np.ndarray, n_rows: int) -> np.ndarray:
    """Divide `n_rows` among the classes in proportion, leaving each class at least one row."""
    capacity = np.maximum(totals - 1, 0)
    exact = totals * (n_rows / totals.sum())
    quotas = np.minimum(exact.astype(np.int64), capacity)
    while shortfall := min(n_rows, capacity.sum()) - quotas.sum():
        by_remainder = np.argsort(quotas - exact, kind="stable")
        quotas[by_remainder[(quotas < capacity)[by_remainder]][:shortfall]] += 1
    return quotas


def draw(source: Source, n_rows: int, seed: int) -> tuple[Source, Source]:
    """Return (remaining rows, sample), where the sample has `n_rows` random rows, stratified by class and block.

    Every class keeps at least one remaining row, so the sample may be smaller.
    """
    if n_rows < 0:
        raise ValueError(f"n_rows must be >= 0, got {n_rows}")
    source = replace(source, class_weights=None)
    totals = source.counts.sum(axis=0)
    divisor = np.maximum(totals, 1)
    offsets = np.random.default_rng(seed).integers(divisor)
    cumulative_quotas = (np.cumsum(source.counts, axis=0) * _allocate_quotas(totals, n_rows) + offsets) // divisor
    quotas = np.diff(cumulative_quotas, axis=0, prepend=0)
    select = partial(_select_stratified, source.select, quotas.astype(np.uint16), seed)
    sample = f"a {float(f'{100 * quotas.sum() / source.n_rows:.2g}'):g}% sample"
    remaining = source.counts - quotas
    return (
        replace(source, name=f"{source.name} without {sample}", counts=remaining, select=partial(select, False)),
        replace(source, name=f"{sample} of {source.name}", counts=quotas, select=partial(select, True)),
    )


def _count_selected_rows(rows: Rows, select: Select, index: int, stratum_count: int) -> np.ndarray:
    return count_strata(select(rows, index), stratum_count)


def slice_rows(source: Source, start: int, stop: int) -> Source:
    """Return the rows from `start` up to `stop`, in source order."""
    if not 0 <= start < stop <= source.n_rows:
        raise ValueError(f"rows {start:,} to {stop:,} are not among the {source.n_rows:,} of {source.name}")
    offsets = np.cumsum([0, *source.sizes])
    first, last = (int(np.searchsorted(offsets, row, side="right")) - 1 for row in (start, stop - 1))
    select = partial(_select_range, source.select, first, last, int(start - offsets[first]), int(stop - offsets[last]))
    if stop == source.n_rows:
        name = f"the last {stop - start:,} rows of {source.name}"
    elif start == 0:
        name = f"the first {stop:,} rows of {source.name}"
    else:
        name = f"rows {start + 1:,} to {stop:,} of {source.name}"
    blocks, counts = source.blocks[first : last + 1], source.counts[first : last + 1].copy()
    part = replace(source, name=name, blocks=blocks, counts=counts, select=select, class_weights=None)
    for index in {0, last - first}:
        if isinstance(block := blocks[index], Delayed):
            count = partial(_count_selected_rows, select=select, index=index, stratum_count=counts.shape[1])
            counts[index] = delayed(count, name="count-rows")(block).compute()
        else:
            counts[index] = count_strata(part.read(index), counts.shape[1])
    return part
