"""A fitted model: a weighted list of networks, which needs no cluster and no scikit-learn to predict."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from typing import Any, NamedTuple, Self

import numpy as np

from dasknewton.data import Schema
from dasknewton.encoding import Encoder, Preprocessor
from dasknewton.graphs.sampling import get_tile_row_count
from dasknewton.kernels.losses import LINKS
from dasknewton.model.member import Member
from dasknewton.model.weights import ZarrWeightStore
from dasknewton.runtime import create_local_runtime

_STORED_TILE_ROWS = 4096
_TILES_PER_TASK = 32
_MAX_FLOAT64_ROWS, _MAX_FLOAT64_WEIGHTS = 32, 100_000


class _MemberStack(NamedTuple):
    """Adjacent members of one encoder and shape, which are evaluated in one pass."""

    first_member: Member
    weights: list[Any]  # with a leading member axis if there are several members


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    schema: Schema
    members: tuple[Member, ...]
    loss: str  # the name of a built-in loss, or "custom"
    link: str  # a key of `LINKS`
    member_weights: tuple[float, ...] = (1.0,)

    @property
    def preprocessor(self) -> Preprocessor:
        """The first member's. All members share its dtype, target scaling and class weights."""
        return self.members[0].preprocessor

    @property
    def encoder(self) -> Encoder:
        return self.preprocessor.encoder

    @property
    def has_weight_store(self) -> bool:
        return any(isinstance(member.weights, ZarrWeightStore) for member in self.members)

    def load_weights(self) -> Self:
        """Return this model with all weights in memory."""
        return replace(self, members=tuple(replace(member, weights=member.read_matrices()) for member in self.members))

    def predict_raw(self, x: Any) -> np.ndarray:
        """Return the float64 probabilities (rows, classes) or targets (rows, targets) of a raw feature matrix."""
        row_count, tile_row_count = x.shape[0], self._tile_row_count
        if row_count <= _MAX_FLOAT64_ROWS and self._float64_stacks:
            return self._predict_tile(x, self._float64_stacks, is_float64=True)
        if row_count <= tile_row_count or self.has_weight_store:
            return self.predict_in_task(x)
        runtime = create_local_runtime()
        task_rows = min(-(-row_count // (runtime.thread_count * tile_row_count)), _TILES_PER_TASK) * tile_row_count
        parts = (x[start : start + task_rows] for start in range(0, row_count, task_rows))
        return np.concatenate(
            runtime.gather_values([runtime.submit_call("predict", self.predict_in_task, part) for part in parts])
        )

    def predict_in_task(self, x: Any) -> np.ndarray:
        """Like `predict_raw`, in the calling thread."""
        starts = range(0, max(x.shape[0], 1), self._tile_row_count)
        return np.concatenate([self._predict_tile(x[start : start + starts.step], self._stacks) for start in starts])

    def describe_networks(self) -> str:
        """Return the members' layer widths, such as `6 x 90-64-64-1, 28-192-1`."""
        counts = Counter(str(member.grid) for member in self.members)
        return ", ".join(f"{count} x {widths}" if count > 1 else widths for widths, count in counts.items())

    def _predict_tile(self, x: Any, stacks: list[_MemberStack], is_float64: bool = False) -> np.ndarray:
        preprocessor, member_weights, terms = self.preprocessor, iter(self.member_weights), []
        for member, weights in stacks:
            inputs = member.preprocessor.encoder.transform(x, preprocessor.dtype)
            outputs = member.compute_outputs(inputs.astype(np.float64) if is_float64 else inputs, weights)
            outputs = outputs if outputs.ndim == 3 else outputs[None]
            # The members' rows are concatenated, since a link takes a (rows, outputs) array.
            values = LINKS[self.link](member.preprocessor.invert_outputs(np.hstack(outputs, dtype=np.float64)).T)
            terms.append(
                np.einsum(
                    "m,kmr->kr",
                    list(islice(member_weights, len(outputs))),
                    values.T.reshape(values.shape[1], len(outputs), x.shape[0]),
                ).T
            )
        predictions = sum(terms[1:], terms[0])
        if self.schema.classes is not None:
            return predictions
        return predictions * preprocessor.target_scale + preprocessor.target_shift

    @cached_property
    def _stacks(self) -> list[_MemberStack]:
        def get_stack_key(member: Member) -> Any:
            is_stackable = isinstance(member.weights, list) and not member.preprocessor.encoder.sparse
            return (member.preprocessor, member.grid, member.activation) if is_stackable else member

        return [_stack_members(list(members)) for _, members in groupby(self.members, get_stack_key)]

    @cached_property
    def _float64_stacks(self) -> list[_MemberStack] | None:
        """Small networks in float64. BLAS rounds one row differently from several, which shows in float32."""
        if self.has_weight_store or any(member.grid.weight_count > _MAX_FLOAT64_WEIGHTS for member in self.members):
            return None
        return [
            stack._replace(weights=[matrix.astype(np.float64) for matrix in stack.weights]) for stack in self._stacks
        ]

    @cached_property
    def _tile_row_count(self) -> int:
        if self.has_weight_store:
            return _STORED_TILE_ROWS
        return max(min(get_tile_row_count(member.grid) for member in self.members) // len(self.members), 256)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __repr__(self) -> str:
        return f"<Model {self.describe_networks()}, {self.loss}>"


def _stack_members(members: list[Member]) -> _MemberStack:
    if len(members) == 1:
        return _MemberStack(members[0], members[0].list_operands())
    return _MemberStack(members[0], list(map(np.stack, zip(*(member.read_matrices() for member in members)))))
