"""Detection of target leakage: columns that alone predict the label almost perfectly."""

import numpy as np
from scipy import sparse

from dasknewton.data import Source

DEPENDENCE_THRESHOLD = 0.93
MAX_BLOCKS, MAX_ROWS, MAX_VALUES, MAX_SPARSE_COLUMNS = 8, 8000, 1_000_000, 200


def compute_dependence(x: np.ndarray, y: np.ndarray, is_classification: bool) -> np.ndarray:
    """Return how well each column of `x` (n, d) determines `y` (n,), from about 0 to 1, for rows in random order.

    Rows are sorted by the column, and the labels of adjacent rows are compared: by equality for classes, otherwise
    by squared difference of rank. That needs no fit, and treats numbers, categories and missing values alike. The
    result is 0 if there are too few rows.
    """
    _, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    if len(y) - counts.max() < 10:
        return np.zeros(x.shape[1])
    values = codes if is_classification else (np.cumsum(counts) - counts / 2)[codes]

    def sum_distances(differences: np.ndarray) -> np.ndarray:
        return (differences != 0).sum(axis=0) if is_classification else (differences**2).sum(axis=0)

    expected = len(y) - counts @ counts / len(y) if is_classification else 2 * len(y) * values.var()
    minimum = sum_distances(np.diff(np.sort(values)))
    observed = sum_distances(np.diff(values[np.argsort(x, axis=0, kind="stable")], axis=0))
    return (expected - observed) / (expected - minimum) if expected - minimum >= 10 else np.zeros(x.shape[1])


def find_leaks(source: Source) -> list[str]:
    """Return the names of the suspect columns, from a sample of evenly spaced blocks."""
    schema, rng = source.schema, np.random.default_rng(0)
    nonempty = np.flatnonzero(source.sizes)
    block_indices = nonempty[np.unique(np.linspace(0, len(nonempty) - 1, MAX_BLOCKS).round().astype(int))]
    column_count = min(schema.n_features, MAX_SPARSE_COLUMNS) if schema.sparse else schema.n_features
    rows_per_block = int(np.clip(MAX_VALUES // column_count, 200, MAX_ROWS)) // len(block_indices)
    feature_samples, label_samples = [], []
    for rows in map(source.read, block_indices.tolist()):
        assert rows.y is not None
        row_indices = rng.permutation(len(rows.y))[:rows_per_block]
        feature_samples.append(rows.x[row_indices])
        label_samples.append(rows.y[row_indices])

    column_indices = np.arange(schema.n_features)
    if schema.sparse:
        stacked = sparse.vstack(feature_samples, format="csr")
        nonzero_columns, counts = np.unique(stacked.indices, return_counts=True)
        column_indices = nonzero_columns[np.argsort(-counts, kind="stable")[:column_count]]
        x = stacked[:, column_indices].toarray()
    else:
        x = np.concatenate(feature_samples)
    order = rng.permutation(len(x))
    x, y = x[order], np.concatenate(label_samples)[order].reshape(len(x), -1)
    dependence = np.max([compute_dependence(x, target, schema.task == "classification") for target in y.T], axis=0)
    suspect_indices = np.sort(column_indices[dependence >= DEPENDENCE_THRESHOLD])
    return [schema.columns[index].name if schema.columns else str(index) for index in suspect_indices]
