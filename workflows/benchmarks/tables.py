"""Compare default dasknewton with default CatBoost and LightGBM on the Parquet tables of a directory.

The label is the column `target`: numbers for regression, text for classification. The first rows, at most three
quarters, are the training set, and all others the test set. Each run is appended to OUT/results.jsonl, and is reused
while its table, parameters, library version and machine are unchanged. The summary is written to OUT/report.md.

The other trainers are in the `peers` extra.
"""

import argparse
import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd
from dask.system import CPU_COUNT
from pandas.api import types

from dasknewton import NewtonClassifier, NewtonRegressor
from dasknewton.cli.arguments import parse_count
from workflows.measurement import SPIN_DOWN_SECONDS
from workflows.results import (
    EMPTY_CELL,
    build_parser,
    describe_machine,
    format_section,
    get_versions,
    write_text,
)

LABEL, SIZES, WARM_UP_ROWS, MIN_PROBABILITY = "target", (1000, 20_000), 100, 1e-15
#: The tables on which dasknewton's defaults are tuned. They are reported separately.
TUNING_TABLES = (
    *("bank-marketing", "bike-sharing", "diamonds", "electricity", "flights"),
    *("house-16h", "lending-club", "magic", "online-shoppers"),
)
RUN_FIELDS = ("label", "table", "size", "seed")

#: Returns the unfitted estimator and its features, for (features, is_regression, seed).
type TrainerFactory = Callable[[pd.DataFrame, bool, int], tuple[Any, pd.DataFrame]]


def convert_for_trees(X: pd.DataFrame) -> pd.DataFrame:
    """Return `X` with dates as days, text as categories and positional names."""

    def convert_column(column: pd.Series) -> pd.Series:
        if types.is_datetime64_any_dtype(column):
            return (column - pd.Timestamp(0, tz=column.dt.tz)) / pd.Timedelta(days=1)
        if types.is_numeric_dtype(column):
            return column.astype(float)
        return column.astype("str").fillna("(missing)").astype("category")

    return pd.DataFrame({f"x{index}": convert_column(column) for index, (_, column) in enumerate(X.items())})


def make_dasknewton(X: pd.DataFrame, is_regression: bool, seed: int) -> tuple[Any, pd.DataFrame]:
    return (NewtonRegressor if is_regression else NewtonClassifier)(random_state=seed, verbose=False), X


def make_catboost(X: pd.DataFrame, is_regression: bool, seed: int) -> tuple[Any, pd.DataFrame]:
    from catboost import CatBoostClassifier, CatBoostRegressor

    X = convert_for_trees(X)
    estimator = (CatBoostRegressor if is_regression else CatBoostClassifier)(
        cat_features=list(X.select_dtypes("category")),
        random_seed=seed,
        thread_count=CPU_COUNT,
        logging_level="Silent",
        allow_writing_files=False,
    )
    return estimator, X


def make_lightgbm(X: pd.DataFrame, is_regression: bool, seed: int) -> tuple[Any, pd.DataFrame]:
    from lightgbm import LGBMClassifier, LGBMRegressor

    estimator_class = LGBMRegressor if is_regression else LGBMClassifier
    return estimator_class(random_state=seed, n_jobs=CPU_COUNT, verbose=-1), convert_for_trees(X)


TRAINERS: dict[str, TrainerFactory] = {
    "dasknewton": make_dasknewton,
    "catboost": make_catboost,
    "lightgbm": make_lightgbm,
}


def compute_log_loss(y: pd.Series, probabilities: np.ndarray, classes: Sequence[Any]) -> float:
    """A label that is not in `classes` has the probability `MIN_PROBABILITY`."""
    indices = pd.Index(classes).get_indexer(y)
    target_probabilities = np.where(indices >= 0, probabilities[np.arange(len(y)), indices], 0)
    return float(-np.log(np.maximum(target_probabilities, MIN_PROBABILITY)).mean())


def run_trainer(trainer: str, table: pd.DataFrame, size: int, seed: int, parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the test error (log loss or RMSE) and the seconds of fit plus predict."""
    row_count, y = min(size, 3 * len(table) // 4), table[LABEL]
    is_regression = types.is_numeric_dtype(y) and not types.is_bool_dtype(y)
    estimator, X = TRAINERS[trainer](table.drop(columns=LABEL), is_regression, seed)
    estimator.set_params(**parameters)
    time.sleep(SPIN_DOWN_SECONDS)
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    estimator.fit(X[:row_count], y[:row_count])
    outputs = (estimator.predict if is_regression else estimator.predict_proba)(X[row_count:])
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    if is_regression:
        error = float(np.sqrt(np.mean((outputs - y[row_count:].to_numpy(float)) ** 2)))
    else:
        error = compute_log_loss(y[row_count:], outputs, estimator.classes_)
    return {"rows": row_count, "error": error, "seconds": seconds, "cpu_seconds": cpu_seconds}


def warm_up_trainer(trainer: str) -> None:
    """Fit a tiny table, so that no timed run includes imports or the start of a thread pool."""
    values = np.arange(WARM_UP_ROWS)
    table = pd.DataFrame({"number": values, "text": np.where(values % 3, "a", "b"), LABEL: values % 2 == 0})
    run_trainer(trainer, table, WARM_UP_ROWS, 0, {})


def read_runs(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []


def run_benchmark(args: argparse.Namespace, table_paths: Sequence[Path], results_path: Path) -> None:
    stored_runs = [] if args.redo else read_runs(results_path)
    cold_trainers, machine = set(args.trainers), describe_machine()
    for path in table_paths:
        table, table_hash = pd.read_parquet(path), hashlib.sha256(path.read_bytes()).hexdigest()[:12]
        if LABEL not in table:
            raise SystemExit(f"error: {path} has no column {LABEL!r}")
        for size, seed, trainer in product(args.sizes, args.seeds, args.trainers):
            parameters = args.parameters if trainer == "dasknewton" else {}
            label = f"{trainer} {json.dumps(parameters, sort_keys=True)}" if parameters else trainer
            key = dict(zip(RUN_FIELDS, (label, path.stem, size, seed)))
            key |= {"table_hash": table_hash, "version": get_versions()[trainer], "machine": machine}
            if any(run.items() >= key.items() for run in stored_runs):
                continue
            if trainer in cold_trainers:
                warm_up_trainer(trainer)
                cold_trainers.remove(trainer)
            run = key | run_trainer(trainer, table, size, seed, parameters)
            print(
                f"{path.stem}, size {size}, seed {seed}, {label}: {run['error']:.5g} in {run['seconds']:.2f} s",
                flush=True,
            )
            results_path.parent.mkdir(parents=True, exist_ok=True)
            with results_path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(run) + "\n")


def select_latest_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the runs of each label's most recent version, without repetitions."""
    is_latest = runs["version"] == runs.groupby("label")["version"].transform("last")
    return runs[is_latest].drop_duplicates(list(RUN_FIELDS), keep="last")


def summarize_label(errors: pd.DataFrame, seconds: pd.DataFrame, label: str) -> list[str]:
    """Return one row of the summary. `errors` and `seconds` have a row per table and a column per label."""
    to_catboost, to_lightgbm = ((errors[label] / errors[peer]).dropna() for peer in ("catboost", "lightgbm"))
    cells = [EMPTY_CELL] * 4
    if len(to_catboost):
        total_seconds = seconds.loc[to_catboost.index].sum()
        cells[0] = f"{geometric_mean(to_catboost):.3f}"
        cells[1] = f"{(to_catboost < 1).sum()} of {len(to_catboost)}"
        cells[3] = f"{total_seconds[label] / total_seconds['catboost']:.2f}"
    if len(to_lightgbm):
        cells[2] = f"{to_lightgbm.max():.3f} ({to_lightgbm.idxmax()})"
    return [label, *cells, f"{seconds[label].sum():.1f}"]


def format_report(runs: pd.DataFrame) -> Iterator[str]:
    """Yield the summary, and then each size's results by table."""
    summary_rows, detail_sections = [], []
    for size, size_runs in runs.groupby("size"):
        labels = list(size_runs["label"].unique())
        columns = list(dict.fromkeys([*labels, "catboost", "lightgbm"]))
        means = size_runs.groupby(["table", "label"])[["error", "seconds"]].mean(skipna=False)
        errors, seconds = (means[field].fillna(np.inf).unstack().reindex(columns=columns) for field in means)
        is_tuning = errors.index.isin(TUNING_TABLES)
        for group, mask in (("tuning", is_tuning), ("other", ~is_tuning)):
            summary_rows += [
                [f"{size:,}", group, *summarize_label(errors[mask], seconds[mask], label)]
                for label in labels
                if errors[label][mask].count()
            ]
        rows = [
            [table, "tuning" if table in TUNING_TABLES else "other"]
            + [_format_cell(errors.loc[table], seconds.loc[table], label) for label in labels]
            for table in errors.index
        ]
        description = "Test error (ratio to CatBoost's), and seconds."
        detail_sections.append(
            format_section(f"At most {size:,} training rows", description, ["Table", "Group", *labels], rows)
        )
    header = ["Rows", "Tables", "Trainer", "Error / CatBoost", "Wins", "Worst error / LightGBM", "Time / CatBoost"]
    description = (
        "The error is the test log loss or RMSE, and the time that of fit plus predict; both are means over the seeds. "
        "The error ratio to CatBoost is a geometric mean over the tables, a win is a table with a lower error than "
        "CatBoost's, and the time ratio is that of the totals."
    )
    yield format_section("Summary", description, [*header, "Total seconds"], summary_rows)
    yield from detail_sections


def _format_cell(errors: pd.Series, seconds: pd.Series, label: str) -> str:
    if np.isnan(errors[label]):
        return EMPTY_CELL
    ratio = (
        "" if label == "catboost" or np.isnan(errors["catboost"]) else f" ({errors[label] / errors['catboost']:.3f})"
    )
    return f"{errors[label]:.5g}{ratio}, {seconds[label]:.2f} s"


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser("workflows.benchmarks.tables", __doc__)
    default_help = "default: %(default)s"
    parser.add_argument("--data", type=Path, default=Path("../shared/data/tables"), metavar="DIR", help=default_help)
    parser.add_argument("--tables", nargs="+", metavar="NAME", help="file stems, `tuning` or `other` (default: all)")
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--sizes", nargs="+", type=parse_count, default=SIZES, metavar="ROWS", help=default_help)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], metavar="SEED", help=default_help)
    parser.add_argument("--parameters", type=json.loads, default={}, metavar="JSON", help="dasknewton's parameters")
    parser.add_argument("--out", type=Path, default=Path("runs/tables"), metavar="DIR", help=default_help)
    parser.add_argument("--redo", action="store_true", help="repeat the selected runs")
    parser.add_argument("--report-only", action="store_true", help="write the report from the existing results")
    args = parser.parse_args(argv)

    results_path = args.out / "results.jsonl"
    if not args.report_only:
        if missing_trainers := [trainer for trainer in args.trainers if trainer not in get_versions()]:
            parser.error(f"{', '.join(missing_trainers)} not installed: install the `peers` extra, or use --trainers")
        if not (paths := {path.stem: path for path in sorted(args.data.glob("*.parquet"))}):
            parser.error(f"there are no .parquet files in --data {args.data}")
        groups = {"tuning": paths.keys() & TUNING_TABLES, "other": paths.keys() - TUNING_TABLES}
        names = {name for entry in args.tables or paths for name in groups.get(entry, [entry])}
        if unknown_names := sorted(names - paths.keys()):
            parser.error(f"--tables {', '.join(unknown_names)} not found in {args.data}")
        run_benchmark(args, [paths[name] for name in sorted(names)], results_path)
    if not (stored_runs := read_runs(results_path)):
        parser.error(f"there are no results in {args.out}")
    runs = select_latest_runs(pd.DataFrame(stored_runs))
    versions = ", ".join(f"{label} {version}" for label, version in runs.groupby("label")["version"].last().items())
    conditions = f"Measured on {'; '.join(runs['machine'].unique())}, with {versions}."
    text = "\n\n".join(["# Tables", conditions, *format_report(runs)]) + "\n"
    write_text(args.out / "report.md", text)
    print(f"\n{text}\nWritten to {args.out}")


if __name__ == "__main__":
    main()
