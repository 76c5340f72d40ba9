"""The map from raw features to network inputs: a list of fitted feature transformers."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from dasknewton.data import Column, Schema
from dasknewton.encoding import format_v1
from dasknewton.encoding.booster import Booster
from dasknewton.encoding.category_targets import CategoryTargets
from dasknewton.encoding.context import FitContext
from dasknewton.encoding.missing_values import MissingMarkers
from dasknewton.encoding.serialization import deserialize_array, deserialize_fields, serialize_array, serialize_fields
from dasknewton.encoding.shift_detection import MIN_CHECKED_VALUES, ShiftDetector
from dasknewton.encoding.spec import STANDARD_SPEC, EncodingSpec
from dasknewton.encoding.summary import Summary
from dasknewton.encoding.transformers import DENSE_TRANSFORMERS, DenseBatch, FeatureTransformer, OnnxBatch, SparseScaler
from dasknewton.encoding.transformers.sparse_scaler import SparseBatch
from dasknewton.encoding.transformers.target_encoding import TargetEncoding

if TYPE_CHECKING:
    from dasknewton.encoding.onnx_graph import GraphBuilder

_TRANSFORMER_TYPES: tuple[type[FeatureTransformer[Any]], ...] = (*DENSE_TRANSFORMERS, SparseScaler)
_TILE_VALUES = 2**17
_MAX_CENTERING_ROWS = 4096
_MAX_SHIFT_CHECK_ROWS = 256


@dataclass(frozen=True, eq=False)
class Encoder:
    """The inputs are a column of ones for the bias, then the outputs of each transformer minus their training means.

    Dense transformers read the *dense matrix*: the raw matrix, or the `dense_columns` of sparse input. Raw values are
    rounded to the output dtype before any arithmetic, unless `precise` is set.
    """

    transformers: tuple[FeatureTransformer[Any], ...]
    markers: MissingMarkers
    shift_detector: ShiftDetector
    column_count: int  # Of the raw matrix.
    dense_columns: np.ndarray
    means: np.ndarray  # float32: 0, then the mean of each dense output. Empty if the inputs are not centred.
    factors: np.ndarray  # float32: 1, then the importance factor of each centred dense output. Empty if all are 1.
    precise: bool

    @classmethod
    def fit(
        cls,
        schema: Schema,
        summary: Summary,
        scale: bool = True,
        spec: EncodingSpec = STANDARD_SPEC,
        category_targets: CategoryTargets | None = None,
        booster: Booster | None = None,
    ) -> Encoder:
        """With `scale=False`, `spec` is ignored: numbers pass through unchanged, and a missing one is 0."""
        context = FitContext(schema, summary, spec if scale else STANDARD_SPEC, scale, category_targets, booster)
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            fitted = (transformer_type.fit_statistics(context) for transformer_type in _TRANSFORMER_TYPES)
            transformers = tuple(transformer for transformer in fitted if transformer is not None)
            if not transformers:
                raise ValueError("X has no usable feature: every column holds text that rarely or never repeats")
            markers = MissingMarkers.from_schema(schema, context.missing_sentinels)
            detector = ShiftDetector.fit_statistics(context, _collect_used_codes(transformers, markers))
        empty = np.empty(0, np.float32)
        column_count, dense_columns = len(summary.low), context.dense_columns
        encoder = cls(transformers, markers, detector, column_count, dense_columns, empty, empty, context.precise)
        if context.spec.standard_rules:
            return encoder
        factors = encoder._compute_factors(context) if spec.importance_power else empty
        return replace(encoder, means=encoder._compute_means(context.sample), factors=factors)

    @cached_property
    def width(self) -> int:
        """The number of inputs, excluding the column of ones."""
        return sum(transformer.width for transformer in self.transformers)

    @cached_property
    def sparse(self) -> bool:
        """Whether `transform` returns a CSR matrix."""
        return isinstance(self.transformers[-1], SparseScaler)

    @cached_property
    def column_indices(self) -> np.ndarray:
        """(width,) The raw column of each input."""
        return np.concatenate([self._get_raw_columns(transformer) for transformer in self.transformers])

    @cached_property
    def group_indices(self) -> np.ndarray:
        """(width,) The penalty group of each input: non-decreasing from 0, one group per transformer and column."""
        keys = [transformer.get_group_keys() for transformer in self.transformers]
        return np.concatenate([np.diff(part, prepend=-1) != 0 for part in keys]).cumsum() - 1

    @cached_property
    def input_kinds(self) -> np.ndarray:
        """(width,) The `kind` of the transformer of each input."""
        return np.repeat([item.kind for item in self.transformers], [item.width for item in self.transformers])

    @cached_property
    def has_target_encoding(self) -> bool:
        return any(isinstance(transformer, TargetEncoding) for transformer in self.transformers)

    @cached_property
    def numeric_levels(self) -> dict[int, np.ndarray]:
        """By raw column, the numeric values that are target-encoded: the argument of `CategoryTargets.from_rows`."""
        return {
            int(self.dense_columns[column]): levels
            for transformer in self.transformers
            if isinstance(transformer, TargetEncoding)
            for column, levels in transformer.get_used_levels().items()
            if column not in self.markers.categorical_columns
        }

    @cached_property
    def used_codes(self) -> dict[int, np.ndarray]:
        """By categorical column, the codes that are encoded differently from an unseen value."""
        return _collect_used_codes(self.transformers, self.markers)

    def get_feature_names(self, schema: Schema) -> list[str]:
        """Return the name of each input, such as `age`, `age:bin3` or `city=Oslo`."""
        return [
            name
            for transformer in self.transformers
            for name in transformer.get_feature_names(_get_columns(schema, self._get_raw_columns(transformer)))
        ]

    def transform(self, x: Any, dtype: DTypeLike = np.float32, fold_indices: np.ndarray | None = None) -> Any:
        """Return the (n, 1 + width) inputs of the raw matrix `x`: CSR if `self.sparse`, else a C-ordered array.

        With `fold_indices` (n,), each row is target-encoded from the labels of the other folds only.
        """
        if len(self.dense_columns) < self.column_count and not sparse.issparse(x):
            x = sparse.csr_matrix(x)
        with np.errstate(over="ignore", invalid="ignore"):
            x = self.markers.replace_markers(x) if sparse.issparse(x) else x
            dense_inputs = self._transform_dense(x, np.dtype(dtype), fold_indices)
            return self._append_sparse_inputs(dense_inputs, x) if self.sparse else dense_inputs

    def find_shifted_columns(self, x: Any, schema: Schema) -> list[str]:
        """Return a message for each column of the raw matrix `x` whose values are mostly out of range or unseen."""
        if x.shape[0] < MIN_CHECKED_VALUES:
            return []
        indices = np.linspace(0, x.shape[0] - 1, min(x.shape[0], _MAX_SHIFT_CHECK_ROWS)).astype(np.intp)
        sample = self.markers.replace_markers(x[indices])
        if sparse.issparse(sample):
            sample = self._densify_rows(sample, 0, len(indices))
        with np.errstate(over="ignore", invalid="ignore"):
            columns = _get_columns(schema, self.dense_columns)
            return self.shift_detector.find_shifted_columns(sample, columns, self.used_codes)

    def find_new_categories(self, summary: Summary, schema: Schema) -> list[str]:
        """Return the names of the categorical columns in which the summarized rows often hold unseen values."""
        if not self.used_codes:
            return []
        return self.shift_detector.find_new_categories(summary.sample.x, schema.columns, self.used_codes)

    def with_fold_statistics(self, category_targets: CategoryTargets) -> Encoder:
        """Return an encoder with the same inputs and levels for training on the rows of `category_targets`.

        Levels that are frequent in those rows get their target means from them, in training and in prediction.
        """
        transformers = tuple(
            item.with_fold_statistics(category_targets, self.dense_columns)
            if isinstance(item, TargetEncoding)
            else item
            for item in self.transformers
        )
        return replace(self, transformers=transformers)

    def without_fold_statistics(self) -> Encoder:
        """Return the encoder to keep in a model. Differences between per-fold tables would reveal single labels."""
        return replace(self, transformers=tuple(item.without_fold_statistics() for item in self.transformers))

    def build_onnx_nodes(self, graph: GraphBuilder, raw: OnnxBatch) -> str:
        """Add the nodes that compute `transform` in float32, without the column of ones, and return the result."""
        x = self.markers.build_onnx_nodes(graph, raw.x, self.column_count, raw.dtype)
        dtype = np.dtype(np.float64 if self.precise else np.float32)
        is_subset = 0 < len(self.dense_columns) < self.column_count
        dense = graph.select_columns(x, self.dense_columns) if is_subset else x
        parts = [
            transformer.build_onnx_nodes(graph, OnnxBatch(x if isinstance(transformer, SparseScaler) else dense, dtype))
            for transformer in self.transformers
        ]
        inputs = graph.add_node("Concat", *parts, axis=1)
        padding = (0, self.width + 1 - self._dense_width)
        if len(self.means):
            inputs = graph.add_node("Sub", inputs, np.pad(self.means[1:], padding))
        if len(self.factors):
            inputs = graph.add_node("Mul", inputs, np.pad(self.factors[1:], padding, constant_values=1))
        return inputs

    def to_json(self) -> dict[str, Any]:
        """Return the state as strict JSON, without fold statistics."""
        return {
            "transformers": [{"kind": item.kind, "state": item.serialize_state()} for item in self.transformers],
            "markers": serialize_fields(self.markers),
            "shift_detector": serialize_fields(self.shift_detector),
            "column_count": self.column_count,
            "dense_columns": serialize_array(self.dense_columns),
            "means": serialize_array(self.means),
            "factors": serialize_array(self.factors),
            "precise": self.precise,
        }

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> Encoder:
        """Restore the result of `to_json`, or the encoder of a format 1 model."""
        if "transformers" not in state:
            return cls(**format_v1.read_encoder_fields(state))
        types = {transformer_type.kind: transformer_type for transformer_type in _TRANSFORMER_TYPES}
        return cls(
            tuple(types[item["kind"]].from_state(item["state"]) for item in state["transformers"]),
            MissingMarkers(**deserialize_fields(state["markers"])),
            ShiftDetector(**deserialize_fields(state["shift_detector"])),
            state["column_count"],
            deserialize_array(state["dense_columns"]),
            deserialize_array(state["means"]),
            deserialize_array(state["factors"]),
            state["precise"],
        )

    @cached_property
    def _dense_slices(self) -> list[tuple[FeatureTransformer, slice]]:
        """Each dense transformer, and the columns of its outputs among the inputs."""
        transformers = self.transformers[:-1] if self.sparse else self.transformers
        stops = np.cumsum([transformer.width for transformer in transformers], dtype=int) + 1
        return [(item, slice(stop - item.width, stop)) for item, stop in zip(transformers, stops.tolist())]

    @cached_property
    def _dense_width(self) -> int:
        """The number of dense inputs, including the column of ones."""
        return 1 + sum(transformer.width for transformer, _ in self._dense_slices)

    @cached_property
    def _dense_lookup(self) -> np.ndarray:
        return _invert_indices(self.dense_columns, self.column_count)

    @cached_property
    def _sparse_lookup(self) -> np.ndarray:
        return _invert_indices(self.transformers[-1].columns, self.column_count)

    def _get_raw_columns(self, transformer: FeatureTransformer[Any]) -> np.ndarray:
        return transformer.columns if isinstance(transformer, SparseScaler) else self.dense_columns[transformer.columns]

    def _compute_means(self, dense_sample: np.ndarray) -> np.ndarray:
        dense_sample = dense_sample[:: -(-len(dense_sample) // _MAX_CENTERING_ROWS)]
        with np.errstate(over="ignore", invalid="ignore"):
            means = self._transform_dense(dense_sample, np.dtype(np.float32), None).mean(axis=0, dtype=np.float64)
        means[0] = 0
        for transformer, outputs in self._dense_slices:
            if transformer.is_centered:
                means[outputs] = 0
        return np.asarray(means, np.float32)

    def _compute_factors(self, context: FitContext) -> np.ndarray:
        column_factors = context.require_booster().compute_column_factors(context.spec.importance_power)
        factors = np.ones(self._dense_width, np.float32)
        for transformer, outputs in self._dense_slices:
            if transformer.uses_importance:
                factors[outputs] = column_factors[transformer.columns]
        return factors

    def _transform_dense(self, x: Any, dtype: np.dtype, fold_indices: np.ndarray | None) -> np.ndarray:
        """Return the dense inputs of a dense matrix, or of a CSR raw matrix whose markers have been replaced."""
        out = np.empty((x.shape[0], self._dense_width), dtype)
        if not self._dense_slices:
            return np.ones_like(out)
        arithmetic_dtype, is_sparse = np.dtype(np.float64) if self.precise else dtype, sparse.issparse(x)
        tile_rows = max(_TILE_VALUES // max(self._dense_width, len(self.dense_columns)), 16)
        for start in range(0, len(out), tile_rows):
            stop = min(start + tile_rows, len(out))
            tile = self._densify_rows(x, start, stop) if is_sparse else self.markers.replace_markers(x[start:stop])
            batch = DenseBatch(tile, arithmetic_dtype, None if fold_indices is None else fold_indices[start:stop])
            inputs = out[start:stop]
            inputs[:, 0] = 1
            for transformer, outputs in self._dense_slices:
                transformer.transform_columns(batch, inputs[:, outputs])
            if len(self.means):
                inputs -= self.means
            if len(self.factors):
                inputs *= self.factors
        return out

    def _densify_rows(self, x: Any, start: int, stop: int) -> np.ndarray:
        """Return rows `start:stop` of the dense matrix of the CSR matrix `x`."""
        entries = slice(x.indptr[start], x.indptr[stop])
        row_indices = np.arange(stop - start).repeat(np.diff(x.indptr[start : stop + 1]))
        tile = np.zeros((stop - start, len(self.dense_columns) + 1), x.dtype)  # Column -1 receives all other columns.
        tile[row_indices, self._dense_lookup[x.indices[entries]]] = x.data[entries]
        return tile[:, :-1]

    def _append_sparse_inputs(self, dense_inputs: np.ndarray, x: Any) -> Any:
        (row_count, dense_width), indptr = dense_inputs.shape, x.indptr
        batch = SparseBatch(x.data, self._sparse_lookup[x.indices])
        if not (is_kept := batch.output_indices >= 0).all():
            batch = SparseBatch(batch.values[is_kept], batch.output_indices[is_kept])
            indptr = np.cumulative_sum(is_kept, include_initial=True)[indptr]
        values = np.empty(len(batch.values), dense_inputs.dtype)
        self.transformers[-1].transform_columns(batch, values)
        starts = indptr[:-1].repeat(dense_width)
        values = np.insert(values, starts, dense_inputs.ravel())
        indices = np.insert(batch.output_indices + dense_width, starts, np.tile(np.arange(dense_width), row_count))
        indptr = indptr + dense_width * np.arange(row_count + 1)
        return sparse.csr_matrix((values, indices, indptr), shape=(row_count, 1 + self.width))


def prune_schema(schema: Schema, encoders: Iterable[Encoder]) -> Schema:
    """Return `schema` with None for each category that none of `encoders` uses. Codes do not change."""
    used_codes: dict[int, set[int]] = {column: set() for column in schema.categorical}
    for encoder in encoders:
        for column, codes in encoder.used_codes.items():
            used_codes[column].update(codes.tolist())
    columns = list(schema.columns)
    for index, kept in used_codes.items():
        categories = columns[index].categories[: max(kept, default=-1) + 1]
        pruned: Any = tuple(category if code in kept else None for code, category in enumerate(categories))
        columns[index] = replace(columns[index], categories=pruned)
    return replace(schema, columns=tuple(columns))


def _collect_used_codes(
    transformers: Iterable[FeatureTransformer[Any]], markers: MissingMarkers
) -> dict[int, np.ndarray]:
    used_codes: dict[int, np.ndarray] = {}
    categorical_columns = set(markers.categorical_columns.tolist())
    for transformer in transformers:
        for column, levels in transformer.get_used_levels().items():
            if column in categorical_columns:
                used_codes[column] = np.union1d(used_codes.get(column, levels), levels).astype(np.int64)
    return used_codes


def _get_columns(schema: Schema, indices: np.ndarray) -> list[Column]:
    return [schema.columns[index] if schema.columns else Column(f"x{index}") for index in indices.tolist()]


def _invert_indices(indices: np.ndarray, size: int) -> np.ndarray:
    """Return, for each integer below `size`, its index in `indices`, or -1."""
    inverse = np.full(size, -1, np.int32)
    inverse[indices] = np.arange(len(indices))
    return inverse
