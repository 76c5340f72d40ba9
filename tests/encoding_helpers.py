"""Fits encoders on in-memory data through the same streaming calls as a fit."""

import json
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pytest

from dasknewton.data import Schema, as_source, read_features
from dasknewton.encoding import (
    Booster,
    CategoryTargets,
    Encoder,
    EncodingSpec,
    Folds,
    Summary,
    find_numeric_levels,
    needs_category_targets,
)

FOLD_COUNT = 5
VALIDATION_FOLDS = (0, 1)
DEFAULT_SPEC = EncodingSpec()


@dataclass
class FittedEncoder:
    encoder: Encoder
    schema: Schema
    fold_indices: np.ndarray

    def read_features(self, X):
        return read_features(X, self.schema)

    def encode(self, X, dtype=np.float32, fold_indices=None):
        """Return the inputs for `X`, without the column of ones."""
        return self.encoder.transform(self.read_features(X), dtype, fold_indices)[:, 1:]

    def encode_named(self, X, fold_indices=None):
        return dict(zip(self.encoder.get_feature_names(self.schema), self.encode(X, fold_indices=fold_indices).T))

    def find_shifted_columns(self, X):
        return self.encoder.find_shifted_columns(self.read_features(X), self.schema)


def summarize_blocks(schema, blocks):
    summaries = (Summary.from_rows(schema, rows, index, len(blocks)) for index, rows in enumerate(blocks))
    return reduce(Summary.merge, summaries)


def read_blocks(X, y=None, sample_weight=None, **options):
    """Return the schema and the blocks of the data. Float labels are regression targets."""
    y = np.arange(X.shape[0]) % 2 if y is None else np.asarray(y)
    source = as_source(X, y, sample_weight, task="regression" if y.dtype.kind == "f" else "classification", **options)
    return source.schema, list(source.read_all())


def fit_encoder(X, y=None, sample_weight=None, spec=DEFAULT_SPEC, scale=True, fold_indices=None, **options):
    schema, blocks = read_blocks(X, y, sample_weight, **options)
    summary, targets = summarize_blocks(schema, blocks), None
    folds = Folds.from_summary(schema, summary, FOLD_COUNT, seed=0)
    booster = Booster.fit(schema, summary, folds, VALIDATION_FOLDS) if spec.needs_booster else None
    if fold_indices is None:
        fold_indices = np.concatenate([folds.assign(rows, index) for index, rows in enumerate(blocks)])
    if needs_category_targets(schema, summary, spec):
        levels = find_numeric_levels(schema, summary, [spec])
        block_folds = np.split(fold_indices, np.cumsum([len(rows.y) for rows in blocks]))
        parts = (CategoryTargets.from_rows(schema, *block, FOLD_COUNT, levels) for block in zip(blocks, block_folds))
        targets = reduce(CategoryTargets.merge, parts)
    return FittedEncoder(Encoder.fit(schema, summary, scale, spec, targets, booster), schema, fold_indices)


def reload_encoder(encoder):
    return Encoder.from_json(json.loads(json.dumps(encoder.to_json(), allow_nan=False)))


def run_onnx(model, columns):
    """Return the outputs of `model` under ONNX Runtime. `columns` maps each input name to its values."""
    pytest.importorskip("onnx").checker.check_model(model, full_check=True)
    session = pytest.importorskip("onnxruntime").InferenceSession(model.SerializeToString())
    dtypes = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(string)": object}
    inputs = {
        item.name: np.asarray(columns[item.name], dtypes[item.type]).reshape(-1, item.shape[1])
        for item in session.get_inputs()
    }
    return session.run(None, inputs)
