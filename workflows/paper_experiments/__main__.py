"""Repeat the paper's comparisons, and write results.json, report.md and plots. The same command resumes.

Parts:
  compare  each variant's test score against iterations and time, and a check of the supplement's claims
  speed    a CG step against the matrix-product rate, and a two-worker cluster against threads
"""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from workflows.datasets import Catalog
from workflows.paper_experiments import report, speed
from workflows.paper_experiments.runs import run_variant
from workflows.paper_experiments.settings import ITERATIONS, NETWORKS, QUICK_DATASET, VARIANTS, load_dataset
from workflows.results import Results, add_data_options, add_result_options, build_parser, select_datasets

PARTS = ("compare", "speed")
QUICK_ITERATIONS = 4
SPEED_DATASET = "satimage"


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser("workflows.paper_experiments", __doc__)
    add_data_options(parser)
    add_result_options(parser, "runs/paper")
    known_names = [name for name in NETWORKS if name != QUICK_DATASET]
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--sets", nargs="+", choices=known_names, help="default: those whose files are in --data")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--iterations", type=int, metavar="N", help=f"of each Newton variant (default {ITERATIONS})")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--quick", action="store_true", help="a few iterations on scikit-learn's digits, into OUT/quick"
    )
    args = parser.parse_args(argv)
    if args.iterations is not None and args.iterations < 1:
        parser.error("--iterations must be at least 1")

    iteration_count = args.iterations or (QUICK_ITERATIONS if args.quick else ITERATIONS)
    output_directory: Path = args.out / "quick" if args.quick else args.out
    catalog, results = Catalog(args.data, args.cache), Results(output_directory / "results.json", args.redo)
    get_data = cache(partial(load_dataset, catalog))
    settings = {"iteration_count": iteration_count, "seed": args.seed}

    def compare_variant(name: str, variant: str) -> dict[str, Any]:
        return run_variant(name, get_data(name), variant, **settings)

    if not args.report_only:
        names = [QUICK_DATASET] if args.quick and not args.sets else select_datasets(catalog, known_names, args.sets)
        if "compare" in args.parts:
            for name in names:
                for variant in args.variants:
                    results.measure(f"{name}/{variant}", settings, partial(compare_variant, name, variant))
        if "speed" in args.parts:
            name = SPEED_DATASET if SPEED_DATASET in names else names[0]
            speed.measure_all(
                results, name, get_data(name), 1 if args.quick else min(iteration_count, speed.ITERATIONS), args.seed
            )
    formatters = (
        report.format_runs,
        report.format_claims,
        report.format_kronecker_speedup,
        speed.format_report,
        report.plot_curves,
    )
    results.write_report("The paper's experiments", [format_section(results) for format_section in formatters])


if __name__ == "__main__":
    main()
