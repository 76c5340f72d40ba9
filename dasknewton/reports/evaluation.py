"""Evaluation of a model on a `Source`, in batches of bounded size."""

from functools import partial
from typing import Any

from dasknewton.data import Rows, Schema, Source
from dasknewton.model import Model
from dasknewton.model.inference import map_source
from dasknewton.reports.metrics import BatchFunction, ClassificationEvaluation, Evaluation, RegressionEvaluation

_MAX_OUTPUT_VALUES = 2**21


def split_output_rows(row_count: int, schema: Schema) -> list[slice]:
    """Return row slices whose model outputs take at most 16 MiB each."""
    output_count = schema.n_targets if schema.classes is None else len(schema.classes)
    length = max(_MAX_OUTPUT_VALUES // output_count, 1)
    return [slice(start, start + length) for start in range(0, row_count, length)]


def evaluate_model(model: Model, source: Source) -> Evaluation:
    """Predict every row of `source`, on the active client if there is one."""

    def map_batches(function: BatchFunction) -> list[Any]:
        return [result for results in map_source(model, source, partial(_map_block, function)) for result in results]

    if model.schema.classes is None:
        return RegressionEvaluation.from_batches(source.name, map_batches)
    return ClassificationEvaluation.from_batches(source.name, map_batches, model.schema.classes)


def _map_block(function: BatchFunction, model: Model, rows: Rows) -> list[Any]:
    assert rows.y is not None
    return [
        function(model.predict_in_task(rows.x[part]), rows.y[part], None if rows.w is None else rows.w[part])
        for part in split_output_rows(len(rows.y), model.schema)
    ]
