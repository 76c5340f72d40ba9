"""The number of network inputs, estimated from a schema without data."""

from collections import Counter

import numpy as np

from dasknewton.data import Schema
from dasknewton.encoding.category_targets import count_target_dimensions
from dasknewton.encoding.spec import STANDARD_SPEC, EncodingSpec
from dasknewton.encoding.transformers.calendar import PERIOD_NAMES
from dasknewton.encoding.transformers.one_hot import MAX_ONE_HOT_WIDTH
from dasknewton.encoding.transformers.piecewise_linear import limit_bin_count


def estimate_width(schema: Schema, spec: EncodingSpec = STANDARD_SPEC) -> int:
    """Return `Encoder.width` for continuous numbers, frequent categories, all periods and rules, and no NaN."""
    kind_counts = Counter(column.kind for column in schema.columns) or Counter(numeric=schema.n_features)
    level_counts = np.array([len(schema.columns[column].categories) for column in schema.categorical], int)
    binned_count = kind_counts["numeric"] + kind_counts["date"]
    bin_count = limit_bin_count(np.full(binned_count, spec.bin_count + 1), spec.bin_count, spec.bin_budget)
    width = schema.n_features - len(level_counts) + binned_count * bin_count
    width += kind_counts["date"] * len(PERIOD_NAMES) * 2 * spec.calendar_harmonics
    has_targets = level_counts > (np.inf if spec.target_encoding_levels is None else spec.target_encoding_levels)
    one_hot_counts = np.minimum(level_counts, spec.max_one_hot_levels)[~has_targets | spec.one_hot_with_targets]
    width += min(one_hot_counts.sum(), MAX_ONE_HOT_WIDTH) + has_targets.sum() * (count_target_dimensions(schema) + 1)
    if spec.rank_scale and binned_count <= spec.bin_budget // 2:
        width += binned_count
    return int(width + spec.rule_count)
