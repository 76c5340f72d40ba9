import numpy as np
import pandas as pd
import pytest
from encoding_helpers import VALIDATION_FOLDS, fit_encoder, read_blocks, reload_encoder, run_onnx, summarize_blocks
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import LinearRegression

from dasknewton.encoding import Encoder, EncodingSpec, Folds
from dasknewton.encoding.onnx_inputs import create_graph

SPEC = EncodingSpec(bin_count=0, rule_count=30, importance_power=0.25)
ROW_COUNT = 1500
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.lognormal(size=(ROW_COUNT, 4)), columns=[*"abcd"]).assign(
    color=RNG.choice(["red", "green", "blue", None], ROW_COUNT),
    shop=[f"shop {index}" for index in RNG.integers(0, 150, ROW_COUNT)],
)
TABLE.loc[:99, "b"] = np.nan
LABELS = ((TABLE["a"] > 1) & (TABLE["b"] > 0.7) & TABLE["color"].isin(["red", "blue"])).to_numpy()


@pytest.mark.parametrize(
    "y",
    [LABELS, 1e9 + 5.0 * LABELS, np.where(LABELS, 0, RNG.integers(1, 3, ROW_COUNT))],
    ids=["binary", "regression", "multiclass"],
)
def test_rules_recover_a_conjunction_and_its_columns_are_amplified(y):
    fitted = fit_encoder(TABLE, y, spec=SPEC)
    inputs, is_rule = fitted.encode(TABLE), fitted.encoder.input_kinds == "rules"
    assert is_rule.sum() == 30 and np.ptp(fitted.encoder.group_indices[is_rule]) == 0
    rule_score, additive_score = (
        LinearRegression().fit(inputs[:1000, mask], LABELS[:1000]).score(inputs[1000:, mask], LABELS[1000:])
        for mask in (is_rule, ~is_rule)
    )
    assert rule_score > 0.75 and additive_score < 0.4
    named = fitted.encode_named(TABLE)
    assert named["a"].std() > 1.2 * max(named["c"].std(), named["d"].std())
    assert np.ptp(named["color=red"]) > 1 > np.ptp(named["shop=shop 0"])

    graph, raw = create_graph(fitted.schema, [fitted.encoder])
    outputs = reload_encoder(fitted.encoder).build_onnx_nodes(graph, raw)
    graph.add_output("inputs", outputs, np.float32, fitted.encoder.width)
    assert_allclose(run_onnx(graph.build_model(), TABLE)[0], inputs, atol=1e-5)


def test_rules_and_importances_do_not_depend_on_validation_labels():
    table = TABLE.drop(columns="shop")
    fitted = fit_encoder(table, 1.0 * LABELS, spec=SPEC)
    y = np.where(np.isin(fitted.fold_indices, VALIDATION_FOLDS), 9 * table["c"], LABELS)
    assert_array_equal(fit_encoder(table, y, spec=SPEC).encode(table), fitted.encode(table))


def test_importances_follow_sample_weights():
    is_heavy = np.arange(ROW_COUNT) % 4 == 0
    y = np.where(is_heavy, TABLE["c"], TABLE["d"]) > 1
    named = fit_encoder(TABLE, y, np.where(is_heavy, 1e6, 1e3), spec=SPEC).encode_named(TABLE)
    assert named["c"].std() > 2 * named["d"].std()


@pytest.mark.parametrize(
    ("X", "y"),
    [
        (np.eye(2), [0, 1]),
        (np.full((40, 2), np.nan), np.arange(40.0)),
        (np.eye(40), np.ones(40)),
        (sparse.eye(400, format="csr"), np.arange(400) % 20),
    ],
    ids=["two_rows", "missing", "constant_target", "sparse"],
)
def test_data_without_splits_has_no_rules_and_equal_importances(X, y):
    expected = fit_encoder(X, y, spec=EncodingSpec(bin_count=0)).encode(X)
    assert (sparse.csr_matrix(fit_encoder(X, y, spec=SPEC).encode(X)) != sparse.csr_matrix(expected)).nnz == 0


def test_sample_rows_have_the_folds_of_their_blocks():
    values = np.arange(40_000.0)
    schema, blocks = read_blocks(values[:, None] % 2, values)
    summary = summarize_blocks(schema, blocks)
    folds = Folds.from_summary(schema, summary, 10, seed=3)
    expected = np.concatenate([folds.assign(rows, index) for index, rows in enumerate(blocks)])
    assert_array_equal(folds.assign_sample(summary), expected[summary.sample.y[:, 0].astype(int)])


def test_fit_requires_a_booster():
    schema, blocks = read_blocks(np.eye(4))
    with pytest.raises(ValueError, match="booster is required"):
        Encoder.fit(schema, summarize_blocks(schema, blocks), spec=SPEC)
