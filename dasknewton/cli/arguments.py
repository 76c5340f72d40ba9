"""The options of the command line. Only the standard library is imported, so that `--help` is fast."""

import csv
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from typing import Any

from dasknewton import __version__

DATA_HELP = "CSV, TSV, LIBSVM or Parquet files (also gz, bz2 or xz), a glob, a directory of parts, or a Zarr store"
# Prefixes of the attributes that set a field of `ReadOptions` or a parameter of the estimator.
READ_PREFIX, ESTIMATOR_PREFIX = "read.", "estimator."
_IRREGULAR_FLAGS = {
    "hidden_layer_sizes": "--hidden",
    "missing_values": "--missing",
    "overwrite": "--force",
    "random_state": "--seed",
    "scale": "--no-scale",
}


def get_provided_options(args: Namespace, prefix: str) -> dict[str, Any]:
    """Return the options with `prefix` that the user provided, keyed by field or parameter name."""
    options = {key.removeprefix(prefix): value for key, value in vars(args).items() if key.startswith(prefix)}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}


def format_flag(name: str) -> str:
    """Return the flag that sets the field or parameter `name`."""
    return _IRREGULAR_FLAGS.get(name, "--" + name.replace("_", "-"))


def _make_type(convert: Callable[[str], Any], is_valid: Callable[[Any], bool], expected: str) -> Callable[[str], Any]:
    def parse_value(text: str) -> Any:
        try:
            if is_valid(value := convert(text)):
                return value
        except ValueError:
            pass
        raise ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse_value


def _split_names(text: str) -> list[str]:
    """Split at commas. A name that contains a comma is enclosed in double quotes."""
    return next(csv.reader([text], skipinitialspace=True)) or [""]


parse_count = _make_type(int, lambda value: value > 0, "an integer > 0")
_parse_unsigned = _make_type(int, lambda value: 0 <= value < 2**32, "an integer >= 0 and < 2**32")
_parse_positive = _make_type(float, lambda value: 0 < value < float("inf"), "a finite number > 0")
_parse_fraction = _make_type(float, lambda value: 0 <= value < 1, "a fraction >= 0 and < 1, such as 0.1")
_parse_counts = _make_type(
    lambda text: tuple(map(int, text.split(","))), lambda values: min(values) > 0, "integers > 0, such as 2,2,1"
)
_LIST: dict[str, Any] = {"type": _split_names, "action": "extend"}


def _add_group(parser: ArgumentParser, title: str, prefix: str) -> Callable[..., object]:
    """Return a function that adds options without defaults, so that the library's defaults apply."""
    group = parser.add_argument_group(title)

    def add_option(*flags: str, name: str = "", **settings: Any) -> object:
        name = name or flags[0].lstrip("-").replace("-", "_")
        settings.setdefault("dest", prefix + name)
        settings.setdefault("default", SUPPRESS)
        return group.add_argument(*flags, **settings)

    return add_option


def add_column_options(parser: ArgumentParser) -> None:
    add_option = _add_group(
        parser, "columns (comma-separated names, or indices from 0, with -1 for the last)", READ_PREFIX
    )
    add_option("--label", metavar="COLUMN", help="the target; required for a table. Several for multi-output", **_LIST)
    add_option("--task", choices=["classification", "regression"], help="required if the labels are integers")
    add_option("--weight", metavar="COLUMN", help="sample weights; never a feature")
    add_option("--features", metavar="COLUMNS", help="use only these columns", **_LIST)
    add_option("--ignore", metavar="COLUMNS", help="use all columns except these", **_LIST)
    add_option("--categorical", metavar="COLUMNS", help="read these as categories, even if they are numeric", **_LIST)
    add_option("--missing", metavar="VALUES", help="additional missing-value markers, such as -999 or ?", **_LIST)


def add_format_options(parser: ArgumentParser) -> None:
    add_option = _add_group(parser, "file format (detected, unless it is ambiguous)", READ_PREFIX)
    add_option("--format", choices=["csv", "libsvm", "parquet"], help="the file format")
    add_option("--header", action=BooleanOptionalAction, help="whether the first line names the columns")
    add_option("--delimiter", metavar="CHAR", help="the field separator: one character, or tab")
    add_option("--decimal", metavar="CHAR", choices=[".", ","], help="the decimal mark: . or ,")
    add_option("--skip", metavar="N", type=_parse_unsigned, help="lines to skip at the top")
    add_option("--encoding", metavar="NAME", help="the text encoding, such as latin-1 (default utf-8)")
    add_option("--date-format", metavar="FORMAT", help="a strptime format, such as %%d/%%m/%%Y")
    add_option("--zero-based", action="store_true", help="LIBSVM indices start at 0")
    add_option("--one-based", name="zero_based", action="store_false", help="LIBSVM indices start at 1")
    add_option("--n-features", metavar="N", type=parse_count, help="the width of a LIBSVM file")


def add_estimator_options(parser: ArgumentParser) -> None:
    add_option = _add_group(parser, "network and solver (the defaults need no tuning)", ESTIMATOR_PREFIX)
    add_option(
        "--hidden", name="hidden_layer_sizes", metavar="N,N", type=_parse_counts, help="widths of the hidden layers"
    )
    add_option(
        "--n-estimators", metavar="N", type=parse_count, help="networks in the ensemble (default: from the data)"
    )
    add_option(
        "--feature-encoding", choices=["auto", "standard"], help="standard: only standard scores and one-hot inputs"
    )
    add_option(
        "--split",
        metavar="N,N,N",
        type=_parse_counts,
        help="groups per layer, input and output included, such as 2,2,1,1",
    )
    add_option("--activation", choices=["silu", "relu", "tanh", "sigmoid"], help="activation of the hidden layers")
    add_option(
        "--loss", choices=["log_loss", "squared_error", "huber", "poisson"], help="the last two are for regression"
    )
    add_option("--method", choices=["kronecker", "diagonal", "subsampled"], help="the Gauss-Newton direction")
    add_option("--step", choices=["trust_region", "line_search"], help="the step rule; the second is the paper's")
    add_option("--C", metavar="C", type=_parse_positive, help="inverse strength of the weight penalty")
    add_option("--class-weight", choices=["balanced"], help="give all classes equal total weight")
    add_option("--no-scale", name="scale", action="store_false", help="do not scale the features")
    add_option("--dtype", choices=["float32", "float64"], help="precision of the weights")
    add_option("--max-iter", metavar="N", type=parse_count, help="budget in iterations")
    add_option("--max-epochs", metavar="N", type=_parse_positive, help="budget in passes over the rows")
    add_option("--max-time", metavar="SECONDS", type=_parse_positive, help="time limit")
    add_option(
        "--validation-fraction",
        metavar="FRACTION",
        type=_parse_fraction,
        help="fraction of rows held out for validation",
    )
    add_option("--seed", dest="seed", metavar="N", type=_parse_unsigned, default=0, help="the random seed (default 0)")


def add_cluster_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("cluster (by default, threads of this process)")
    exclusive = group.add_mutually_exclusive_group()
    exclusive.add_argument("--workers", metavar="N", type=parse_count, help="start N worker processes on this machine")
    exclusive.add_argument("--scheduler", metavar="ADDRESS", help="use a running Dask scheduler")


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="dasknewton",
        description="Train fully connected networks by Gauss-Newton steps, on one machine or a Dask cluster.",
        epilog="To start: dasknewton train table.csv --label COLUMN -o model.zarr",
    )
    parser.add_argument("--version", action="version", version=f"dasknewton {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def add_command(name: str, usage: str, summary: str, *, has_output: bool = True) -> ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = commands.add_parser(
            name, usage=f"%(prog)s {usage} [options]", help=summary, description=description
        )
        if usage.startswith("MODEL"):
            subparser.add_argument("model", metavar="MODEL", help="a saved model")
        if "DATA" in usage:
            subparser.add_argument("data", metavar="DATA", nargs="+", help=DATA_HELP)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        if has_output:
            subparser.add_argument(
                "--force", "--overwrite", action="store_true", help="replace an output of the same kind"
            )
        return subparser

    train = add_command("train", "DATA -o MODEL [--label COLUMN]", "train a model, score it and write a report")
    train.add_argument("-o", "--output", metavar="MODEL", required=True, help="the output path, such as model.zarr")
    test_options = train.add_mutually_exclusive_group()
    test_options.add_argument("--test", metavar="DATA", nargs="+", help="test rows; they do not affect training")
    test_options.add_argument(
        "--holdout",
        metavar="FRACTION",
        type=_parse_fraction,
        help="fraction of DATA held out as test rows instead (default 0.1; 0 for none)",
    )
    train.add_argument("--validation", metavar="DATA", nargs="+", help="rows that select the best iteration")
    checkpoint_options = train.add_mutually_exclusive_group()
    checkpoint_options.add_argument(
        "--checkpoint", metavar="DIR", help="the checkpoint directory (default: next to MODEL)"
    )
    checkpoint_options.add_argument("--no-checkpoint", action="store_true", help="write no checkpoint")

    predict = add_command("predict", "MODEL DATA [-o OUT]", "write one prediction for each row, in a stream")
    predict.add_argument("-o", "--output", metavar="OUT", help=".csv, .tsv or .parquet (default: standard output)")
    predict.add_argument("--keep", metavar="COLUMNS", help="input columns to copy to the output", **_LIST)
    predict.add_argument("--verbatim", action="store_true", help="do not prefix spreadsheet formulas with '")

    evaluate = add_command("evaluate", "MODEL DATA", "score a model on labelled rows", has_output=False)
    export = add_command("export", "MODEL OUT.onnx", "write a model, with its encoding of raw columns, as ONNX")
    export.add_argument("output", metavar="OUT.onnx", help="the file to write")
    convert = add_command("convert", "DATA STORE.zarr [--label COLUMN]", "read files once into a Zarr store")
    convert.add_argument("output", metavar="STORE.zarr", help="the store to write, a path or a URL")
    plan = add_command(
        "plan", "DATA [--label COLUMN]", "show what a fit would do and cost, without training", has_output=False
    )
    plan.add_argument("--workers", metavar="N", type=parse_count, help="plan for N one-thread workers, not for threads")
    plan.add_argument(
        "--holdout",
        metavar="FRACTION",
        type=_parse_fraction,
        help="as for train (default 0.1); use 0 to plan a fit with --test",
    )

    for subparser in (train, convert, plan):
        add_column_options(subparser)
    for subparser in (train, plan):
        add_estimator_options(subparser)
    add_cluster_options(train)
    for subparser in (train, predict, evaluate, convert, plan):
        add_format_options(subparser)
    return parser
