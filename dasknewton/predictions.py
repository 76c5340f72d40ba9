"""A model's predictions for any container: eager for data in memory, and lazy for Dask collections."""

import os
import uuid
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd

from dasknewton import data
from dasknewton.data import Rows, Source
from dasknewton.data.inference.frames import check_width
from dasknewton.data.inference.matrices import check_shape
from dasknewton.data.inference.partitions import is_zarr
from dasknewton.data.source import stack_matrices
from dasknewton.kernels.blas import single_blas_thread
from dasknewton.model import Model
from dasknewton.model.inference import map_source

type Decode = Callable[[Model, np.ndarray], np.ndarray]  # from the (rows, outputs) result of a model to a prediction

_MAX_OUTPUT_BYTES = 2**24
_SAMPLE_ROW_COUNT, _SAMPLE_BLOCK_COUNT = 256, 4


class DriftMonitor:
    """Samples evenly spaced raw rows, and warns of each column whose values are mostly out of range or unseen."""

    def __init__(self, model: Model) -> None:
        self.model, self.row_count, self.stride = model, 0, 1
        self.samples: list[Any] = []

    def update(self, x: Any) -> None:
        while self.row_count + x.shape[0] > 2 * _SAMPLE_ROW_COUNT * self.stride:
            self.samples, self.stride = self.samples and [stack_matrices(self.samples)[::2]], 2 * self.stride
        self.samples.append(x[-self.row_count % self.stride :: self.stride].copy())
        self.row_count += x.shape[0]

    def warn(self) -> None:
        if self.row_count:
            _warn_of_drift(self.model, stack_matrices(self.samples))


def _warn_of_drift(model: Model, x: Any, is_in_task: bool = False) -> None:
    for message in model.encoder.find_shifted_columns(x, model.schema):
        if is_in_task:
            import distributed

            distributed.warn(message)  # A worker forwards this to its clients.
        else:
            warnings.warn(message, UserWarning, skip_file_prefixes=(os.path.dirname(__file__),))


def get_outputs(model: Model, outputs: np.ndarray) -> np.ndarray:
    return outputs


def decode_class_codes(model: Model, outputs: np.ndarray) -> np.ndarray:
    return np.asarray(outputs.argmax(axis=1))


def decode_labels(model: Model, outputs: np.ndarray) -> np.ndarray:
    """Return labels as the user provided them, or targets in the shape that `y` had."""
    if model.schema.classes is not None:
        return np.asarray(model.schema.classes[outputs.argmax(axis=1)])
    return outputs[:, 0] if model.schema.flat_target else outputs


def _count_outputs(model: Model) -> int:
    return model.schema.n_targets if model.schema.classes is None else len(model.schema.classes)


def predict_batches(model: Model, x: Any, decode: Decode, is_in_task: bool = True) -> np.ndarray:
    """Return the decoded outputs for the raw matrix `x`, holding at most `_MAX_OUTPUT_BYTES` of outputs at a time."""
    predict_outputs = model.predict_in_task if is_in_task else model.predict_raw
    row_count, batch_size = x.shape[0], max(_MAX_OUTPUT_BYTES // (8 * _count_outputs(model)), 1)
    if 0 < row_count <= batch_size:
        return decode(model, predict_outputs(x))
    empty = _predict_empty(model, decode)
    result = np.empty((row_count, *empty.shape[1:]), empty.dtype)
    for start in range(0, row_count, batch_size):
        result[start : start + batch_size] = decode(model, predict_outputs(x[start : start + batch_size]))
    return result


def _predict_empty(model: Model, decode: Decode) -> np.ndarray:
    return decode(model, np.empty((0, _count_outputs(model))))


def predict(model: Model, X: Any, decode: Decode) -> Any:
    if not isinstance(X, np.ndarray | pd.DataFrame):
        if isinstance(X, Source | str | os.PathLike) or is_zarr(X):
            source, monitor = data.as_source(X, task=model.schema.task, schema=model.schema), DriftMonitor(model)
            for index in range(0, len(source.blocks), -(-len(source.blocks) // _SAMPLE_BLOCK_COUNT)):
                monitor.update(source.read(index).x)
            monitor.warn()
            return predict_source(model, source, decode).x
        if dask.is_dask_collection(X):
            return (_predict_dask_array if isinstance(X, da.Array) else _predict_dask_frame)(model, X, decode)
    _warn_of_drift(model, x := data.read_features(X, model.schema))
    return predict_batches(model, x, decode, is_in_task=False)


def predict_labels(model: Model, X: Any) -> Any:
    return predict(model, X, decode_labels)


def predict_probabilities(model: Model, X: Any) -> Any:
    return predict(model, X, get_outputs)


def predict_source(model: Model, source: Source, decode: Decode = get_outputs) -> Rows:
    """Return the rows of `source` with the decoded outputs in place of the features."""
    return data.concatenate(map_source(model, source, partial(_predict_rows, decode)))


def _predict_rows(decode: Decode, model: Model, rows: Rows) -> Rows:
    return rows._replace(x=predict_batches(model, rows.x, decode))


def _predict_partition(partition: Any, model: Model, decode: Decode) -> np.ndarray:
    if not partition.shape[0]:
        return _predict_empty(model, decode)
    _warn_of_drift(model, x := data.read_features(partition, model.schema), is_in_task=True)
    with single_blas_thread:
        return predict_batches(model, x, decode)


def _predict_dask_array(model: Model, X: da.Array, decode: Decode) -> da.Array:
    check_shape((1, *X.shape[1:]))
    if not np.isnan(X.shape[1]):
        check_width(int(X.shape[1]), model.schema)
    meta, shared = _predict_empty(model, decode), dask.delayed(model, name=f"model-{uuid.uuid4().hex}", traverse=False)
    index, new_axes = ("rk", {"k": meta.shape[1]}) if meta.ndim == 2 else ("r", {})
    arguments = X, "rc", shared, None, decode, None
    return da.blockwise(
        _predict_partition, index, *arguments, new_axes=new_axes, concatenate=True, meta=meta, token="predict"
    )


def _predict_dask_frame(model: Model, X: Any, decode: Decode) -> Any:
    """Return a series or frame with the index and partitions of `X`."""
    predict_frame = partial(_predict_frame, model=model, decode=decode)
    return X.map_partitions(predict_frame, meta=predict_frame(X._meta))


def _predict_frame(partition: Any, model: Model, decode: Decode) -> Any:
    values, schema = _predict_partition(partition, model, decode), model.schema
    if values.ndim == 1:
        dtype = "str" if values.dtype.kind in "OU" else None  # An empty partition would otherwise have another dtype.
        return pd.Series(values, partition.index, dtype, name=schema.labels[0] if schema.labels else None)
    names = (list(schema.labels) or None) if schema.classes is None else schema.classes
    return pd.DataFrame(values, partition.index, names)
