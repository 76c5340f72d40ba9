"""Benchmark dasknewton, and write results.json, report.md and a plot. The same command resumes.

Parts:
  race      time to a target test score against tuned AdamW (PyTorch, JAX), scikit-learn and LightGBM
  defaults  default parameters against scikit-learn's default MLP, on every data set and on small tables
  speed     arithmetic rate, Dask's overhead, prediction, time per batch size, memory per iteration

The other trainers are in the `peers` extra. Further benchmarks are the modules `tables`, `growth`, `clusters` and
`interfaces` of this package.
"""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from workflows.benchmarks import report, speed
from workflows.benchmarks.baselines import fit_dasknewton, fit_sklearn
from workflows.benchmarks.tasks import SEEDS, TASKS
from workflows.benchmarks.time_to_target import SEARCHES, TRAINERS, TimeToTargetBenchmark, measure_seeds
from workflows.datasets import FILES, SMALL, Catalog
from workflows.results import (
    Results,
    add_data_options,
    add_result_options,
    build_parser,
    get_versions,
    select_datasets,
)

PARTS = ("race", "defaults", "speed")
SETTINGS_PATH = Path(__file__).with_name("winners.json")
PEER_PACKAGES = {"pytorch": "torch", "jax": "optax", "lightgbm": "lightgbm"}


def compare_defaults(name: str, catalog: Catalog, results: Results) -> None:
    load_data = cache(partial(catalog.load, name))
    seeds = SEEDS if name in SMALL else SEEDS[:1]

    def measure_trainer(fit: Any) -> dict[str, Any]:
        data = load_data()
        return {**measure_seeds(name, data, partial(fit, name, data), seeds), "rows": len(data.y)}

    for label, fit in (("sklearn", fit_sklearn), ("ours", fit_dasknewton)):
        results.measure(f"defaults/{name}/{label}", seeds, partial(measure_trainer, fit))


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser("workflows.benchmarks", __doc__)
    add_data_options(parser)
    add_result_options(parser, "runs/benchmarks")
    names = list(dict.fromkeys([*TASKS, *FILES, *SMALL]))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--tasks", nargs="+", choices=names, metavar="NAME", help=f"any of {', '.join(names)}")
    parser.add_argument("--trainers", "--contenders", nargs="+", choices=TRAINERS, default=TRAINERS, help="for `race`")
    parser.add_argument("--search", nargs="+", choices=SEARCHES, default=(), help="repeat these searches")
    parser.add_argument("--winners", type=Path, default=SETTINGS_PATH, metavar="FILE", help="stored search results")
    args = parser.parse_args(argv)

    catalog, results = Catalog(args.data, args.cache), Results(args.out / "results.json", args.redo)
    parts = () if args.report_only else args.parts
    if "race" in parts:
        if missing := [name for name in args.trainers if PEER_PACKAGES.get(name, "dasknewton") not in get_versions()]:
            parser.error(f"{', '.join(missing)} not installed: install the `peers` extra, or use --trainers")
        for name in select_datasets(catalog, TASKS, args.tasks):
            benchmark = TimeToTargetBenchmark(name, catalog.load(name), results, args.winners, args.search)
            for trainer in sorted(args.trainers, key=TRAINERS.index):
                benchmark.measure_trainer(trainer)
    if "defaults" in parts:
        for name in select_datasets(catalog, [*SMALL, *FILES], args.tasks):
            compare_defaults(name, catalog, results)
    if "speed" in parts:
        speed.measure_all(results)
    formatters = (
        report.format_time_to_target,
        report.plot_time_to_score,
        report.format_settings,
        report.format_untuned,
        report.format_defaults,
        speed.format_report,
    )
    results.write_report("Benchmarks", [format_section(results) for format_section in formatters])


if __name__ == "__main__":
    main()
