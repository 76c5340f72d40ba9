"""The settings that select and size the feature transformers."""

from dataclasses import asdict, dataclass, fields
from typing import Any

MIN_LEVEL_ROWS = 5  # No target statistic or count is stored for a value with fewer training rows.


@dataclass(frozen=True)
class EncodingSpec:
    """The settings of one `Encoder`. See docs/encoding.md."""

    bin_count: int = 32  # Maximum piecewise-linear bins per numeric column. Values below 2 give no quantile bins.
    bin_scale: float = 0.8  # Range of each bin's input.
    bin_budget: int = 1024  # Maximum bins of all columns together.
    score_scale: float = 1.0  # Factor of the standard score.
    soft_clip: float = 3.0  # Asymptote of the standard score, before `score_scale`.
    calendar_harmonics: int = 3  # Maximum harmonics of the day, the week and the year for each date column.
    max_one_hot_levels: int = 128  # Maximum one-hot inputs per categorical column.
    one_hot_scale: float = 1.0
    target_encoding_levels: int | None = 32  # Columns with more levels are target-encoded. None disables it.
    one_hot_with_targets: bool = True  # Whether a target-encoded column also gets one-hot inputs.
    numeric_target_scale: float = 0.0  # Factor of the target encoding of repeated numeric values. 0 disables it.
    rank_scale: float = 0.0  # Standard deviation of a rank input for each numeric column. 0 disables it.
    rule_count: int = 0  # Maximum rules from the booster.
    importance_power: float = 0.0  # Each column's inputs are scaled by its importance in the booster to this power.
    standard_rules: bool = False  # The scaling, sentinel, rare-category and sparse rules of format 1; no centring.

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None and not 0 <= value < float("inf"):
                raise ValueError(f"{field.name} must be finite and >= 0, got {value!r}")
        if self.soft_clip == 0:
            raise ValueError(f"soft_clip must be > 0, got {self.soft_clip!r}")

    @property
    def needs_booster(self) -> bool:
        """Whether `Encoder.fit` requires `booster`."""
        return bool(self.rule_count or self.importance_power)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> EncodingSpec:
        return cls(**state)


STANDARD_SPEC = EncodingSpec(
    bin_count=0,
    bin_budget=0,
    calendar_harmonics=0,
    max_one_hot_levels=512,
    target_encoding_levels=None,
    standard_rules=True,
)
