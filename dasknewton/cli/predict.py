"""dasknewton predict"""

from argparse import Namespace
from typing import Any

import numpy as np
import pyarrow as pa

from dasknewton.cli.inputs import get_read_options, track_rows
from dasknewton.cli.shell import print_message
from dasknewton.cli.writers import open_table_writer
from dasknewton.data import stream
from dasknewton.locations import redact_credentials
from dasknewton.model import Model, load_model
from dasknewton.outputs import check_output
from dasknewton.predictions import DriftMonitor
from dasknewton.reports.evaluation import split_output_rows


def _predict_table(model: Model, x: Any) -> pa.Table:
    schema, outputs = model.schema, model.predict_raw(x)
    if schema.classes is not None:
        label_column = {"prediction": pa.array(schema.classes.tolist()).take(outputs.argmax(axis=1))}
        names = [f"probability_{label}" for label in schema.classes.tolist()]
        outputs = outputs.astype(model.preprocessor.dtype)  # digits beyond the precision of the weights are noise
    elif schema.n_targets == 1:
        label_column, names = {}, ["prediction"]
    else:
        label_column, names = {}, [f"prediction_{name}" for name in schema.labels or range(schema.n_targets)]
    return pa.table(label_column | dict(zip(names, map(pa.array, np.ascontiguousarray(outputs.T)))))


def _join_columns(kept: pa.Table, predictions: pa.Table) -> pa.Table:
    if duplicates := sorted({*kept.column_names} & {*predictions.column_names}):
        raise ValueError(f"--keep {duplicates[0]} has the name of an output column: rename it in the input")
    return pa.table([*kept.columns, *predictions.columns], schema=pa.schema([*kept.schema, *predictions.schema]))


def main(args: Namespace) -> dict[str, Any]:
    if args.json and not args.output:
        raise ValueError("--json requires -o, because the predictions would also go to standard output")
    if args.output:
        check_output(args.output, "file", inputs=[args.model, *args.data], overwrite=args.force)
    model, options, row_count, column_names = load_model(args.model), get_read_options(args), 0, []
    drift_monitor = DriftMonitor(model)
    with (
        open_table_writer(args.output, overwrite=args.force, escape_formulas=not args.verbatim) as write_table,
        track_rows("predicting") as progress,
    ):
        for batch in stream(args.data, model.schema, keep=args.keep or (), options=options, progress=progress):
            drift_monitor.update(batch.x)
            for rows in split_output_rows(batch.x.shape[0], model.schema):
                table = _join_columns(batch.kept[rows], _predict_table(model, batch.x[rows]))
                write_table(table)
                row_count, column_names = row_count + len(table), table.column_names
        if not row_count:
            raise ValueError(f"there are no rows in {', '.join(args.data)}")
    drift_monitor.warn()
    if args.output:
        print_message(f"wrote {row_count:,} predictions to {args.output}")
    return {"output": args.output and redact_credentials(args.output), "n_rows": row_count, "columns": column_names}
