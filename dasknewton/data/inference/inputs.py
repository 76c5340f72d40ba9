"""The entry point for training, validation and test data in any container."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import numpy as np
import pandas as pd
from scipy import sparse

from dasknewton.data.inference import frames, labels
from dasknewton.data.inference.alignment import align_to_schema
from dasknewton.data.inference.categories import infer_categories
from dasknewton.data.inference.frames import FrameEncoding
from dasknewton.data.inference.labels import LabelStatistics
from dasknewton.data.inference.matrices import build_raw_matrix, check_shape, convert_arrow_table, normalize_container
from dasknewton.data.inference.partitions import (
    Partitions,
    ZarrReader,
    apply_function,
    compute_groups,
    is_zarr,
    reduce_partitions,
    split_blocks,
    split_collection,
    split_zarr,
)
from dasknewton.data.options import as_tuple
from dasknewton.data.schema import Schema, find_columns, require_columns
from dasknewton.data.source import Rows, Source, compute_block_length, get_block_slices
from dasknewton.data.storage.store import open_store
from dasknewton.errors import OptionError

_MAX_CACHED_ZARR_BYTES = 2**31


def _get_label_names(y: Any) -> tuple[str, ...]:
    if isinstance(header := getattr(y, "columns", None), pd.Index):
        return () if frames.has_default_names(header) else tuple(map(str, header))
    return (y.name,) if hasattr(y, "index") and isinstance(getattr(y, "name", None), str) else ()


def _select_targets(y: Any, schema: Schema) -> Any:
    """Return the columns of a target frame in the order of training. A frame with none of their names is unchanged."""
    names = _get_label_names(y) if getattr(y, "ndim", None) == 2 else ()
    if all(index is None for index in find_columns(schema.labels, names)):
        return y
    return y[[y.columns[index] for index in require_columns(schema.labels, names, "y")]]


def _split_vector(
    values: Any, partitions: Partitions, name: str, check: Callable[..., Any], blocks: list[slice]
) -> list[Any]:
    """Return the validated labels or weights of each block. `partitions` is empty unless `values` is lazy."""
    if values is None:
        return [None] * len(blocks)
    row_count = blocks[-1].stop
    if partitions.values:
        pairs = zip(partitions.values, partitions.offsets)
        partitions = partitions._replace(values=[apply_function("check", check, v, first_row=row) for v, row in pairs])
    else:
        values = check(np.full(row_count, values) if name == "sample_weight" and np.isscalar(values) else values)
        partitions = Partitions([values], [len(values)])
    if (length := sum(partitions.lengths)) != row_count:
        raise ValueError(f"inconsistent numbers of samples: X has {row_count:,} rows and {name} has {length:,}")
    return split_blocks(partitions, blocks)


def _summarize_labels(y: np.ndarray, w: np.ndarray | None, task: str) -> tuple[LabelStatistics, Any, Any]:
    strata = np.zeros(len(y), np.int8) if task == "regression" else y
    return LabelStatistics.from_labels(strata, w), y.shape[1:], labels.sum_labels(y)


def _read_features(partition: Any, schema: Schema, encoding: FrameEncoding | None, first_row: int, dtype: Any) -> Any:
    x = build_raw_matrix(normalize_container(partition), schema, encoding, first_row)
    return x if dtype is None else x.astype(dtype, copy=False)


def _build_rows(x: Any, y: np.ndarray | None, w: np.ndarray | None, schema: Schema) -> Rows:
    return Rows(x, None if y is None else labels.encode_labels(y, schema), w)


def _read_zarr_block(reader: ZarrReader, rows: slice, y: Any, w: Any, schema: Schema, dtype: Any) -> Rows:
    return _build_rows(_read_features(reader(rows), schema, None, rows.start, dtype), y, w, schema)


def _choose_block_dtype(X: Any) -> Any:
    """Return float64 if some block of lazy data may need it, since all blocks must have one dtype."""
    dtypes = set(X.dtypes) if hasattr(X, "dtypes") else {X.dtype}
    return (
        None if all(isinstance(dtype, np.dtype) and np.can_cast(dtype, np.float32) for dtype in dtypes) else np.float64
    )


def _build_source(
    X: Any, y: Any, w: Any, task: str, schema: Schema | None, missing: tuple[str, ...], allows_unknown_labels: bool
) -> Source:
    """Reduce over the partitions twice: for lengths and column types, then for categories and labels."""
    is_training, is_lazy = schema is None, dask.is_dask_collection(X) or is_zarr(X)
    X = X if is_lazy else normalize_container(X)
    is_frame = X.ndim == 2 and hasattr(X, "columns")
    if X.ndim == 2 and not is_frame and np.isnan(X.shape[1]):
        X = X.copy().compute_chunk_sizes()
    check_shape((1, len(X.columns)) if is_frame and is_lazy else X.shape)
    width = len(X.columns) if is_frame else int(X.shape[1])
    # Short chunks are cheap to read in every epoch. Tall chunks are read once, unless the array is too large.
    is_streamed = is_zarr(X) and (
        max(X.read_chunk_sizes[0]) <= 4 * compute_block_length(width) or X.nbytes > _MAX_CACHED_ZARR_BYTES
    )
    if is_streamed or not is_lazy:
        y, w = dask.compute(y, w, traverse=False)
        x_parts = Partitions([X], [X.shape[0]])
    else:
        x_parts = split_zarr(X) if is_zarr(X) else split_collection(X)
    y_parts, w_parts = (split_collection(v) if dask.is_dask_collection(v) else Partitions([], []) for v in (y, w))

    infers_columns = is_training and is_frame
    statistics = []
    if infers_columns:
        statistics.append(reduce_partitions("compute-statistics", frames.compute_statistics, x_parts, missing=missing))
    statistics, *lengths = compute_groups(statistics, x_parts.lengths, y_parts.lengths, w_parts.lengths)
    x_parts, y_parts, w_parts = map(Partitions, (x_parts.values, y_parts.values, w_parts.values), lengths)
    check_shape((sum(x_parts.lengths), width))
    if schema is None:
        schema = Schema(width, task, sparse=sparse.issparse(getattr(X, "_meta", X)), missing_values=missing)
    elif is_frame:
        frames.find_features(X.columns.tolist(), schema)
    else:
        frames.check_width(width, schema)
    if infers_columns:
        schema, formats = frames.infer_columns(X.columns, statistics[0], schema)

    def count_categories(candidates: dict[int, Any]) -> Any:
        count = frames.count_categories
        return reduce_partitions("count-categories", count, x_parts, candidates=candidates, missing=missing)

    blocks = get_block_slices(sum(x_parts.lengths), schema)
    ys = _split_vector(y, y_parts, "y", partial(labels.check_labels, task=task), blocks)
    ws = _split_vector(w, w_parts, "sample_weight", labels.check_weights, blocks)
    summaries, category_counts = compute_groups(
        [apply_function("count-labels", _summarize_labels, *pair, task=task) for pair in zip(ys, ws) if y is not None],
        [count_categories(dict.fromkeys(schema.categorical)) if is_training and schema.categorical else {}],
    )
    encoding, block_labels = None, [block for block, _, _ in summaries]
    if summaries and labels.has_total_row([sums for _, _, sums in summaries]):
        raise ValueError("the last row is a total row: its value of y is the sum of the others. Remove that row")
    if infers_columns:
        columns, rare = infer_categories(
            schema.columns, category_counts[0], lambda candidates: compute_groups([count_categories(candidates)])[0][0]
        )
        schema, encoding = replace(schema, columns=columns), FrameEncoding(formats, rare)
    if is_training and task == "regression":
        target_shape = summaries[0][1]
        schema = replace(schema, n_targets=target_shape[0] if target_shape else 1, flat_target=not target_shape)
    elif is_training:
        schema = replace(schema, classes=labels.infer_classes(LabelStatistics.merge(block_labels)))
    elif allows_unknown_labels and block_labels and schema.classes is not None:
        schema = labels.extend_classes(schema, LabelStatistics.merge(block_labels))
    if block_labels:
        counts, class_weights = labels.count_classes(block_labels, schema)
    else:
        counts = np.pad([[block.stop - block.start] for block in blocks], [(0, 0), (0, schema.n_strata - 1)])

    dtype = _choose_block_dtype(X) if is_lazy else None
    if is_streamed:
        rows = [
            partial(_read_zarr_block, ZarrReader.from_array(X), *item, schema, dtype) for item in zip(blocks, ys, ws)
        ]
    else:
        read = partial(apply_function, "read-features", _read_features, schema=schema, encoding=encoding, dtype=dtype)
        matrices = [read(partition, first_row=row) for partition, row in zip(x_parts.values, x_parts.offsets)]
        xs = split_blocks(x_parts._replace(values=matrices), blocks)
        rows = [apply_function("block", _build_rows, *item, schema=schema) for item in zip(xs, ys, ws)]
    return Source(
        replace(schema, labels=_get_label_names(y)) if is_training else schema,
        "the given rows",
        tuple(rows),
        counts,
        labelled=y is not None,
        rare={index: tuple(values.to_pylist()) for index, values in encoding.rare.items()} if encoding else {},
        class_weights=class_weights if block_labels else None,
    )


def _prepare_for_training(source: Source, task: str, missing: tuple[str, ...]) -> Source:
    schema = source.schema
    if not source.labelled:
        raise ValueError(f"{source.name} has no labels to train on")
    if schema.task == "regression" != task:
        raise OptionError(f"{source.name} holds regression targets: convert it with <option:task> 'classification'")
    if schema.task != task:
        schema = replace(schema, task=task, classes=None)
    if additional := tuple(value for value in missing if value not in schema.missing_values):
        schema = replace(schema, missing_values=schema.missing_values + additional)
    return align_to_schema(source, schema)


def as_source(
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    task: str,
    schema: Schema | None = None,
    missing_values: Any = None,
    allows_unknown_labels: bool = False,
) -> Source:
    """Validate data in any container and split it into blocks.

    Without `schema` it is a training set, whose types, categories and classes are inferred. With `schema` it is read
    with those, and may lack labels; `allows_unknown_labels` then appends other values of `y` to the classes.
    """
    missing = tuple(map(str, as_tuple(missing_values)))
    y = convert_arrow_table(y)
    if isinstance(X, Source | str | os.PathLike):
        if y is not None or sample_weight is not None:
            raise ValueError("a store holds its own labels and weights: pass neither y nor sample_weight with it")
        if not isinstance(X, Source) and os.path.isfile(X):
            raise ValueError(f"{X} is a file, not a store: read it with dasknewton.data.convert or read_files")
        source = X if isinstance(X, Source) else open_store(X)
        source = align_to_schema(source, schema) if schema else _prepare_for_training(source, task, missing)
    elif schema is not None:
        y = _select_targets(y, schema)
        source = _build_source(X, y, sample_weight, schema.task, schema, missing, allows_unknown_labels)
    elif y is None:
        raise ValueError("training requires y to be passed, but the target y is None")
    else:
        source = _build_source(X, y, sample_weight, task, None, missing, False)
    if schema is None:
        labels.check_trainable(source.schema, source.class_weights)
    return source
