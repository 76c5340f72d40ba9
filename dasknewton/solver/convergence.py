"""Decisions between rounds, made from the history alone: to continue, to roll back, or to stop."""

import math
from statistics import median
from typing import NamedTuple, Self

from dasknewton.solver.state import Baseline, Record, Restart

MAX_ROLLBACKS = 12
_MAX_OVERFIT_CHECKS = 5


class ConvergenceMonitor(NamedTuple):
    restart: Restart = Restart()
    first_loss: float | None = None  # or the baseline loss, if that is higher
    lowest_loss: float | None = None
    best_iteration: int | None = None  # by validation loss
    best_loss: float | None = None
    overfit_count: int = 0  # consecutive validation losses that were well above `best_loss`

    def detect_divergence(self, records: list[Record], baseline: Baseline, iteration: int) -> tuple[Self, bool]:
        """Return the new monitor, and whether a round overflowed or ended with a loss well above the lowest."""
        losses = [baseline.normalize_loss(record.get("objective", record["loss"])) for record in records]
        restart = Restart(iteration, self.restart.rollback_count + 1)
        if not all(map(math.isfinite, losses)):
            return self._replace(restart=restart), True
        first_loss, lowest_loss = self.first_loss, self.lowest_loss
        if first_loss is None or lowest_loss is None:
            lowest_loss = float(losses[0])
            first_loss = max(abs(lowest_loss), baseline.loss if math.isfinite(baseline.loss) else 0.0)
        final_loss = median(losses[len(losses) // 2 :])
        if final_loss > lowest_loss + abs(lowest_loss) + first_loss / 2:
            lowest_loss += abs(lowest_loss) / 2  # The lowest loss may have come from one easy batch.
            return self._replace(restart=restart, first_loss=first_loss, lowest_loss=lowest_loss), True
        return self._replace(first_loss=first_loss, lowest_loss=min(lowest_loss, final_loss)), False

    def record_validation(self, loss: float, iteration: int) -> Self:
        best_loss = math.inf if self.best_loss is None else self.best_loss
        if loss < best_loss:
            return self._replace(best_iteration=iteration, best_loss=loss, overfit_count=0)
        return self._replace(overfit_count=self.overfit_count + 1 if loss > best_loss + abs(best_loss) / 4 else 0)

    def get_stop_reason(self, is_finished: bool) -> str | None:
        rollback_count = self.restart.rollback_count
        if rollback_count >= MAX_ROLLBACKS or (is_finished and self.lowest_loss is None):
            return (
                f"diverged: {rollback_count} rounds of steps were rolled back, and the weights are the last stable "
                "ones. Check for very large feature values or sample weights, and keep scale=True"
            )
        if self.overfit_count >= _MAX_OVERFIT_CHECKS and not is_finished:
            return f"validation: the loss stayed well above its minimum at iteration {self.best_iteration}"
        return None
