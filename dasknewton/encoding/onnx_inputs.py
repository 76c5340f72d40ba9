"""The inputs of an exported model, and the nodes that convert them to a raw matrix.

A schema of numeric and boolean columns has one input, `X`, of shape (rows, features). A schema with categories or dates
has one input of shape (rows, 1) for each column, under the column's name: text for a category, and float64 seconds
since 1970 for a date.
"""

import unicodedata
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from dasknewton.data import Column, Schema
from dasknewton.data.inference.categories import encode_categories
from dasknewton.data.inference.parsing import MISSING_WORDS
from dasknewton.data.schema import OTHER
from dasknewton.encoding.encoder import Encoder
from dasknewton.encoding.onnx_graph import GraphBuilder
from dasknewton.encoding.transformers import OnnxBatch

_PADDINGS = ("\t", "\r", "\n", "\r\n", "\N{NO-BREAK SPACE}", "\N{IDEOGRAPHIC SPACE}")
_MAX_PADDED_SPELLINGS = 4096


def create_graph(schema: Schema, encoders: Iterable[Encoder]) -> tuple[GraphBuilder, OnnxBatch]:
    """Return a graph with the inputs of `schema`, and the raw matrix to pass to each `Encoder.build_onnx_nodes`."""
    numeric_dtype = np.dtype(np.float64 if any(encoder.precise for encoder in encoders) else np.float32)
    kinds = {column.kind for column in schema.columns}
    if not kinds & {"categorical", "date"}:
        graph = GraphBuilder(["X"])
        return graph, OnnxBatch(graph.add_input("X", numeric_dtype, schema.n_features), numeric_dtype)
    graph = GraphBuilder(column.name for column in schema.columns)
    raw_dtype = np.dtype(np.float64) if "date" in kinds else numeric_dtype
    columns = [
        _build_category_codes(graph, column, schema)
        if column.kind == "categorical"
        else graph.add_input(column.name, np.float64 if column.kind == "date" else numeric_dtype, 1)
        for column in schema.columns
    ]
    raw = graph.add_node("Concat", *(graph.add_cast(column, raw_dtype) for column in columns), axis=1)
    return graph, OnnxBatch(raw, raw_dtype)


def _build_category_codes(graph: GraphBuilder, column: Column, schema: Schema) -> str:
    """Add a text input, and return its codes as in a raw matrix: `OTHER` if unknown, NaN if missing."""
    spellings = _list_spellings(column, schema)
    codes = encode_categories(pa.array(spellings, pa.string()), column, schema.missing_values).tolist()
    # NumPy converts None to the text "None".
    mapping = {"None": np.nan} | {text: code for text, code in zip(spellings, codes) if code != OTHER}
    text = graph.add_input(column.name, object, 1)
    # Without a delimiter and with no split, StringSplit removes outer spaces. If every row is blank it returns no
    # tokens, so a placeholder is appended.
    tokens, token_counts = graph.add_node_with_outputs("StringSplit", 2, text, maxsplit=0)
    tokens = graph.add_node("Concat", tokens, graph.add_node("Unsqueeze", text, np.array([2], np.int64)), axis=2)
    encoded = graph.add_node(
        "LabelEncoder",
        graph.add_node("Gather", tokens, np.int64(0), axis=2),
        domain="ai.onnx.ml",
        keys_strings=list(mapping),
        values_floats=list(mapping.values()),
        default_float=float(OTHER),
    )
    return graph.add_node("Where", graph.add_node("Equal", token_counts, np.int64(0)), np.float32(np.nan), encoded)


def _list_spellings(column: Column, schema: Schema) -> list[str]:
    """Return the common spellings of each category and missing marker. ONNX cannot normalize or parse text."""
    texts = [text for text in ("", *MISSING_WORDS, *schema.missing_values, *column.categories) if text is not None]
    spellings = dict.fromkeys(
        unicodedata.normalize(form, variant)
        for text in texts
        for variant in (text, f"{text}.0", text.removesuffix(".0"), text.title(), text.lower(), text.upper())
        for form in ("NFC", "NFD")
    )
    if len(spellings) <= _MAX_PADDED_SPELLINGS:
        padded = [form for text in spellings for pad in _PADDINGS for form in (pad + text, text + pad)]
        spellings |= dict.fromkeys(padded)
    return list(spellings)
