"""Reading, validating and storing data."""

from dasknewton.data.conversion import Batch, convert, is_current, read_files, stream
from dasknewton.data.description import describe, describe_text
from dasknewton.data.inference.inputs import as_source
from dasknewton.data.inference.matrices import read_features
from dasknewton.data.options import ReadOptions
from dasknewton.data.schema import Column, Schema
from dasknewton.data.source import Rows, Source, compute_block_length, concatenate
from dasknewton.data.storage.store import open_store, write_store
from dasknewton.data.subsets import draw, slice_rows

__all__ = [
    "Batch",
    "Column",
    "ReadOptions",
    "Rows",
    "Schema",
    "Source",
    "as_source",
    "compute_block_length",
    "concatenate",
    "convert",
    "describe",
    "describe_text",
    "draw",
    "is_current",
    "open_store",
    "read_features",
    "read_files",
    "slice_rows",
    "stream",
    "write_store",
]
