"""Measure how CPU time and peak memory grow with rows, columns and classes. Exits with 1 if a limit is exceeded.

Each operation runs at two sizes, each in a new process. Peak memory is read from /proc, which requires Linux.
"""

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from dasknewton import NewtonClassifier, cli, load
from dasknewton.data.simulate import collisions
from workflows.measurement import call_in_subprocess, read_memory_megabytes
from workflows.results import Results, add_result_options, build_parser, format_section

type Operation = Callable[[], object]
type Measurement = dict[str, float]

MANY_CLASSES, WIDE_COLUMNS = 500, 1505


@dataclass(frozen=True)
class Limit:
    """A bound on the growth of `metric` from the small size to the large one: on its ratio, or on its difference."""

    metric: str
    value: float
    is_ratio: bool = False

    def is_satisfied(self, small: Measurement, large: Measurement) -> bool:
        return large[self.metric] < (
            small[self.metric] * self.value if self.is_ratio else small[self.metric] + self.value
        )

    def __str__(self) -> str:
        growth = f"× {self.value:g}" if self.is_ratio else f"+ {self.value:g} MB"
        return f"{'memory' if self.metric == 'megabytes' else 'CPU time'} {growth}"


@dataclass(frozen=True)
class Case:
    """`prepare(size)` writes the inputs to the working directory, and returns the picklable operation to measure."""

    title: str
    prepare: Callable[[int], Operation]
    sizes: tuple[int, int]
    limit: Limit = Limit("megabytes", 200)


def run_command(command_line: str) -> None:
    with open(os.devnull, "w") as null, redirect_stdout(null), redirect_stderr(StringIO()) as errors:
        if cli.main(command_line.split()):
            raise RuntimeError(errors.getvalue())


def make_classifier() -> NewtonClassifier:
    return NewtonClassifier(hidden_layer_sizes=(16,), max_iter=2, random_state=0, verbose=False)


def make_text_table(row_count: int) -> pd.DataFrame:
    """Return two numeric columns, a label, and a column `note` of distinct 5 kB values."""
    index = np.arange(row_count)
    notes = [f"{row} " + "word " * 1000 for row in index]
    return pd.DataFrame({"a": index % 7 + 0.5, "b": index % 3, "note": notes, "y": index % 2})


def make_multiclass_data(row_count: int, class_count: int = MANY_CLASSES) -> tuple[pd.DataFrame, np.ndarray]:
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, 2)).round(1), columns=["a", "b"])
    return X, np.arange(row_count) % class_count


def prepare_text_conversion(row_count: int) -> Operation:
    make_text_table(row_count).to_csv("data.csv", index=False)
    return partial(run_command, "convert data.csv data.zarr --label y")


def prepare_kept_text(row_count: int) -> Operation:
    table = make_text_table(row_count)
    make_classifier().fit(table[["a", "b"]][:1000], table["y"][:1000]).save("model.zarr")
    pq.write_table(pa.Table.from_pandas(table), "data.parquet", row_group_size=5000)
    return partial(run_command, "predict model.zarr data.parquet --keep note")


def prepare_multiclass_command(command: str, row_count: int) -> Operation:
    X, y = make_multiclass_data(2000)
    make_classifier().fit(X, pd.Series(y, name="y")).save("model.zarr")
    X, y = make_multiclass_data(row_count)
    X.assign(y=y).to_csv("data.csv", index=False)
    return partial(run_command, f"{command} model.zarr data.csv")


def predict_and_score(X: pd.DataFrame, y: np.ndarray) -> None:
    classifier = load("model.zarr")
    classifier.predict(X)
    classifier.score(X, y)


def prepare_multiclass_scoring(row_count: int) -> Operation:
    make_classifier().fit(*make_multiclass_data(2000)).save("model.zarr")
    return partial(predict_and_score, *make_multiclass_data(row_count))


def prepare_default_fit(row_count: int) -> Operation:
    return partial(NewtonClassifier(random_state=0, verbose=False).fit, *collisions(row_count))


def prepare_multiclass_fit(class_count: int) -> Operation:
    return partial(make_classifier().fit, *make_multiclass_data(12_000, class_count))


def prepare_sparse_training(column_count: int) -> Operation:
    """The file has 2,000 non-zeros at any width."""
    rng, stride = np.random.default_rng(0), column_count // 10_000
    rows = (stride * np.sort(rng.choice(10_000, 10, replace=False) + 1) for _ in range(200))
    lines = (f"{index % 2} {' '.join(f'{column}:1' for column in row)}\n" for index, row in enumerate(rows))
    Path("data.svm").write_text("".join(lines))
    return partial(run_command, "train data.svm --max-iter 3 -o model.zarr")


def prepare_multiple_labels(label_count: int) -> Operation:
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(50, WIDE_COLUMNS)).round(2)).add_prefix("band_")
    table.to_csv("data.csv", index=False)
    return partial(run_command, f"convert data.csv data.zarr --label {','.join(table.columns[-label_count:])}")


def prepare_categorical_prediction(column_count: int) -> Operation:
    codes = np.random.default_rng(0).integers(0, 2, (column_count, 8000))
    X = pd.DataFrame({f"snp_{index}": pd.Categorical.from_codes(row, ["AA", "AG"]) for index, row in enumerate(codes)})
    return partial(make_classifier().fit(X[:100], np.arange(100) % 2).predict, X)


CASES = {
    "fit-rows": Case(
        "default `fit`: rows of collisions",
        prepare_default_fit,
        (200_000, 2_000_000),
        Limit("cpu_seconds", 10, is_ratio=True),
    ),
    "convert-text": Case("`convert`: rows of 5 kB text", prepare_text_conversion, (1500, 15_000)),
    "keep-text": Case("`predict --keep`: rows of 5 kB text in Parquet", prepare_kept_text, (5000, 50_000)),
    **{
        f"{command}-classes": Case(
            f"`{command}`: rows, with 500 classes", partial(prepare_multiclass_command, command), (12_000, 120_000)
        )
        for command in ("predict", "evaluate")
    },
    "score-classes": Case("`score`: rows, with 500 classes", prepare_multiclass_scoring, (15_000, 150_000)),
    "fit-classes": Case("`fit`: classes", prepare_multiclass_fit, (1500, 6000), Limit("megabytes", 6, is_ratio=True)),
    "sparse-width": Case(
        "`train`: empty sparse columns", prepare_sparse_training, (10_000, 100_000), Limit("megabytes", 250)
    ),
    "label-columns": Case(
        "`convert`: labels of 1,505 columns", prepare_multiple_labels, (1, 1500), Limit("cpu_seconds", 4, is_ratio=True)
    ),
    "categorical-columns": Case(
        "`predict`: categorical columns",
        prepare_categorical_prediction,
        (150, 1500),
        Limit("cpu_seconds", 20, is_ratio=True),
    ),
}


def measure_operation(operation: Operation) -> Measurement:
    initial_megabytes, start_time = read_memory_megabytes("VmRSS"), time.process_time()
    operation()
    return {"cpu_seconds": time.process_time() - start_time, "megabytes": read_memory_megabytes() - initial_megabytes}


def measure_case(case: Case) -> list[Measurement]:
    measurements = []
    for size in case.sizes:
        with TemporaryDirectory() as directory, chdir(directory):
            measurements.append(call_in_subprocess(measure_operation, case.prepare(size)))
    return measurements


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser("workflows.benchmarks.growth", __doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    add_result_options(parser, "runs/growth")
    args = parser.parse_args(argv)
    results, rows = Results(args.out / "results.json", args.redo), []
    for name in args.cases:
        case = CASES[name]
        if not args.report_only:
            results.measure(name, case.sizes, partial(measure_case, case))
        if measurements := results.get(name):
            rows.append(
                [
                    case.title,
                    " to ".join(f"{size:,}" for size in case.sizes),
                    " to ".join(f"{measurement['cpu_seconds']:.2f}" for measurement in measurements),
                    " to ".join(f"{measurement['megabytes']:.0f}" for measurement in measurements),
                    case.limit,
                    "yes" if case.limit.is_satisfied(*measurements) else "no",
                ]
            )
    header = ["Operation", "Size", "CPU seconds", "Peak MB above idle", "Limit", "Within limit"]
    description = (
        "Each size runs in a new process. The limit applies to the growth from the small size to the large one."
    )
    results.write_report("Growth", [format_section("CPU time and peak memory", description, header, rows)])
    return int(any(row[-1] == "no" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
