"""Encoding of raw features, targets and weights as the arrays that a network trains on."""

from dasknewton.encoding.booster import Booster
from dasknewton.encoding.category_targets import CategoryTargets, find_numeric_levels, needs_category_targets
from dasknewton.encoding.encoder import Encoder, prune_schema
from dasknewton.encoding.folds import NO_FOLD, Folds
from dasknewton.encoding.preprocessor import Preprocessor
from dasknewton.encoding.spec import STANDARD_SPEC, EncodingSpec
from dasknewton.encoding.summary import Summary
from dasknewton.encoding.target_transform import LogTargetTransform
from dasknewton.encoding.width import estimate_width

__all__ = [
    "NO_FOLD",
    "STANDARD_SPEC",
    "Booster",
    "CategoryTargets",
    "Encoder",
    "EncodingSpec",
    "Folds",
    "LogTargetTransform",
    "Preprocessor",
    "Summary",
    "estimate_width",
    "find_numeric_levels",
    "needs_category_targets",
    "prune_schema",
]
