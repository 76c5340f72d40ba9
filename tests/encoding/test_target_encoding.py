import json

import numpy as np
import pandas as pd
import pytest
from encoding_helpers import FOLD_COUNT, fit_encoder, read_blocks, reload_encoder, summarize_blocks
from numpy.testing import assert_allclose, assert_array_equal

from dasknewton.data import Rows
from dasknewton.encoding import CategoryTargets, Encoder, EncodingSpec, prune_schema

ROW_COUNT = 20_000  # Two blocks.
SHOPS = np.random.default_rng(0).integers(0, 500, ROW_COUNT)
EFFECTS = np.random.default_rng(1).normal(size=500)[SHOPS]
NOISE = np.random.default_rng(2).normal(size=ROW_COUNT)
TABLE = pd.DataFrame({"shop": [f"shop {index}" for index in SHOPS]})
FOLD_INDICES = (np.arange(ROW_COUNT) % (FOLD_COUNT + 1) - 1).astype(np.int8)


def encode_out_of_fold(y, table=TABLE, **options):
    fitted = fit_encoder(table, y, **options)
    return fitted.encode_named(table, fitted.fold_indices)


@pytest.mark.parametrize("y", [EFFECTS + NOISE, 1e12 + EFFECTS + NOISE, EFFECTS + NOISE > 0])
def test_target_means_recover_level_effects(y):
    values = encode_out_of_fold(y)["shop:target0"]
    assert np.corrcoef(values, EFFECTS)[0, 1] > 0.9
    assert abs(values.mean()) < 0.05 and 0.8 < values.std() < 1


@pytest.mark.parametrize("y", [NOISE, NOISE > 0])
def test_out_of_fold_means_are_uncorrelated_with_random_labels(y):
    assert abs(np.corrcoef(encode_out_of_fold(y)["shop:target0"], y)[0, 1]) < 0.03


@pytest.mark.parametrize("fold_index", [-1, 0, FOLD_COUNT - 1])
def test_inputs_of_a_fold_do_not_depend_on_its_labels(fold_index):
    in_fold = fold_index == FOLD_INDICES
    before, after = (
        fit_encoder(TABLE, y, fold_indices=FOLD_INDICES).encode(TABLE, fold_indices=FOLD_INDICES)
        for y in (EFFECTS, np.where(in_fold, 50 + 9 * NOISE, EFFECTS))
    )
    assert_array_equal(before[in_fold], after[in_fold])
    assert np.abs(before - after).max() > 0.5


def test_sample_weights_count_at_any_scale():
    is_corrupt = NOISE > 0
    y, weights = np.where(is_corrupt, -EFFECTS, EFFECTS), np.where(is_corrupt, 1e-3, 1)
    small, large = (encode_out_of_fold(y, sample_weight=scale * weights)["shop:target0"] for scale in (1e-6, 1e6))
    assert_allclose(small, large, atol=1e-5)
    assert np.corrcoef(small, EFFECTS)[0, 1] > 0.98


def test_many_classes_have_a_bounded_code_that_separates_them():
    inputs = encode_out_of_fold(SHOPS % 100)
    codes = np.column_stack([values for name, values in inputs.items() if ":target" in name])
    centroids = np.array([codes[label == SHOPS % 100].mean(axis=0) for label in range(100)])
    nearest = np.square(codes[:1000, None] - centroids).sum(axis=2).argmin(axis=1)
    assert codes.shape[1] == 8 and np.mean(nearest == SHOPS[:1000] % 100) > 0.99


def test_repeated_numeric_values_are_target_encoded_on_request():
    table = pd.DataFrame({"price": SHOPS / 100 - 2, "noise": NOISE})
    inputs = encode_out_of_fold(EFFECTS + NOISE, table, spec=EncodingSpec(numeric_target_scale=0.5))
    assert np.corrcoef(inputs["price:target0"], EFFECTS)[0, 1] > 0.95
    assert "noise:target0" not in inputs and "price:target0" not in encode_out_of_fold(EFFECTS, table)


def test_count_of_an_unseen_value_is_that_of_the_least_frequent_training_value():
    table = pd.DataFrame({"shop": np.repeat([f"shop {index}" for index in range(40)], [200, 10] * 20)})
    new_rows = pd.DataFrame({"shop": ["shop 0", "shop 1", "unseen"]})
    frequent, infrequent, unseen = fit_encoder(table).encode_named(new_rows)["shop:count"]
    assert frequent > 0 > infrequent == unseen


def test_rare_value_is_encoded_as_unseen_and_is_not_stored():
    table = pd.DataFrame({"shop": ["private"] * 4 + ["public"] * 5 + TABLE["shop"][9:].tolist()})
    fitted = fit_encoder(table, np.where(np.arange(ROW_COUNT) < 9, 5, EFFECTS))
    private, public, unseen = fitted.encode(pd.DataFrame({"shop": ["private", "public", "unseen"]}))
    assert_array_equal(private, unseen)
    assert np.abs(public - unseen).max() > 1
    pruned = prune_schema(fitted.schema, [fitted.encoder])
    stored = json.dumps(pruned.to_json())
    assert "public" in stored and "private" not in stored
    expected = fitted.encode(table)
    fitted.schema = pruned
    assert_array_equal(fitted.encode(table), expected)


@pytest.mark.parametrize("copy_encoder", [reload_encoder, Encoder.without_fold_statistics])
def test_fold_statistics_are_not_kept(copy_encoder):
    fitted = fit_encoder(TABLE, EFFECTS)
    encoder, x = copy_encoder(fitted.encoder), fitted.read_features(TABLE[:50])
    assert_array_equal(encoder.transform(x), fitted.encoder.transform(x))
    with pytest.raises(ValueError, match="without fold statistics"):
        encoder.transform(x, fold_indices=fitted.fold_indices[:50])


def test_reloaded_encoder_gets_fold_statistics_from_new_rows():
    table = TABLE.assign(price=SHOPS / 100)
    fitted = fit_encoder(table, EFFECTS, spec=EncodingSpec(numeric_target_scale=0.5))
    encoder, x, fold_indices = reload_encoder(fitted.encoder), fitted.read_features(table), fitted.fold_indices

    def refit_encoder(y, selection):
        rows, levels = Rows(x[selection], y[selection, None]), encoder.numeric_levels
        targets = CategoryTargets.from_rows(fitted.schema, rows, fold_indices[selection], FOLD_COUNT, levels)
        return encoder.with_fold_statistics(targets)

    expected = fitted.encoder.transform(x, fold_indices=fold_indices)
    assert_allclose(refit_encoder(EFFECTS, slice(None)).transform(x, fold_indices=fold_indices), expected, atol=1e-5)
    is_new = SHOPS < 250
    before, after = encoder.transform(x), refit_encoder(-EFFECTS, is_new).transform(x)
    assert_array_equal(after[~is_new], before[~is_new])
    index = 1 + encoder.get_feature_names(fitted.schema).index("shop:target0")
    assert np.corrcoef(after[is_new, index], before[is_new, index])[0, 1] < -0.99


def test_fit_requires_category_targets():
    schema, blocks = read_blocks(TABLE)
    with pytest.raises(ValueError, match=r"category_targets must cover .* \[0\], got None"):
        Encoder.fit(schema, summarize_blocks(schema, blocks), spec=EncodingSpec())
