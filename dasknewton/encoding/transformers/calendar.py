"""Daily, weekly and annual harmonics of date columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from dasknewton.data import Column
from dasknewton.encoding.context import FitContext
from dasknewton.encoding.transformers.base import DenseBatch, FeatureTransformer, OnnxBatch

if TYPE_CHECKING:
    from dasknewton.encoding.onnx_graph import GraphBuilder

PERIOD_NAMES = {86_400.0: "day", 7 * 86_400.0: "week", 365.2425 * 86_400.0: "year"}  # By length in seconds.
_MIN_CYCLES = 1.5  # With fewer cycles in the training range, a seasonal effect cannot be distinguished from a trend.


@dataclass(frozen=True, eq=False)
class CalendarHarmonics(FeatureTransformer):
    """Output i is sin(2π (harmonics[i] t / periods[i] + phases[i])) for t in seconds since 1970; 0 if t is missing."""

    kind = "calendar"
    uses_importance = False  # The booster sees only the trend of a date.

    periods: np.ndarray
    harmonics: np.ndarray
    phases: np.ndarray  # 0 for a sine, 0.25 for a cosine.

    @classmethod
    def fit_statistics(cls, context: FitContext) -> Self | None:
        outputs = []
        for column in np.flatnonzero(context.is_date):
            seconds = context.sample[:, column].astype(np.float64)
            seconds = seconds[~np.isnan(seconds)]
            for period in PERIOD_NAMES:
                if context.high[column] - context.low[column] >= _MIN_CYCLES * period:
                    # Nyquist limit: m distinct hours of the period determine m / 2 harmonics.
                    hour_count = len(np.unique(np.rint(seconds / 3600) % round(period / 3600)))
                    harmonics = range(1, min(context.spec.calendar_harmonics, hour_count // 2) + 1)
                    outputs += [(column, period, harmonic, phase) for harmonic in harmonics for phase in (0.0, 0.25)]
        return cls(*map(np.array, zip(*outputs))) if outputs else None

    def transform_columns(self, batch: DenseBatch, out: np.ndarray) -> None:
        cycles = batch.x.take(self.columns, axis=1) * (self.harmonics / self.periods) + self.phases
        cycles -= np.floor(cycles)
        values = np.sin(cycles.astype(out.dtype) * (2 * np.pi))
        out[...] = np.where(np.isnan(values), 0, values)

    def build_onnx_nodes(self, graph: GraphBuilder, batch: OnnxBatch) -> str:
        seconds = graph.add_cast(graph.select_columns(batch.x, self.columns), np.float64)
        cycles = graph.add_node("Add", graph.add_node("Mul", seconds, self.harmonics / self.periods), self.phases)
        cycles = graph.add_cast(graph.add_node("Mod", cycles, np.float64(1), fmod=1), np.float32)
        angles = graph.replace_nan(graph.add_node("Mul", cycles, np.float32(2 * np.pi)), np.float32(0))
        return graph.add_node("Sin", angles)

    def get_feature_names(self, columns: Sequence[Column]) -> list[str]:
        return [
            f"{column.name}:{PERIOD_NAMES[period]}_{'cos' if phase else 'sin'}{harmonic}"
            for column, period, harmonic, phase in zip(columns, self.periods, self.harmonics, self.phases)
        ]

    def get_group_keys(self) -> np.ndarray:
        return np.asarray(self.columns * len(PERIOD_NAMES) + np.searchsorted(list(PERIOD_NAMES), self.periods))
