"""Opening the DATA arguments of a command as a `Source`."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

from dasknewton.cli.arguments import READ_PREFIX, format_flag, get_provided_options
from dasknewton.data import ReadOptions, Schema, Source, as_source, convert, open_store
from dasknewton.formats import read_kind
from dasknewton.progress import Activity


def get_read_options(args: Namespace, **defaults: Any) -> ReadOptions:
    options = get_provided_options(args, READ_PREFIX)
    if len(options.get("label", ())) == 1:
        (options["label"],) = options["label"]
    return ReadOptions(**defaults | options)


@contextmanager
def track_rows(title: str) -> Iterator[Callable[[int, float], None]]:
    """Yield a progress callback for the readers, which report the row count and the fraction of bytes read."""
    with Activity(title, "rows") as activity:
        yield lambda row_count, fraction: activity(row_count, fraction=fraction)


def _is_store(paths: Sequence[str]) -> bool:
    """Models and checkpoints count too, so that `open_store` names the mismatch."""
    return len(paths) == 1 and read_kind(paths[0]) is not None


def open_source(paths: Sequence[str], store_path: str, options: ReadOptions, schema: Schema | None = None) -> Source:
    """Open a store, or convert files to `store_path` unless that is current. `schema` is that of the training data."""
    if _is_store(paths):
        return open_store(paths[0]) if schema is None else as_source(paths[0], task=schema.task, schema=schema)
    with track_rows("reading") as progress:
        return convert(list(paths), store_path, options, progress, schema=schema)


def check_store_options(paths: Sequence[str], options: ReadOptions, source: Source) -> None:
    """Raise if `paths` is a store that was converted with other values of the provided `options`."""
    if not _is_store(paths):
        return
    stored_options = source.schema.options.to_json() | {"task": source.schema.task}
    for name, value in options.to_json().items():
        if str(stored_options.get(name)) != str(value) and (name, value) != ("label", ",".join(source.schema.labels)):
            flag = format_flag(name)
            raise ValueError(f"{flag} does not apply to the store {paths[0]}: convert the files again with {flag}")


def open_data_argument(args: Namespace, store_path: str, schema: Schema | None = None) -> Source:
    options = get_read_options(args)
    source = open_source(args.data, store_path, options, schema)
    check_store_options(args.data, options, source)
    return source


@contextmanager
def open_temporary_source(args: Namespace, schema: Schema | None = None) -> Iterator[Source]:
    """Yield DATA through a temporary store, so that the files may be larger than memory."""
    with TemporaryDirectory(prefix="dasknewton-") as directory:
        yield open_data_argument(args, f"{directory}/data.zarr", schema)
