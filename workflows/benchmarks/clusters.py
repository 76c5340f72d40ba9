"""Measure training on local worker processes, and write results.json and report.md. The same command resumes.

Parts:
  scaling   time to a target on threads, one worker and two, and the transferred bytes against the cost model
  rows      11M simulated rows: conversion from CSV.gz, then training on workers that cannot hold them
  weights   28M weights on four workers: each process's peak memory, against the unsplit run
  long      2,000 iterations: the scheduler's tasks, memory and time per iteration

It reads peak memory from /proc, which requires Linux. Data sets are simulated into OUT, and take about 6 GB.
"""

import gzip
import tempfile
from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, get_client
from sklearn.metrics import roc_auc_score

from dasknewton import NewtonClassifier, data, plan
from dasknewton.data import simulate
from dasknewton.runtime import connect
from dasknewton.solver import TrustRegion
from workflows.measurement import call_in_subprocess, read_memory_megabytes
from workflows.results import Results, add_result_options, build_parser, format_section

PARTS = ("scaling", "rows", "weights", "long")
FULL_ROW_COUNT, WORKER_MEMORY_BYTES = 11_000_000, 600_000_000
SINGLE_NETWORK: dict[str, Any] = {"n_estimators": 1, "feature_encoding": "standard"}
SCALING_PARAMETERS: dict[str, Any] = {**SINGLE_NETWORK, "hidden_layer_sizes": (300,) * 3, "max_epochs": 0.5}
WORKER_COUNTS, REPEAT_COUNT = {"threads": None, "one worker": 1, "two workers": 2}, 3
LARGE_PARAMETERS: dict[str, Any] = {
    **SINGLE_NETWORK,
    "hidden_layer_sizes": (4000, 4000),
    "max_iter": 4,
    "step": TrustRegion(batch_size=1024),
}
LARGE_SHAPE, LARGE_SPLIT = (4096, 3072, 10), (3, 2, 2, 1)


def prepare_store(directory: Path, row_count: int) -> str:
    if not (path := directory / f"collisions-{row_count}.zarr").exists():
        data.write_store(simulate.collision_source(row_count), path)
    return str(path)


def measure_fit(*arguments: Any, **parameters: Any) -> tuple[NewtonClassifier, dict[str, float]]:
    start_time = perf_counter()
    classifier = NewtonClassifier(random_state=0, verbose=False, **parameters).fit(*arguments)
    seconds = perf_counter() - start_time
    X, y = simulate.collisions(100_000, seed=1)
    metrics = {"seconds": seconds, "steps": classifier.n_iter_, "rate": classifier.history_[-1]["rows"] / seconds}
    return classifier, {**metrics, "auc": roc_auc_score(y, classifier.predict_proba(X)[:, 1])}


def count_transferred_bytes(client: Client | None) -> int:
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values()) if client else 0


def measure_time_to_target(store: str, worker_count: int | None) -> dict[str, float]:
    with connect(workers=worker_count, threads=1) as client:
        NewtonClassifier(**SINGLE_NETWORK, max_iter=2).fit(
            *simulate.collisions(20_000)
        )  # excludes the workers' imports from the time
        initial_bytes, metrics = count_transferred_bytes(client), measure_fit(store, **SCALING_PARAMETERS)[1]
        transferred_bytes = (count_transferred_bytes(client) - initial_bytes) / metrics["steps"]
        return {**metrics, "moved": transferred_bytes, "planned": plan(store, **SCALING_PARAMETERS).total("traffic")}


def measure_scaling(store: str) -> dict[str, dict[str, float]]:
    """Return the median run of each worker count. The runs are interleaved, because the machine's speed drifts."""
    repetitions = [
        {name: call_in_subprocess(measure_time_to_target, store, count) for name, count in WORKER_COUNTS.items()}
        for _ in range(REPEAT_COUNT)
    ]
    return {
        name: sorted((repetition[name] for repetition in repetitions), key=itemgetter("seconds"))[REPEAT_COUNT // 2]
        for name in WORKER_COUNTS
    }


def measure_conversion(csv: Path, store: Path) -> dict[str, float]:
    start_time = perf_counter()
    with gzip.open(csv) as file:
        while file.read(1 << 22):
            pass
    decompression_end_time = perf_counter()
    data.convert(str(csv), store, data.ReadOptions(label=0, task="classification"))
    return {
        "gzip": decompression_end_time - start_time,
        "seconds": perf_counter() - decompression_end_time,
        "megabytes": read_memory_megabytes(),
    }


def measure_epoch(store: str, in_memory: bool) -> dict[str, float]:
    with connect(workers=2, memory_limit=None if in_memory else WORKER_MEMORY_BYTES) as client:
        assert client is not None
        source = data.open_store(store)
        if in_memory:
            blocks = dask.persist(*(dask.delayed(block)() for block in source.blocks))
            source = data.Source(source.schema, source.name, blocks, source.counts)
            dask.compute(*(dask.delayed(len)(block) for block in blocks))
        metrics = measure_fit(source, **SINGLE_NETWORK, max_epochs=1)[1]
        return {**metrics, "megabytes": max(client.run(read_memory_megabytes).values())}


def measure_large_network(split: Sequence[int], worker_count: int | None) -> dict[str, Any]:
    row_count, feature_count, class_count = LARGE_SHAPE
    X = da.random.default_rng(0).standard_normal((row_count, feature_count), dtype=np.float32, chunks=(256, -1))
    snapshot_config = dask.config.set({"dasknewton.snapshot-seconds": 0})
    with connect(workers=worker_count) as client, tempfile.TemporaryDirectory() as directory, snapshot_config:
        idle_megabytes = read_memory_megabytes()
        classifier = NewtonClassifier(**LARGE_PARAMETERS, split=split, checkpoint=directory, verbose=False)
        classifier.fit(X, da.arange(row_count, chunks=256) % class_count).save(f"{directory}/model.zarr")
        classifier.predict(X[:512]).compute()
        planned_megabytes = plan(LARGE_SHAPE, **LARGE_PARAMETERS, split=split).memory_per_worker / 1e6
        peaks = sorted(client.run(read_memory_megabytes).values()) if client else []
        return {
            "idle": idle_megabytes,
            "client": read_memory_megabytes(),
            "workers": peaks,
            "planned": planned_megabytes,
        }


def measure_long_fit(store: str) -> dict[str, list[float]]:
    """Return the median of each metric in the second and in the last fifth of the fit."""
    samples = []

    def record_round(event: Any) -> None:
        client, (first, *_, last) = get_client(), event.records
        task_count = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        iteration_milliseconds = 1e3 * (last["seconds"] - first["seconds"]) / (len(event.records) - 1)
        samples.append(
            (
                task_count,
                read_memory_megabytes("VmRSS"),
                max(client.run(read_memory_megabytes, "VmRSS").values()),
                iteration_milliseconds,
            )
        )

    with connect(workers=2):
        parameters = {**SINGLE_NETWORK, "max_iter": 2000, "step": TrustRegion(batch_size=1024)}
        NewtonClassifier(**parameters, callbacks=[record_round], verbose=False).fit(store)
    names = ("Tasks on the scheduler", "Client and scheduler, MB", "Largest worker, MB", "Milliseconds per iteration")
    fifths = np.array_split(np.array(samples), 5)
    return {name: [median(fifths[index][:, column]) for index in (1, 4)] for column, name in enumerate(names)}


def measure_parts(results: Results, parts: Sequence[str], directory: Path) -> None:
    if "scaling" in parts:
        results.measure("scaling", SCALING_PARAMETERS, partial(measure_scaling, prepare_store(directory, 4_000_000)))
    if "rows" in parts:
        csv, sorted_store = directory / "sorted.csv.gz", directory / "sorted.zarr"
        if not csv.exists():
            simulate.write_csv(csv, FULL_ROW_COUNT, sort_by_label=True)
        results.measure(
            "rows/convert", FULL_ROW_COUNT, partial(call_in_subprocess, measure_conversion, csv, sorted_store)
        )
        shuffled_store = prepare_store(directory, FULL_ROW_COUNT)
        for label, store in {
            "in memory": shuffled_store,
            "streamed": shuffled_store,
            "streamed, sorted by label": str(sorted_store),
        }.items():
            results.measure(
                f"rows/{label}",
                WORKER_MEMORY_BYTES,
                partial(call_in_subprocess, measure_epoch, store, label == "in memory"),
            )
    if "weights" in parts:
        results.measure(
            "weights/unsplit", LARGE_SHAPE, partial(call_in_subprocess, measure_large_network, (1, 1, 1, 1), None)
        )
        results.measure(
            "weights/split", LARGE_SHAPE, partial(call_in_subprocess, measure_large_network, LARGE_SPLIT, 4)
        )
    if "long" in parts:
        results.measure(
            "long", 2000, partial(call_in_subprocess, measure_long_fit, prepare_store(directory, 4_000_000))
        )


def format_report(results: Results) -> list[str]:
    def get_entries(prefix: str) -> list[tuple[str, Any]]:
        return [(name.removeprefix(prefix), results.get(name)) for name in results.entries if name.startswith(prefix)]

    scaling_rows = [
        [
            name,
            f"{run['seconds']:.1f}",
            run["steps"],
            f"{run['auc']:.4f}",
            f"{run['moved'] / 1e6:.2f} ({run['planned'] / 1e6:.2f})",
        ]
        for name, run in (results.get("scaling") or {}).items()
    ]
    epoch_rows = [
        [name, f"{run['rate']:,.0f}", f"{run['auc']:.4f}", f"{run['megabytes']:.0f}"]
        for name, run in get_entries("rows/")
        if name != "convert"
    ]
    conversion_text = ""
    if run := results.get("rows/convert"):
        conversion_text = f" Converting the CSV.gz took {run['seconds']:.1f} s and {run['megabytes']:.0f} MB; "
        conversion_text += f"Python's gzip takes {run['gzip']:.1f} s to decompress it."
    weight_rows = [
        [
            name,
            *(f"{run[key]:.0f}" for key in ("idle", "client", "planned")),
            ", ".join(map("{:.0f}".format, run["workers"])),
        ]
        for name, run in get_entries("weights/")
    ]
    long_fit_rows = [
        [name, *(f"{value:.0f}" for value in values)] for name, values in (results.get("long") or {}).items()
    ]
    return [
        format_section(
            "Threads and workers",
            "28-300-300-300-1 on 4M simulated rows in a store; one-thread workers; one seed, medians of three runs.",
            ["Runs on", "Seconds", "Steps", "Test AUC", "MB transferred per step (planned)"],
            scaling_rows,
        ),
        format_section(
            "More rows than memory",
            f"One pass of the default network over {FULL_ROW_COUNT:,} simulated rows on two workers, each limited to "
            f"{WORKER_MEMORY_BYTES / 1e6:.0f} MB when streaming.{conversion_text}",
            ["Rows", "Rows per second", "Test AUC", "Peak MB of a worker"],
            epoch_rows,
        ),
        format_section(
            "More weights than a process holds",
            "3072-4000-4000-10 trains four steps, checkpoints, saves and predicts: unsplit on threads, and with split "
            "3-2-2-1 on four workers. Peak resident MB; the plan counts what training adds to an idle process.",
            ["Run", "Idle client", "Client", "Planned for a worker", "Workers"],
            weight_rows,
        ),
        format_section(
            "A long fit", "2,000 iterations on two workers; medians.", ["", "Second fifth", "Last fifth"], long_fit_rows
        ),
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser("workflows.benchmarks.clusters", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    add_result_options(parser, "runs/clusters")
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    results = Results(args.out / "results.json", args.redo)
    measure_parts(results, () if args.report_only else args.parts, args.out)
    results.write_report("Clusters", format_report(results))


if __name__ == "__main__":
    main()
