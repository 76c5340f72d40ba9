"""Feature transformers. Each maps some raw columns to a contiguous range of network inputs."""

from dasknewton.encoding.transformers.base import DenseBatch, FeatureTransformer, OnnxBatch
from dasknewton.encoding.transformers.calendar import CalendarHarmonics
from dasknewton.encoding.transformers.missing_indicator import MissingIndicator
from dasknewton.encoding.transformers.one_hot import OneHot
from dasknewton.encoding.transformers.piecewise_linear import PiecewiseLinear
from dasknewton.encoding.transformers.rank_score import RankScore
from dasknewton.encoding.transformers.rules import Rules
from dasknewton.encoding.transformers.sparse_scaler import SparseScaler
from dasknewton.encoding.transformers.standard_score import StandardScore
from dasknewton.encoding.transformers.target_encoding import TargetEncoding

# In the order of their outputs. The outputs of `SparseScaler` follow them.
DENSE_TRANSFORMERS: tuple[type[FeatureTransformer], ...] = (
    StandardScore,
    MissingIndicator,
    OneHot,
    PiecewiseLinear,
    CalendarHarmonics,
    TargetEncoding,
    RankScore,
    Rules,
)

__all__ = ["DENSE_TRANSFORMERS", "DenseBatch", "FeatureTransformer", "OnnxBatch", "SparseScaler"]
