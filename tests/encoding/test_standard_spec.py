import numpy as np
import pandas as pd
import pytest
from encoding_helpers import fit_encoder
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from dasknewton.encoding import STANDARD_SPEC, Encoder

ROW_COUNT = 3000
NORMAL = np.random.default_rng(0).normal(size=ROW_COUNT)
UNIFORM = np.random.default_rng(1).random(ROW_COUNT)


def encode_column(values, **options):
    return fit_encoder(values[:, None], spec=STANDARD_SPEC, **options).encode(values[:, None])


def standardize(values):
    return (values - values.mean()) / values.std()


@pytest.mark.parametrize(("mean", "deviation"), [(0, 1), (1e12, 0.5), (1e3, 1e-6), (0, 1e-60), (-5e80, 1e80)])
def test_normal_column_is_standardized_at_any_magnitude(mean, deviation):
    assert_allclose(encode_column(mean + deviation * NORMAL)[:, 0], standardize(NORMAL), atol=1e-3)


def test_outliers_are_clipped_and_do_not_dominate_the_scale():
    z = encode_column(np.where(UNIFORM < 0.02, 1e9 * NORMAL, NORMAL))[:, 0]
    assert 0.5 < z[UNIFORM >= 0.02].std() < 1
    assert np.abs(z).max() == 10


@pytest.mark.parametrize("fraction", [0.02, 0.3, 0.8])
@pytest.mark.parametrize(("marker", "declared"), [(np.nan, None), (-999, None), (9999.9, None), (0.25, 0.25)])
def test_missing_values_and_sentinels_are_imputed_and_flagged(marker, declared, fraction):
    is_missing = fraction > UNIFORM
    z = encode_column(np.where(is_missing, marker, 40 + NORMAL), missing_values=declared)
    assert_array_equal(z[:, 1], is_missing)
    assert not z[is_missing, 0].any()
    assert_allclose(z[~is_missing, 0], standardize(NORMAL[~is_missing]), atol=1e-4)


@pytest.mark.parametrize("fraction", [0.001, 0.02, 0.12])
def test_rarely_non_zero_column_is_not_amplified(fraction):
    for values in (np.ones(ROW_COUNT), np.random.default_rng(2).integers(1, 256, ROW_COUNT)):
        z = encode_column(np.where(fraction > UNIFORM, values, 0))
        assert z.shape[1] == 1 and 1.5 < z.max() < 2.5


def test_constant_training_column_is_always_zero():
    fitted = fit_encoder(np.c_[np.full(ROW_COUNT, 0.1), np.full(ROW_COUNT, np.nan), NORMAL], spec=STANDARD_SPEC)
    assert_array_equal(fitted.encode([[1e6, 7, np.nan]]), [[0, 0, 0]])


def test_rows_of_weight_zero_are_excluded():
    z = encode_column(np.where(UNIFORM < 0.4, 1e6 * NORMAL, NORMAL), sample_weight=(UNIFORM >= 0.4) * 1e-6)
    assert_allclose(z[UNIFORM >= 0.4, 0], standardize(NORMAL[UNIFORM >= 0.4]), atol=1e-4)


def test_categories_are_one_hot_and_identifiers_have_no_input():
    color = np.where(UNIFORM < 0.1, None, np.where(NORMAL > 0, "red", "blue"))
    table = pd.DataFrame({"color": color, "id": [f"u{index // 2}" for index in range(ROW_COUNT)]})
    new_rows = pd.DataFrame({"color": ["blue", "red", None, "green"], "id": "u1"})
    z = fit_encoder(table, spec=STANDARD_SPEC).encode(new_rows)
    assert_array_equal(z, [[0, 1, 0], [0, 0, 1], [1, 0, 0], [0, 0, 0]])


def test_one_hot_width_is_bounded():
    table = pd.DataFrame({"town": [f"t{index % 2000}" for index in range(20000)]})
    assert fit_encoder(table, spec=STANDARD_SPEC).encoder.width == 512


def test_sparse_columns_are_scaled_but_not_centered():
    X = sparse.csr_matrix([[0.1, 0, 200, 0], [0, 0, 0, 0], [0, 0.5, -50, 0], [np.nan, 0, 0, 0]])
    z = fit_encoder(X, spec=STANDARD_SPEC).encoder.transform(X)
    assert z.format == "csr"
    assert_allclose(z.toarray(), [[1, 0.1, 0, 1, 0], [1, 0, 0, 0, 0], [1, 0, 0.5, -0.25, 0], [1, 0, 0, 0, 0]])


@pytest.mark.parametrize("is_sparse", [False, True])
def test_format_1_state_is_restored(is_sparse):
    state = {
        "numeric": [0, 1],
        "shift": [0.0, 0.0] if is_sparse else [1.0, 2.0],
        "factor": [0.5, 4.0],
        "flagged": [] if is_sparse else [0],
        "hot_columns": [] if is_sparse else [2, 2],
        "hot_codes": [] if is_sparse else [0, 7],
        "sentinel": [None, None] if is_sparse else [-999.0, None, None],
        "missing_values": ["7.0"],
        "limit": 10.0,
        "precise": False,
        "sparse": is_sparse,
    }
    x = np.array([[3, 100, 7], [-999, 7, 0], [7, 1, np.nan]])
    if is_sparse:
        actual = Encoder.from_json(state).transform(sparse.csr_matrix(x[:, :2])).toarray()
        assert_array_equal(actual, [[1, 1.5, 10], [1, -10, 0], [1, 0, 4]])
    else:
        expected = [[1, 1, 10, 0, 0, 1], [1, 0, 0, 1, 1, 0], [1, 0, -4, 1, 0, 0]]
        assert_array_equal(Encoder.from_json(state).transform(x), expected)
