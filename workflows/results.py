"""Shared by the long workflows: common options, resumable results and Markdown tables."""

import argparse
import hashlib
import json
import os
import platform
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from dask.system import CPU_COUNT
from matplotlib.ticker import LogLocator, NullFormatter
from threadpoolctl import threadpool_info

import dasknewton
from dasknewton.outputs import write_atomically
from workflows.datasets import Catalog

EMPTY_CELL = "–"
TIMED_LIBRARIES = ("catboost", "dask", "jax", "lightgbm", "numpy", "onnxruntime", "optax", "scikit-learn", "torch")


def build_parser(module: str, description: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(prog=f"python -m {module}", description=description, formatter_class=formatter)


def add_result_options(parser: argparse.ArgumentParser, output_directory: str) -> None:
    parser.add_argument("--out", type=Path, default=Path(output_directory), metavar="DIR", help="default: %(default)s")
    parser.add_argument(
        "--redo", nargs="?", const="", metavar="TEXT", help="repeat all measurements, or those whose name contains TEXT"
    )
    parser.add_argument("--report-only", action="store_true", help="write the report from the existing results")


def add_data_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, metavar="DIR", help="directory of the public data files")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="cache directory for parsed data sets")


def select_datasets(catalog: Catalog, known_names: Iterable[str], requested_names: Sequence[str] | None) -> list[str]:
    """Return the requested data sets, by default all that have files. Exit if a requested one has none."""
    if catalog.directory and not catalog.directory.is_dir():
        raise SystemExit(f"error: --data {catalog.directory} is not a directory")
    names = [name for name in known_names if not requested_names or name in requested_names]
    missing_names = [name for name in names if name not in catalog]
    if missing_names:
        location = f"in {catalog.directory}" if catalog.directory else "without --data"
        if requested_names or missing_names == names:
            raise SystemExit(f"error: no files for {', '.join(missing_names)} {location}")
        print(f"Skipped, with no files {location}: {', '.join(missing_names)}")
    return [name for name in names if name not in missing_names]


def write_text(path: Path, text: str) -> None:
    with write_atomically(path, "file") as temporary_path:
        Path(temporary_path).write_text(text, encoding="utf-8")


def write_figure(path: Path, figure: Any) -> None:
    with write_atomically(path, "file") as temporary_path:
        figure.savefig(temporary_path, dpi=110)


def set_logarithmic_x(axes: Any) -> None:
    """Use a logarithmic x axis with two plain tick labels per decade."""
    axes.set_xscale("log")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter=NullFormatter())


def describe_machine() -> str:
    """Return the core count, the architecture and the selected BLAS kernels."""
    kernels = sorted({pool["architecture"] for pool in threadpool_info() if pool.get("architecture")})
    override = " (set by OPENBLAS_CORETYPE)" if "OPENBLAS_CORETYPE" in os.environ else ""
    return f"{CPU_COUNT} {platform.machine()} cores, BLAS kernels {'/'.join(kernels) or 'unknown'}{override}"


def hash_sources(directory: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(directory.rglob("*.py")):
        digest.update(b"\0".join([path.relative_to(directory).as_posix().encode(), path.read_bytes(), b""]))
    return digest.hexdigest()[:12]


@cache
def get_versions() -> dict[str, str]:
    """Return the hash of dasknewton's sources, and the versions of Python and the installed `TIMED_LIBRARIES`."""
    versions = {name: package.version for name in TIMED_LIBRARIES for package in metadata.distributions(name=name)}
    return {
        "dasknewton": hash_sources(Path(dasknewton.__file__).parent),
        "python": platform.python_version(),
        **versions,
    }


class Results:
    """Named measurements in one JSON file. One is reused only for equal settings, machine and `get_versions()`."""

    def __init__(self, path: Path, redo: str | None = None) -> None:
        self.path, self.redo = path, redo
        self.entries: dict[str, Any] = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
        self.visited_names: set[str] = set()

    def measure(self, name: str, settings: Any, compute: Callable[[], Any]) -> Any:
        """Return the stored result, or else store and return `compute()`."""
        key = {"settings": json.loads(json.dumps(settings)), "machine": describe_machine(), "versions": get_versions()}
        entry = self.entries.get(name, {})
        is_forced = self.redo is not None and self.redo in name and name not in self.visited_names
        if is_forced or any(entry.get(field) != value for field, value in key.items()):
            print(f"{name}: measuring", flush=True)
            timestamp = datetime.now(UTC).isoformat(timespec="minutes")
            self.entries[name] = {**key, "timestamp": timestamp, "result": compute()}
            write_text(self.path, json.dumps(self.entries, indent=1) + "\n")
        elif name not in self.visited_names:
            print(f"{name}: reusing the result of {entry['timestamp']} (--redo repeats it)", flush=True)
        self.visited_names.add(name)
        return self.get(name)

    def get(self, name: str) -> Any:
        return self.entries.get(name, {}).get("result")

    def write_report(self, title: str, sections: Iterable[str]) -> None:
        """Write the sections to report.md next to the results, and print them."""
        if not self.entries:
            raise SystemExit(f"error: there are no results in {self.path.parent}")
        machines = "; ".join(sorted({entry["machine"] for entry in self.entries.values()}))
        hashes = sorted({entry.get("versions", {}).get("dasknewton", "unknown") for entry in self.entries.values()})
        conditions = f"Measured on {machines}, with dasknewton sources {', '.join(hashes)}."
        text = "\n\n".join([f"# {title}", conditions, *filter(None, sections)]) + "\n"
        write_text(self.path.with_name("report.md"), text)
        print(f"\n{text}\nWritten to {self.path.parent}")


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def format_section(title: str, description: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Return a heading, a paragraph and a table in Markdown, or "" if there are no rows."""
    return "\n\n".join([f"## {title}", description, format_table(header, rows)]) if rows else ""
