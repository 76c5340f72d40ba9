"""Fitting the encoders of one or more networks, with the pass over the rows that target encoding needs."""

import warnings
from collections.abc import Sequence

from dasknewton.data import Source
from dasknewton.encoding import (
    Booster,
    Encoder,
    EncodingSpec,
    Folds,
    Summary,
    find_numeric_levels,
    needs_category_targets,
)
from dasknewton.session import Session
from dasknewton.solver.statistics import FoldRows, summarize_folds

_MIN_FOLD_COUNT, _MAX_FOLD_COUNT, _PREFERRED_FOLD_ROWS = 10, 40, 4000


def get_fold_count(row_count: int) -> int:
    return min(max(_MIN_FOLD_COUNT, row_count // _PREFERRED_FOLD_ROWS), _MAX_FOLD_COUNT)


def create_folds(source: Source, summary: Summary) -> Folds:
    """The folds do not depend on the fit's seed, so that `warm_start` validates each member on the same rows."""
    return Folds.from_summary(source.schema, summary, get_fold_count(summary.row_count), seed=0)


def fit_encoders(
    session: Session,
    source: Source,
    summary: Summary,
    scale: bool,
    specs: Sequence[EncodingSpec],
    folds: Folds,
    validation_count: int,
) -> tuple[list[Encoder], FoldRows]:
    """Return an encoder for each of `specs`, and the rows of the first `validation_count` folds."""
    schema = source.schema
    needs_targets = scale and any(needs_category_targets(schema, summary, spec) for spec in specs)
    numeric_levels = find_numeric_levels(schema, summary, specs) if needs_targets else None
    category_targets, fold_rows = summarize_folds(session, source, folds, validation_count, numeric_levels)
    needs_booster = scale and any(spec.needs_booster for spec in specs)
    booster = Booster.fit(schema, summary, folds, range(validation_count)) if needs_booster else None
    encoders = {
        spec: Encoder.fit(schema, summary, scale, spec, category_targets, booster) for spec in dict.fromkeys(specs)
    }
    return [encoders[spec] for spec in specs], fold_rows


def update_encoders(
    session: Session, source: Source, summary: Summary, encoders: Sequence[Encoder], folds: Folds, validation_count: int
) -> tuple[list[Encoder], FoldRows]:
    """Like `fit_encoders` for `warm_start`: the inputs stay, and their target means are taken from the new rows."""
    numeric_levels = None
    if any(encoder.has_target_encoding for encoder in encoders):
        numeric_levels = {column: levels for encoder in encoders for column, levels in encoder.numeric_levels.items()}
    category_targets, fold_rows = summarize_folds(session, source, folds, validation_count, numeric_levels)
    return [
        encoder.with_fold_statistics(category_targets) if category_targets else encoder for encoder in encoders
    ], fold_rows


def warn_about_new_categories(encoder: Encoder, source: Source, summary: Summary) -> None:
    if names := encoder.find_new_categories(summary, source.schema):
        warnings.warn(
            f"warm_start keeps the fitted inputs, so the new categories in the columns {names} are treated as unseen; "
            "fit with warm_start=False to learn them",
            stacklevel=2,
        )
