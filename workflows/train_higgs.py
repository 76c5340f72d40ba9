"""Train a classifier on UCI HIGGS, or on simulated collisions, and score it on held-out rows."""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from itertools import count
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # run as a script, this file cannot import its own package

from dasknewton.cli import arguments
from dasknewton.cli.evaluate import print_metrics
from dasknewton.cli.inputs import check_store_options, get_read_options, open_source
from dasknewton.cli.run_paths import RunPaths
from dasknewton.cli.shell import print_message, run_command
from dasknewton.cli.training import connect_cluster, run_training, split_test_rows
from dasknewton.data import Column, Schema, Source, describe_text, slice_rows
from dasknewton.data.simulate import collision_source
from dasknewton.formats import read_kind
from dasknewton.locations import redact_credentials
from dasknewton.progress import Activity
from workflows.download import download_file

HIGGS_URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/00280/HIGGS.csv.gz"
FULL_ROW_COUNT, STANDARD_TEST_ROW_COUNT = 11_000_000, 500_000
FEATURE_NAMES = (
    *("lepton_pt", "lepton_eta", "lepton_phi", "missing_energy_magnitude", "missing_energy_phi"),
    *(f"jet_{jet}_{quantity}" for jet in range(1, 5) for quantity in ("pt", "eta", "phi", "b_tag")),
    *("m_jj", "m_jjj", "m_lv", "m_jlv", "m_bb", "m_wbb", "m_wwbb"),
)
COLUMN_NAMES = ("label", *FEATURE_NAMES)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="DATA", help="a file with the label first, or a store (default: simulated)")
    parser.add_argument("--test", metavar="DATA", help="test rows (default: held out from the data)")
    parser.add_argument("--download", action="store_true", help="download UCI's file to --data, or data/HIGGS.csv.gz")
    parser.add_argument("--url", metavar="URL", default=HIGGS_URL, help="a mirror for --download")
    parser.add_argument(
        "--rows", metavar="N", type=arguments.parse_count, default=2_000_000, help="rows to simulate (default 2000000)"
    )
    parser.add_argument("--out", metavar="DIR", help="the output directory (default: the next free runs/higgs-N)")
    arguments.add_column_options(parser)
    arguments.add_estimator_options(parser)
    arguments.add_cluster_options(parser)
    arguments.add_format_options(parser)
    return parser


def open_file(path: str, args: Namespace, store_directory: str, schema: Schema | None = None) -> Source:
    """Open `path`, in UCI's layout unless `args` override it. With `schema` it is a test set."""
    options = get_read_options(args, label=0, task="classification", column_names=COLUMN_NAMES)
    store_name = f"{Path(redact_credentials(path)).name}.{'train' if schema is None else 'test'}.zarr"
    return open_source([path], f"{store_directory}/{store_name}", options, schema)


def simulate_data(args: Namespace) -> Source:
    if provided := arguments.get_provided_options(args, arguments.READ_PREFIX):
        raise ValueError(f"{arguments.format_flag(next(iter(provided)))} requires --data")
    print_message("No --data, so these are SIMULATED collisions: scores are not comparable with those on UCI HIGGS.")
    source = collision_source(args.rows)
    columns = tuple(map(Column, FEATURE_NAMES))
    schema = replace(source.schema, columns=columns, named=True, labels=COLUMN_NAMES[:1], header=COLUMN_NAMES)
    return replace(source, schema=schema)


def load_data(args: Namespace, store_directory: str) -> Source:
    if args.download:
        with Activity("downloading", "bytes") as progress:
            download_file(args.url, args.data, progress)
    if args.data is None:
        return simulate_data(args)
    source = open_file(args.data, args, store_directory)
    check_store_options([args.data], get_read_options(args), source)
    return source


def split_data(data: Source, args: Namespace, store_directory: str) -> tuple[Source, Source]:
    """Return the training and test rows."""
    if args.test:
        return data, open_file(args.test, args, store_directory, data.schema)
    if data.n_rows == FULL_ROW_COUNT:
        test_start = FULL_ROW_COUNT - STANDARD_TEST_ROW_COUNT
        return slice_rows(data, 0, test_start), slice_rows(data, test_start, FULL_ROW_COUNT)
    return split_test_rows(data, args.seed)


def main(argv: list[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    if args.download:
        args.data = args.data or "data/HIGGS.csv.gz"
    # A run is finished once it has a report, so an interrupted run resumes in the same directory.
    directories = (f"runs/higgs-{number}" for number in count(1))
    output_directory = args.out or next(path for path in directories if not Path(path, "report.html").exists())
    store_directory, paths = args.out or "runs/stores", RunPaths.from_directory(output_directory)
    paths.check_writable([args.data, args.test], overwrite=read_kind(paths.model) == "model")

    with paths.lock_outputs(), connect_cluster(args):
        data = load_data(args, store_directory)
        print_message(describe_text(data))
        training, test = split_data(data, args, store_directory)
        print_message(f"training on {training.name} ({training.n_rows:,} rows)")
        evaluation, _ = run_training(args, paths, data, training, test)
    print_metrics(evaluation, prefix="test ")


if __name__ == "__main__":
    sys.exit(run_command(main, "train_higgs"))
