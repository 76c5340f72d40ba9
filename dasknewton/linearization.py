"""The objective at one point θ, with its derivatives as SciPy linear operators on the blockwise engine."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from dasknewton.data import Source
from dasknewton.estimators import NewtonClassifier, NewtonRegressor
from dasknewton.graphs import passes
from dasknewton.graphs.grid import Network
from dasknewton.graphs.ops import Ops, Tiled, Vector
from dasknewton.graphs.placement import Placement
from dasknewton.graphs.sampling import BatchSpec, Cursor, ShuffleBuffer, Tiling, concatenate_buffers
from dasknewton.model import Member
from dasknewton.model.weights import flatten_matrices, split_matrices, unflatten_matrices
from dasknewton.runtime import BlockArray, Executor, compile_function
from dasknewton.runtime.compilation import list_blocks, replace_blocks
from dasknewton.session import Session
from dasknewton.solver.loader import DataLoader, build_block_encoder
from dasknewton.solver.objective import Objective, evaluate_objective
from dasknewton.solver.preparation import prepare_network
from dasknewton.solver.state import run_forward_pass
from dasknewton.solver.statistics import LabelledSource, summarize_source, summarize_targets


def linearize(
    estimator: NewtonClassifier | NewtonRegressor,
    X: Any,
    y: Any = None,
    theta: Any = None,
    rows: Any = None,
    sample_weight: Any = None,
) -> Linearization:
    """Return f(θ) = θᵀθ / 2C + the mean loss on (X, y), in the estimator's network, scaling and dtype.

    θ is flat and ordered as in (II.1): for each layer the columns of W, then b. By default it is the fitted weights,
    or the initial weights of an unfitted estimator. `rows` is the sample S of the three operators, as indices, a mask
    or a slice; the value and the gradient are always over all rows. Each attribute is computed on first access.
    """
    model, settings, session = getattr(estimator, "model_", None), estimator._resolve_settings(), Session()
    source, initializer = estimator._read_source(X, y, sample_weight, model), None
    if model is None:
        statistics, seed = summarize_source(session, source), estimator._resolve_seed() or 0
        problem = prepare_network(session, settings, source, statistics, None, seed, None)
        model, initializer = problem.model, problem.initializer
    elif model.loss == "custom" and isinstance(settings.loss, str):
        raise ValueError(
            "the model was trained with a custom loss, which is not saved: pass it to set_params(loss=...)"
        )
    if len(model.members) > 1:
        raise ValueError(
            f"estimator must be one network, got an ensemble of {len(model.members)}: pass one of its estimators_"
        )
    (member,) = model.members
    if theta is not None:
        member = replace(member, weights=unflatten_matrices(member.grid, theta, member.preprocessor.dtype))
    elif initializer:
        member = member.replace_blocks(initializer(*partition) for partition in member.grid.partitions)
    row_indices = np.arange(source.n_rows)[rows] if rows is not None else None
    if row_indices is not None and (row_indices.ndim != 1 or not len(row_indices)):
        raise ValueError(f"rows must select at least one row, as indices, a mask or a slice, got {rows!r}")
    network = Network(member.grid, member.activation, settings.resolve_loss(model.schema).loss)
    return Linearization(session, network, member, source, settings.C or getattr(estimator, "C_", None), row_indices)


class Linearization:
    """The result of `linearize`. The forward pass on S runs once, and serves every product."""

    def __init__(
        self,
        session: Session,
        network: Network,
        member: Member,
        source: Source,
        C: float | None,
        row_indices: np.ndarray | None,
    ) -> None:
        self._session, self._member, self._source, self._selected_indices = session, member, source, row_indices
        self._grid, self._dtype, runtime = member.grid, member.preprocessor.dtype, session.runtime
        self._targets = summarize_targets(session, source)
        self.C = C or float(self._targets.row_count)
        placement = Placement.from_resources(member.grid, range(runtime.worker_count), runtime.thread_count)
        self._executor = Executor(runtime, network, placement)
        self._weights = self._executor.scatter_vector(member.read_block)
        self._value: float | None = None

    @cached_property
    def theta(self) -> np.ndarray:
        return flatten_matrices(self._member.read_matrices())

    @property
    def value(self) -> float:
        """f(θ)."""
        if self._value is None:
            self._evaluate_objective(with_gradient=False)
        assert self._value is not None
        return self._value

    @cached_property
    def gradient(self) -> np.ndarray:
        """∇f(θ)."""
        return self._gather_vector(self._evaluate_objective(with_gradient=True).gradient)

    @cached_property
    def gauss_newton(self) -> LinearOperator:
        """G^S = I / C + the mean over S of Jᵀ B J."""
        return self._build_symmetric_operator(is_exact=False)

    @cached_property
    def hessian(self) -> LinearOperator:
        """The exact Hessian of f, with the mean taken over S."""
        return self._build_symmetric_operator(is_exact=True)

    @cached_property
    def jacobian(self) -> LinearOperator:
        """∂z^L/∂θ for the rows of S, concatenated: (|S| · n_L, n)."""
        shape = (len(self._row_indices) * self._grid.widths[-1], self._grid.weight_count)
        return LinearOperator(shape, self._multiply_jacobian, self._multiply_jacobian_transpose, dtype=self._dtype)

    def _evaluate_objective(self, with_gradient: bool) -> Objective:
        objective = evaluate_objective(self._executor, self._loader, self._weights, 1 / self.C, with_gradient)
        self._value = float(self._executor.gather_values(objective.value)[0])
        return objective

    def _build_symmetric_operator(self, is_exact: bool) -> LinearOperator:
        def multiply_vector(v: np.ndarray) -> np.ndarray:
            product = _multiply_curvature(
                self._executor, self._forward_cache, self._weights, self._scatter_vector(v), is_exact
            )
            return self._gather_vector(product) + np.ravel(v) / self.C

        return LinearOperator((self._grid.weight_count,) * 2, multiply_vector, multiply_vector, dtype=self._dtype)

    def _multiply_jacobian(self, v: np.ndarray) -> np.ndarray:
        tangents = _multiply_jacobian(self._executor, self._forward_cache, self._weights, self._scatter_vector(v))
        return np.concatenate([tile.T for tile in self._executor.gather_values(*list_blocks(tangents))]).ravel()

    def _multiply_jacobian_transpose(self, u: np.ndarray) -> np.ndarray:
        tile_count, row_count = self._tiling.tile_count, self._tiling.tile_row_count
        u = np.asarray(u, self._dtype).reshape(len(self._row_indices), -1)
        tiles = [u[index * row_count : (index + 1) * row_count].T.copy() for index in range(tile_count)]
        cotangent = BlockArray(((row_count,) * tile_count,), list(map(self._session.runtime.scatter_value, tiles)))
        return self._gather_vector(
            _multiply_jacobian_transpose(self._executor, self._forward_cache, self._weights, cotangent)
        )

    def _scatter_vector(self, v: np.ndarray) -> Vector:
        blocks = split_matrices(self._grid, unflatten_matrices(self._grid, v, self._dtype))
        return replace_blocks(self._weights, self._session.runtime.scatter_values(list(blocks)))

    def _gather_vector(self, vector: Vector | None) -> np.ndarray:
        return flatten_matrices(self._grid.join_blocks(self._executor.gather_values(*list_blocks(vector))))

    @cached_property
    def _loader(self) -> DataLoader:
        return DataLoader(
            self._session,
            self._executor.placement,
            LabelledSource(self._source, self._targets),
            self._member.preprocessor,
            seed=0,
        )

    @cached_property
    def _row_indices(self) -> np.ndarray:
        return np.arange(self._source.n_rows) if self._selected_indices is None else self._selected_indices

    @cached_property
    def _tiling(self) -> Tiling:
        return Tiling.from_row_count(self._grid, len(self._row_indices))

    @cached_property
    def _forward_cache(self) -> Tiled:
        source, submit = self._source, self._session.runtime.submit_call
        starts, blocks = np.cumsum([0, *source.sizes]), self._session.persist_source(source)
        order = np.argsort(self._row_indices, kind="stable")
        sorted_indices = self._row_indices[order]
        read_rows = partial(
            _read_rows, build_block_encoder(LabelledSource(source, self._targets), self._member.preprocessor)
        )
        parts = [
            submit("read", read_rows, blocks[block_index], block_index, indices - starts[block_index])
            for block_index, indices in enumerate(
                np.split(sorted_indices, np.searchsorted(sorted_indices, starts[1:-1]))
            )
            if len(indices)
        ]
        buffer = submit("read", _reorder_rows, np.argsort(order), *parts)
        cursor = Cursor(0, source.n_rows / self._targets.row_count / len(order))
        return run_forward_pass(self._executor, self._weights, BatchSpec((buffer,), cursor, self._tiling, True))


def _read_rows(encode_block: Callable[..., ShuffleBuffer], block: Any, index: int, rows: np.ndarray) -> ShuffleBuffer:
    return encode_block(block, index).take_rows(rows)


def _reorder_rows(order: np.ndarray, *parts: ShuffleBuffer) -> ShuffleBuffer:
    return concatenate_buffers(parts).take_rows(order)


@compile_function
def _multiply_curvature(ops: Ops, forward_cache: Tiled, weights: Vector, v: Vector, is_exact: bool) -> Vector:
    name, multiply = (
        ("hessian", passes.multiply_hessian) if is_exact else ("gauss-newton", passes.multiply_gauss_newton)
    )
    return ops.sum_tiles(name, multiply, forward_cache, weights, v)


@compile_function
def _multiply_jacobian(ops: Ops, forward_cache: Tiled, weights: Vector, v: Vector) -> Tiled:
    return ops.map_tiles("jacobian", passes.multiply_jacobian, forward_cache, weights, v)


@compile_function
def _multiply_jacobian_transpose(ops: Ops, forward_cache: Tiled, weights: Vector, cotangent: Tiled) -> Vector:
    return ops.sum_tiles("backward", passes.multiply_jacobian_transpose, (forward_cache, cotangent), weights)
