"""dasknewton train"""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from dasknewton.cli.evaluate import print_metrics
from dasknewton.cli.inputs import get_read_options, open_data_argument, open_source
from dasknewton.cli.run_paths import RunPaths
from dasknewton.cli.shell import print_message
from dasknewton.cli.training import connect_cluster, make_estimator, run_training, split_test_rows
from dasknewton.data import describe_text
from dasknewton.estimators import load
from dasknewton.formats import read_kind
from dasknewton.locations import is_remote, remove_tree
from dasknewton.outputs import check_output
from dasknewton.solver.loop import INTERRUPTED

_MUTABLE_PARAMETERS = ("checkpoint", "max_time")  # these may change when a run is resumed


def _get_store_paths(paths: RunPaths) -> dict[str, str]:
    return {role: f"{paths.prefix}scratch-{role}.zarr" for role in ("train", "validation", "test")}


def _resolve_paths(args: Namespace) -> RunPaths:
    """Return the output paths, or raise if one of them cannot be written."""
    paths = RunPaths.from_model_path(args.output)
    if args.checkpoint or args.no_checkpoint:
        paths = replace(paths, checkpoint=args.checkpoint)
    inputs = [*args.data, *(args.test or ()), *(args.validation or ())]
    paths.check_writable(inputs, args.force or _is_resumption(args, paths))
    for store_path in _get_store_paths(paths).values():
        check_output(store_path, "store", inputs=inputs)
    return paths


def _is_resumption(args: Namespace, paths: RunPaths) -> bool:
    """Return whether the existing model was saved by an interrupted run with the same parameters."""
    if not paths.has_checkpoint() or read_kind(paths.model) != "model":
        return False
    saved = load(paths.model)
    requested = make_estimator(saved.model_.schema.task, args, paths).get_params()
    return saved.stop_reason_ == INTERRUPTED and all(
        value == requested[name] for name, value in saved.get_params().items() if name not in _MUTABLE_PARAMETERS
    )


@contextmanager
def _use_temporary_stores(paths: RunPaths) -> Iterator[dict[str, str]]:
    """Yield paths for converted files, next to the model so that workers can read them.

    After a failure, the stores remain if the fit can be resumed, or if another machine is running it.
    """
    store_paths, is_in_use = _get_store_paths(paths), False
    try:
        yield store_paths
    except BaseException as error:
        is_in_use = (isinstance(error, FileExistsError) and is_remote(paths.model)) or paths.has_checkpoint()
        raise
    finally:
        for store_path in store_paths.values():
            if not is_in_use and read_kind(store_path) == "store":
                remove_tree(store_path)


def main(args: Namespace) -> dict[str, Any]:
    paths, options = _resolve_paths(args), get_read_options(args)
    with paths.lock_outputs(), connect_cluster(args), _use_temporary_stores(paths) as stores:
        data = open_data_argument(args, stores["train"])
        print_message(describe_text(data))
        validation = args.validation and open_source(args.validation, stores["validation"], options, data.schema)
        if args.test:
            training, test = data, open_source(args.test, stores["test"], options, data.schema)
        else:
            training, test = split_test_rows(data, args.seed, args.holdout)
        evaluation, result = run_training(args, paths, data, training, test, validation)
    print_metrics(evaluation)
    return result
