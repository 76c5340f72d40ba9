from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from encoding_helpers import fit_encoder, reload_encoder, run_onnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from dasknewton.encoding import STANDARD_SPEC, EncodingSpec
from dasknewton.encoding.onnx_graph import GraphBuilder
from dasknewton.encoding.transformers import DENSE_TRANSFORMERS, OnnxBatch, SparseScaler

ROW_COUNT = 2000
NORMAL = np.random.default_rng(0).normal(size=ROW_COUNT)
UNIFORM = np.random.default_rng(1).random(ROW_COUNT)
ALL_TRANSFORMERS = EncodingSpec(numeric_target_scale=0.5, rank_scale=0.7, rule_count=100)
NO_BINS = EncodingSpec(bin_count=0)


def make_table(seed):
    rng = np.random.default_rng(seed)
    seconds = np.where(rng.random(ROW_COUNT) < 0.05, np.nan, rng.integers(16e8, 17e8, ROW_COUNT))
    return pd.DataFrame(
        {
            "amount": np.where(rng.random(ROW_COUNT) < 0.1, np.nan, rng.lognormal(0, 2, ROW_COUNT)),
            "sensor": np.where(rng.random(ROW_COUNT) < 0.1, -999, rng.normal(size=ROW_COUNT)),
            "price": rng.integers(-40, 40, ROW_COUNT) / 10,
            "time": pd.to_datetime(seconds, unit="s"),
            "color": rng.choice(["red", "green", "blue", None], ROW_COUNT),
            "shop": [f"shop {index}" for index in rng.zipf(1.2, ROW_COUNT) % 300],
        }
    )


@pytest.mark.parametrize("is_precise", [False, True])
@pytest.mark.parametrize("transformer_type", [*DENSE_TRANSFORMERS, SparseScaler], ids=lambda item: item.kind)
def test_transformer_matches_onnx_runtime_after_reloading(transformer_type, is_precise):
    if transformer_type is SparseScaler:
        X, X_new = (scale * sparse.random(500, 400, 0.01, "csr", rng=scale) for scale in (1, 30))
        X_new.data[::9] = np.nan
    else:
        X, X_new = make_table(0), make_table(1)
    fitted = fit_encoder(X, np.arange(X.shape[0]) % 3, spec=ALL_TRANSFORMERS, missing_values=0.5)
    (transformer,) = (item for item in fitted.encoder.transformers if isinstance(item, transformer_type))
    encoder = replace(fitted.encoder, transformers=(transformer,), means=np.empty(0), precise=is_precise)
    x = fitted.read_features(X_new)
    expected = sparse.csr_matrix(encoder.transform(x)).toarray()[:, 1:]
    assert np.ptp(expected) > 0.5

    graph = GraphBuilder(["X"])
    raw = OnnxBatch(graph.add_input("X", x.dtype, x.shape[1]), x.dtype)
    graph.add_output("inputs", reload_encoder(encoder).build_onnx_nodes(graph, raw), np.float32, encoder.width)
    (actual,) = run_onnx(graph.build_model(), {"X": x.toarray() if sparse.issparse(x) else x})
    assert_allclose(actual, expected, atol=1e-5)


def test_rank_score_is_linear_in_the_rank():
    table = pd.DataFrame({"x": np.exp(NORMAL)})
    actual = fit_encoder(table, spec=EncodingSpec(rank_scale=0.7)).encode_named(table)["x:rank"]
    assert_allclose(actual, 0.7 * 12**0.5 * (table["x"].rank(pct=True) - 0.5), atol=0.04)


def test_bins_interpolate_between_quantiles():
    X = np.arange(101.0)[:, None] ** 2
    z = fit_encoder(X, spec=EncodingSpec(bin_count=4, bin_scale=2)).encode([[0], [625], [1562.5], [1e4], [np.nan]])
    assert_allclose(z[1:, 1:] - z[0, 1:], [[2, 0, 0, 0], [2, 1, 0, 0], [2, 2, 2, 2], [2, 2, 0, 0]], atol=1e-6)


def test_each_level_of_a_discrete_column_is_a_bin_edge():
    X = np.repeat([0.0, 1, 2, 50], [970, 10, 10, 10])[:, None]
    z = fit_encoder(X, spec=EncodingSpec(bin_scale=1)).encode([[0], [1], [2], [50]])
    assert_allclose(z[1:, 1:] - z[0, 1:], np.tri(3), atol=1e-6)


@pytest.mark.parametrize(("column_count", "bin_count"), [(10, 32), (100, 10), (784, 0)])
def test_bins_stay_within_the_budget(column_count, bin_count):
    X = np.random.default_rng(0).random((300, column_count))
    assert fit_encoder(X).encoder.width == column_count * (1 + bin_count)


@pytest.mark.parametrize("spec", [EncodingSpec(), NO_BINS])
def test_heavy_tail_is_resolved_inside_the_training_range_and_constant_outside(spec):
    values = np.exp(2 * NORMAL)
    fitted = fit_encoder(values[:, None], spec=spec)
    half, maximum, beyond = fitted.encode(values.max() * np.array([[0.5], [1], [1e30]]))
    assert np.abs(maximum - half).max() > 0.3
    assert_allclose(beyond, maximum, atol=1e-6)


@pytest.mark.parametrize("spec", [EncodingSpec(), NO_BINS])
@pytest.mark.parametrize("sentinel", [0, -999])
def test_sentinel_is_an_ordinary_value_that_does_not_affect_the_scale(spec, sentinel):
    values = np.select([UNIFORM < 0.2, UNIFORM < 0.4], [sentinel, np.nan], 230 + 4 * NORMAL)
    fitted = fit_encoder(values[:, None], spec=spec)
    exact, nearby, missing = fitted.encode([[sentinel], [sentinel + 0.01], [np.nan]])
    assert_allclose(nearby, exact, atol=1e-3)
    assert np.abs(missing - exact).max() > 1
    assert 0.8 < fitted.encode(values[UNIFORM >= 0.4, None])[:, 0].std() < 1


@pytest.mark.parametrize(
    ("frequency", "row_count", "expected_periods"),
    [
        ("min", 1000, set()),
        ("h", 100, {"day"}),
        ("h", 1000, {"day", "week"}),
        ("D", 250, {"week"}),
        ("D", 1000, {"week", "year"}),
        ("W", 200, {"year"}),
    ],
)
def test_calendar_periods_follow_span_and_resolution(frequency, row_count, expected_periods):
    table = pd.DataFrame({"time": pd.date_range("2021-01-01", periods=row_count, freq=frequency)})
    names = fit_encoder(table).encode_named(table)
    assert {name.removeprefix("time:").removesuffix("_sin1") for name in names if "sin1" in name} == expected_periods


def test_future_dates_keep_their_phase_and_have_no_trend():
    table = pd.DataFrame({"time": pd.date_range("2021-01-01", periods=24 * 14, freq="h")})
    times = pd.to_datetime(["2021-01-14 23:00", "2021-01-21 23:00", "2031-01-02 23:00", "2031-01-02 06:00"])
    inputs = fit_encoder(table).encode_named(pd.DataFrame({"time": times}))
    for values in inputs.values():
        assert_allclose(values[1:3], values[0], atol=1e-4)
    assert inputs["time:day_sin1"][3] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("spec", [STANDARD_SPEC, EncodingSpec()])
def test_raw_dtype_does_not_change_float32_inputs(spec):
    X = np.c_[NORMAL, np.exp(3 * NORMAL), UNIFORM.round(1), np.where(UNIFORM < 0.3, -999.9, NORMAL)]
    rounded = X.astype(np.float32)
    assert_array_equal(fit_encoder(X, spec=spec).encode(X), fit_encoder(rounded, spec=spec).encode(rounded))


@pytest.mark.parametrize(("mean", "deviation"), [(1e12, 0.5), (1e3, 1e-6), (0, 1e-60), (-5e80, 1e80)])
def test_inputs_do_not_depend_on_the_unit(mean, deviation):
    X = mean + deviation * NORMAL[:, None]
    assert_allclose(fit_encoder(X).encode(X), fit_encoder(NORMAL[:, None]).encode(NORMAL[:, None]), atol=5e-3)
