"""The steps of a training run, shared by `dasknewton train` and the HIGGS workflow."""

import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from time import monotonic
from typing import Any

from dasknewton.cli.arguments import ESTIMATOR_PREFIX, get_provided_options
from dasknewton.cli.run_paths import RunPaths
from dasknewton.cli.shell import print_message, print_warning
from dasknewton.cli.writers import open_output_file
from dasknewton.data import Source, describe, draw
from dasknewton.estimators import NewtonClassifier, NewtonRegressor, load
from dasknewton.formats import read_kind
from dasknewton.locations import redact_credentials
from dasknewton.reports.evaluation import evaluate_model
from dasknewton.reports.leaks import find_leaks
from dasknewton.reports.metrics import Evaluation
from dasknewton.reports.report import format_history_csv, render_report
from dasknewton.runtime import connect
from dasknewton.solver.loop import INTERRUPTED

type Estimator = NewtonClassifier | NewtonRegressor

TEST_FRACTION, MAX_TEST_ROWS = 0.1, 100_000
_MAX_LEAK_WARNINGS = 5


@contextmanager
def connect_cluster(args: Namespace) -> Iterator[None]:
    """Activate the client that --workers or --scheduler selects, if any, and print its dashboard's address."""
    with connect(args.scheduler, args.workers) as client:
        if client is not None:
            print_message(f"dashboard {client.dashboard_link}")
        yield


def split_test_rows(source: Source, seed: int, fraction: float | None = None) -> tuple[Source, Source]:
    """Return the training rows and a stratified sample of test rows. Without test rows, the training rows are used."""
    if fraction is None:
        test_row_count = min(int(TEST_FRACTION * source.n_rows), MAX_TEST_ROWS)
    else:
        test_row_count = round(fraction * source.n_rows)
    training, test = draw(source, test_row_count, seed)
    return (training, test) if test.n_rows else (source, replace(source, name=f"the training rows of {source.name}"))


def get_estimator_parameters(args: Namespace) -> dict[str, Any]:
    return {**get_provided_options(args, ESTIMATOR_PREFIX), "random_state": args.seed}


def make_estimator(task: str, args: Namespace, paths: RunPaths) -> Estimator:
    parameters = get_estimator_parameters(args)
    if task == "regression" and "class_weight" in parameters:
        raise ValueError("--class-weight requires a classification, but the task is regression")
    estimator_class = NewtonClassifier if task == "classification" else NewtonRegressor
    return estimator_class(**parameters, checkpoint=paths.checkpoint, verbose=True)


def run_training(
    args: Namespace, paths: RunPaths, data: Source, training: Source, test: Source, validation: Source | None = None
) -> tuple[Evaluation, dict[str, Any]]:
    """Check for leaks, fit, save, evaluate and write the reports. Return the evaluation and the JSON result.

    `data` is the input that `training` was taken from.
    """
    estimator = make_estimator(data.schema.task, args, paths)
    warnings = _warn_about_leaks(training)
    fit_summary = _fit_and_save(estimator, paths, training, validation)
    evaluation, description = evaluate_model(estimator.model_, test), describe(data)
    _write_reports(estimator, paths, description, fit_summary, evaluation, warnings)
    report_paths = {key: redact_credentials(path) for key, path in paths.reports.items()}
    return evaluation, {
        **evaluation.to_json(),
        **fit_summary,
        **report_paths,
        "warnings": warnings,
        "data": description,
    }


def _warn_about_leaks(source: Source) -> list[str]:
    """Print and return a warning for each column that alone determines the label."""
    names = find_leaks(source)
    messages = [
        f"column {name!r} alone predicts the label almost perfectly. If it is derived from the label, exclude it with "
        "--ignore; if it holds sample weights, name it with --weight"
        for name in names[:_MAX_LEAK_WARNINGS]
    ]
    if len(names) > _MAX_LEAK_WARNINGS:
        messages.append(f"{len(names) - _MAX_LEAK_WARNINGS:,} more columns each predict the label almost perfectly")
    for message in messages:
        print_warning(message)
    return messages


def _fit_and_save(estimator: Estimator, paths: RunPaths, training: Source, validation: Source | None) -> dict[str, Any]:
    """Return a summary of the fit. An interrupt saves the best model so far, but never over a finished model."""
    start_time = monotonic()
    try:
        estimator.fit(training, X_val=validation)
    except KeyboardInterrupt as interrupt:
        if hasattr(estimator, "model_"):
            has_finished_model = read_kind(paths.model) == "model" and load(paths.model).stop_reason_ != INTERRUPTED
            model_path = f"{paths.prefix}interrupted.zarr" if has_finished_model else paths.model
            estimator.save(model_path)
            interrupt.add_note(f"The best model so far is in {model_path}")
        if paths.has_checkpoint():
            interrupt.add_note("Run the same command to resume")
        raise
    else:
        seconds = monotonic() - start_time
        estimator.save(paths.model)
    finally:
        with suppress(OSError):
            os.rmdir(f"{paths.prefix}checkpoint")  # the default checkpoint directory, if it is empty
    print_message(f"trained in {seconds:.1f} s ({estimator.stop_reason_})")
    return {
        "model": redact_credentials(paths.model),
        "training_rows": training.name,
        "validation_rows": estimator.validation_rows_,
        "network": estimator.model_.describe_networks(),
        "activation": estimator.activation_,
        "iterations": estimator.n_iter_,
        "best_iteration": estimator.best_iteration_,
        "seconds": round(seconds, 2),
        "stop_reason": str(estimator.stop_reason_),
    }


def _write_reports(
    estimator: Estimator,
    paths: RunPaths,
    description: dict[str, Any],
    fit_summary: dict[str, Any],
    evaluation: Evaluation,
    warnings: Sequence[str],
) -> None:
    from dasknewton.reports.figures import render_figure

    png = render_figure(
        estimator.history_,
        estimator.score_name_,
        evaluation,
        validation_name=fit_summary["validation_rows"],
        best_iteration=fit_summary["best_iteration"],
    )
    contents = {
        "report": render_report(description, fit_summary, evaluation, png, warnings).encode(errors="backslashreplace"),
        "picture": png,
        "history": format_history_csv(estimator.history_).encode(),
    }
    for key, path in paths.reports.items():
        with open_output_file(path) as file:
            file.write(contents[key])
    print_message(f"wrote {', '.join([paths.model, *paths.reports.values()])}")
