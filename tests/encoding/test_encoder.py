import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from encoding_helpers import fit_encoder, reload_encoder, run_onnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from dasknewton.data import Rows
from dasknewton.encoding import STANDARD_SPEC, Encoder, EncodingSpec, Summary, estimate_width
from dasknewton.encoding.onnx_inputs import create_graph


def make_table(row_count=1000, seed=0, first_id=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "mass": rng.uniform(0.1, 5, row_count),
            "bonus": np.where(rng.random(row_count) < 0.7, 0, rng.uniform(1, 2, row_count)),
            "country": rng.choice(["Peru", "Norway"], row_count),
            "serial": first_id + rng.permutation(row_count),
            "email": [f"user{first_id + max(index, 9)}@example.org" for index in range(row_count)],
            "date": pd.Timestamp("2020-01-01") + pd.to_timedelta(first_id + np.arange(row_count), "D"),
        }
    )


def test_names_groups_and_columns_describe_each_centered_input():
    table = make_table()[["mass", "country"]].assign(constant=1.0)
    table.loc[:99, "mass"] = np.nan
    fitted = fit_encoder(table, spec=EncodingSpec(bin_count=2))
    inputs = fitted.encode_named(table)
    assert list(inputs)[:2] == ["mass", "mass:missing"] and list(inputs)[4:] == ["mass:bin0", "mass:bin1"]
    assert_array_equal(inputs["country=Peru"] > 0, table["country"] == "Peru")
    assert_array_equal(fitted.encoder.column_indices, [0, 0, 1, 1, 0, 0])
    assert_array_equal(fitted.encoder.group_indices, [0, 1, 2, 2, 3, 3])
    z = fitted.encoder.transform(fitted.read_features(table))
    assert z.flags.c_contiguous
    assert_allclose(z.mean(axis=0), [1, 0, 0, 0, 0, 0, 0], atol=1e-5)


def test_row_is_encoded_independently_of_its_batch():
    table = make_table(5000)
    fitted = fit_encoder(table)
    x = fitted.read_features(table)
    expected = fitted.encoder.transform(x)
    for rows in (slice(0, 0), slice(4999, None), slice(None, None, 7)):
        assert_array_equal(reload_encoder(fitted.encoder).transform(x[rows]), expected[rows])


@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
def test_scale_false_passes_features_through(container):
    X = np.c_[np.random.default_rng(0).normal(0, 1e3, 100), np.tile([-999, 1, 2, 3], 25), np.zeros(100)]
    actual = fit_encoder(container(X), scale=False).encode(container(X), np.float64)
    assert_array_equal(sparse.csr_matrix(actual).toarray(), X)


@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
@pytest.mark.parametrize("value", [0, 3, np.nan])
def test_constant_features_give_one_zero_input(container, value):
    assert_array_equal(fit_encoder(container(np.full((10, 3), value, float))).encode(container([[1.0, 2, 3]])), [[0]])


def test_narrow_sparse_input_is_encoded_as_its_dense_form():
    rng = np.random.default_rng(0)
    X = np.c_[np.eye(20)[rng.integers(0, 20, 500)], np.zeros((500, 300)), rng.integers(2000, 2025, 500)]
    X[:30, -1] = np.nan
    from_dense, from_sparse = fit_encoder(X), fit_encoder(sparse.csr_matrix(X))
    assert_array_equal(from_sparse.encode(sparse.csr_matrix(X)), from_dense.encode(X))
    assert_array_equal(from_sparse.encoder.column_indices, from_dense.encoder.column_indices)


def test_wide_sparse_input_drops_empty_columns_and_bins_dense_ones():
    years = np.random.default_rng(0).integers(2000, 2025, (400, 1)) * 1.0
    X = sparse.hstack([sparse.csr_matrix((400, 5000)), sparse.eye(400), years], format="csr")
    fitted, expected_years = fit_encoder(X), fit_encoder(years).encode(years)
    X_new = X + sparse.eye(*X.shape, format="csr")  # Values in columns that were empty in training.
    encoder = reload_encoder(fitted.encoder)
    z = encoder.transform(X_new)
    assert encoder.sparse and z.nnz == 400 * (2 + expected_years.shape[1])
    assert_array_equal(z.toarray(), np.c_[np.ones(400), expected_years, np.eye(400)])
    assert_array_equal(np.unique(encoder.column_indices), np.arange(5000, 5401))
    graph, raw = create_graph(fitted.schema, [encoder])
    graph.add_output("inputs", encoder.build_onnx_nodes(graph, raw), np.float32, encoder.width)
    assert_allclose(run_onnx(graph.build_model(), {"X": X_new.toarray()})[0], z.toarray()[:, 1:], atol=1e-5)


@pytest.mark.parametrize(
    "spec", [STANDARD_SPEC, EncodingSpec(), EncodingSpec(bin_budget=20, rank_scale=1, rule_count=9)]
)
def test_estimated_width_equals_fitted_width(spec):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "x": rng.random(2000),
            "flag": rng.random(2000) < 0.5,
            "time": pd.to_datetime(rng.integers(16e8, 17e8, 2000), unit="s"),
            "shop": [f"shop {index % 200}" for index in range(2000)],
        }
    )
    fitted = fit_encoder(table, np.arange(2000) % 3, spec=spec)
    assert estimate_width(fitted.schema, spec) == fitted.encoder.width


def test_spec_is_validated_and_survives_json():
    assert EncodingSpec.from_json(STANDARD_SPEC.to_json()) == STANDARD_SPEC
    with pytest.raises(ValueError, match="bin_count must be finite and >= 0, got -1"):
        replace(STANDARD_SPEC, bin_count=-1)


@pytest.mark.parametrize("spec", [STANDARD_SPEC, EncodingSpec()])
@pytest.mark.parametrize(
    ("column", "convert"),
    [
        ("mass", lambda values: values * 1000),
        ("mass", lambda values: values / 1000),
        ("bonus", lambda values: values * 1000),
        ("country", lambda values: values.str[:2]),
    ],
)
def test_only_a_shifted_column_is_reported(spec, column, convert):
    fitted, table = fit_encoder(make_table(), spec=spec), make_table(seed=1, first_id=9000)
    assert fitted.find_shifted_columns(table) == []
    table[column] = convert(table[column])
    (message,) = fitted.find_shifted_columns(table)
    assert message.startswith(f"100% of the values in column {column!r}")
    assert fitted.find_shifted_columns(table[:5]) == []


def test_new_categories_are_reported_but_new_identifiers_are_not():
    fitted, table = fit_encoder(make_table()), make_table(seed=1, first_id=9000)
    for new_count, expected in [(0, []), (4, []), (100, ["country"])]:
        table.loc[: new_count - 1, "country"] = "India"
        summary = Summary.from_rows(fitted.schema, Rows(fitted.read_features(table)), 0, 1)
        assert fitted.encoder.find_new_categories(summary, fitted.schema) == expected


def test_format_1_encoder_reports_shifted_columns():
    table = make_table()[["mass", "country"]]
    fitted = fit_encoder(table)
    state = {"numeric": [0], "shift": [2.5], "factor": [0.7], "flagged": [], "hot_columns": [1, 1], "hot_codes": [0, 1]}
    state |= {"sentinel": [None, None], "missing_values": [], "limit": 10.0, "precise": False, "sparse": False}
    fitted.encoder = Encoder.from_json(state)
    assert fitted.find_shifted_columns(table) == []
    assert len(fitted.find_shifted_columns(table.assign(mass=table["mass"] * 1000, country="PE"))) == 2


def test_encoding_does_not_import_onnx():
    subprocess.run(
        [sys.executable, "-c", "import sys, dasknewton.encoding; assert 'onnx' not in sys.modules"], check=True
    )
