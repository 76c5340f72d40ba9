"""A member that cannot be stacked, trained as a single network: any method, step rule or split, or sparse inputs."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dasknewton.data import Rows
from dasknewton.encoding import Folds
from dasknewton.graphs.grid import Network
from dasknewton.graphs.sampling import derive_seed
from dasknewton.model import Member
from dasknewton.session import Session
from dasknewton.solver.ensemble.problem import EnsembleProblem, GroupProblem
from dasknewton.solver.loop import BlockReader
from dasknewton.solver.network_trainer import NetworkState, NetworkTrainer
from dasknewton.solver.problem import NetworkProblem
from dasknewton.solver.statistics import LabelledSource, summarize_targets


class NetworkGroupTrainer(NetworkTrainer):
    """Implements `solver.ensemble.trainer.GroupTrainer` for a group of one member."""

    def __init__(self, session: Session, ensemble: EnsembleProblem, group: GroupProblem) -> None:
        (fold_index,), (initializer,) = group.fold_indices, group.initializers
        member, source = (
            replace(ensemble.types[group.type_index].member, fold_index=fold_index),
            ensemble.training.source,
        )

        def select_rows(is_validation: bool) -> LabelledSource:
            masked = replace(
                source, select=partial(_mask_fold, source.select, ensemble.folds, fold_index, is_validation)
            )
            return LabelledSource(masked, summarize_targets(session, masked), ensemble.training.folds)

        has_fold_rows = (ensemble.fold_rows.fold_indices == fold_index).any()
        problem = NetworkProblem(
            ensemble.settings,
            derive_seed(ensemble.seed, 8, fold_index),
            select_rows(is_validation=False),
            ensemble.validation or (select_rows(is_validation=True) if has_fold_rows else None),
            Network(member.grid, member.activation, ensemble.loss),
            replace(ensemble.model, members=(member,)),
            initializer,
            group.schedule,
            ensemble.baseline,
        )
        super().__init__(problem)

    def read_members(self, state: NetworkState, read_blocks: BlockReader) -> list[tuple[Member, int]]:
        result = self.build_result(state, read_blocks)
        return [(result.model.members[0], result.best_iteration or 0)]


def _mask_fold(select: Any, folds: Folds, fold_index: int, is_validation: bool, rows: Rows, block_index: int) -> Rows:
    """Give weight zero to the rows of a fold, or with `is_validation` to all others."""
    rows = select(rows, block_index)
    is_kept = (folds.assign(rows, block_index) == fold_index) == is_validation
    return rows._replace(w=np.where(is_kept, 1.0 if rows.w is None else rows.w, 0.0))
