"""The public data sets of the benchmarks and the paper's experiments, read from a directory.

The directory contains the files under their published names (LIBSVM's, or UCI's for HIGGS), compressed or not,
directly or in a subdirectory. Values are not rescaled.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import datasets as sklearn_datasets
from sklearn.metrics import log_loss, r2_score, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import train_test_split

from dasknewton.data.simulate import collisions


class Dataset(NamedTuple):
    X: Any
    y: np.ndarray
    X_test: Any
    y_test: np.ndarray


@dataclass(frozen=True)
class DatasetFiles:
    """A data set's file names, without the compression suffix. Without a test file, a seeded fifth is held out."""

    train: str
    test: str | None
    n_features: int
    label_column: int | None = None  # of a CSV file; None for LIBSVM format
    header: bool = False


FILES = {
    "abalone": DatasetFiles("abalone_scale", None, 8),
    "satimage": DatasetFiles("satimage.scale", "satimage.scale.t", 36),
    "pendigits": DatasetFiles("pendigits", "pendigits.t", 16),
    "usps": DatasetFiles("usps", "usps.t", 256),
    "letter": DatasetFiles("letter.scale", "letter.scale.t", 16),
    "rcv1-sample": DatasetFiles("rcv1-sample", "rcv1-sample.t", 47_236),
    "california-housing": DatasetFiles("california_housing.csv", None, 8, label_column=-1, header=True),
    "poker": DatasetFiles("poker", "poker.t", 10),
    "a9a": DatasetFiles("a9a", "a9a.t", 123),
    "shuttle": DatasetFiles("shuttle", "shuttle.t", 9),
    "higgs": DatasetFiles("HIGGS.train.csv", "HIGGS.test.csv", 28, label_column=0),
    "mnist": DatasetFiles("mnist", "mnist.t", 784),
    "sensit": DatasetFiles("combined_scale", "combined_scale.t", 100),
    "sensorless": DatasetFiles("Sensorless.scale", None, 48),
    "svhn": DatasetFiles("SVHN", "SVHN.t", 3072),
}
BUNDLED = {
    "small-iris": sklearn_datasets.load_iris,
    "small-wine": sklearn_datasets.load_wine,
    "small-breast-cancer": sklearn_datasets.load_breast_cancer,
    "small-diabetes": sklearn_datasets.load_diabetes,
    "small-digits": sklearn_datasets.load_digits,
}
#: Seeded samples of a public data set's training rows, scored on its test rows.
SUBSAMPLES = {
    "small-pendigits": 200,
    "small-abalone": 300,
    "small-satimage": 500,
    "small-a9a": 500,
    "small-california-housing": 1000,
    "small-letter": 2000,
    "small-higgs": 2000,
}
SMALL = (*BUNDLED, *SUBSAMPLES)
COLLISION_ROWS = (4_000_000, 100_000)
MAX_DENSE_FEATURES = 10_000


def is_regression(name: str) -> bool:
    return name.removeprefix("small-") in ("abalone", "california-housing", "diabetes")


def compute_score(name: str, y: np.ndarray, predictions: np.ndarray, classes: np.ndarray | None = None) -> float:
    """Return the data set's metric for predicted targets, or for one column of scores per class in `classes`."""
    if not np.isfinite(predictions).all():
        return -np.inf
    if is_regression(name):
        return float(r2_score(y, predictions))
    if get_metric_name(name) == "AUC":
        return float(roc_auc_score(y, predictions[:, 1]))
    assert classes is not None
    return float(np.mean(classes[predictions.argmax(axis=1)] == y))


def evaluate_predictions(
    name: str, y: np.ndarray, predictions: np.ndarray, classes: np.ndarray | None = None
) -> dict[str, float]:
    """Return the score and the loss (RMSE or log loss). Non-finite predictions give infinite values."""
    value = compute_score(name, y, predictions, classes)
    if value == -np.inf:
        return {"score": value, "loss": np.inf}
    loss = root_mean_squared_error(y, predictions) if is_regression(name) else log_loss(y, predictions, labels=classes)
    return {"score": value, "loss": float(loss)}


def format_score(name: str, value: float) -> str:
    return f"{value:.2%}" if get_metric_name(name) == "accuracy" else f"{value:.4f}"


def get_metric_name(name: str) -> str:
    if is_regression(name):
        return "R²"
    return "AUC" if name.removeprefix("small-") in ("higgs", "collisions") else "accuracy"


@dataclass(frozen=True)
class Catalog:
    """Loads data sets by name from `directory`, and caches dense ones as NAME.npz in `cache` if that is set."""

    directory: Path | None = None
    cache: Path | None = None

    def __contains__(self, name: str) -> bool:
        if name in BUNDLED or name == "collisions":
            return True
        files = FILES[name.removeprefix("small-")]
        return all(self._find_file(stem) for stem in (files.train, files.test) if stem)

    def load(self, name: str) -> Dataset:
        cache_path = self.cache / f"{name}.npz" if self.cache else None
        if cache_path and cache_path.exists():
            with np.load(cache_path) as arrays:
                return Dataset(**arrays)
        data = self._build_dataset(name)
        if cache_path and not sparse.issparse(data.X):
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = cache_path.with_suffix(".partial.npz")
            np.savez(temporary_path, **data._asdict())
            temporary_path.replace(cache_path)
        return data

    def _build_dataset(self, name: str) -> Dataset:
        if name == "collisions":
            return Dataset(*collisions(COLLISION_ROWS[0], 0), *collisions(COLLISION_ROWS[1], 1))
        if name in SUBSAMPLES:
            full_dataset = self.load(name.removeprefix("small-"))
            rows = np.random.default_rng(0).permutation(len(full_dataset.y))[: SUBSAMPLES[name]]
            return full_dataset._replace(X=full_dataset.X[rows], y=full_dataset.y[rows])
        if name in BUNDLED:
            X, y = BUNDLED[name](return_X_y=True)
            return _split_test_rows(name, X.astype(np.float32), y)
        files = FILES[name]
        train = self._read_file(name, files.train)
        return Dataset(*train, *self._read_file(name, files.test)) if files.test else _split_test_rows(name, *train)

    def _find_file(self, stem: str) -> Path | None:
        if self.directory is None:
            return None
        patterns = (f"{parent}{stem}{suffix}" for parent in ("", "*/") for suffix in ("", ".gz", ".bz2", ".xz"))
        return next(
            (path for pattern in patterns for path in sorted(self.directory.glob(pattern)) if path.is_file()), None
        )

    def _read_file(self, name: str, stem: str) -> tuple[Any, np.ndarray]:
        files, path = FILES[name], self._find_file(stem)
        if path is None:
            raise FileNotFoundError(
                f"{name} requires the file {stem} (or .gz, .bz2, .xz) in the directory {self.directory}"
            )
        with fsspec.open(path, compression="infer") as stream:
            if files.label_column is None:
                X, y = sklearn_datasets.load_svmlight_file(
                    stream, n_features=files.n_features, dtype=np.float32, zero_based=False
                )
                X = X if files.n_features > MAX_DENSE_FEATURES else X.toarray()
            else:
                table = pd.read_csv(stream, header=0 if files.header else None).to_numpy()
                X = np.ascontiguousarray(np.delete(table, files.label_column, axis=1), np.float32)
                y = table[:, files.label_column]
        return X, y.astype(np.float32 if is_regression(name) else np.int64)


def _split_test_rows(name: str, X: np.ndarray, y: np.ndarray) -> Dataset:
    strata = None if is_regression(name) else y
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, random_state=0, stratify=strata)
    return Dataset(X, y, X_test, y_test)
