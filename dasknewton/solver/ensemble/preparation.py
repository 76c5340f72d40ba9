"""From settings and statistics to an `EnsembleProblem`."""

from dataclasses import replace
from itertools import groupby

import numpy as np

from dasknewton.data import Source
from dasknewton.encoding import Encoder, Preprocessor, prune_schema
from dasknewton.encoding.target_transform import LogTargetTransform
from dasknewton.model import Member, Model
from dasknewton.session import Session
from dasknewton.solver.baseline import fit_constant_model
from dasknewton.solver.encoders import create_folds, fit_encoders, update_encoders
from dasknewton.solver.ensemble.portfolio import (
    MemberTuning,
    MemberType,
    assign_folds,
    is_stackable,
    list_member_types,
    plan_groups,
)
from dasknewton.solver.ensemble.problem import EnsembleProblem, TypeProblem
from dasknewton.solver.initialization import WeightInitializer
from dasknewton.solver.problem import build_grid, build_preprocessor, compute_mean_input_square
from dasknewton.solver.settings import Settings
from dasknewton.solver.statistics import LabelledSource, SourceStatistics, summarize_source


def prepare_ensemble(
    session: Session,
    settings: Settings,
    source: Source,
    statistics: SourceStatistics,
    validation: Source | None,
    seed: int,
    warm_start: Model | None,
) -> EnsembleProblem:
    schema, (summary, targets) = source.schema, statistics
    folds, (loss, link, _) = create_folds(source, summary), settings.resolve_loss(schema)
    if warm_start:
        initial_members = [
            list(members) for _, members in groupby(warm_start.members, lambda member: member.preprocessor)
        ]
        fold_indices = [[member.fold_index % folds.fold_count for member in members] for members in initial_members]
        fitted = [members[0].preprocessor.encoder for members in initial_members]
        encoders, fold_rows = update_encoders(session, source, summary, fitted, folds, 1 + max(map(max, fold_indices)))
    else:
        member_types, initial_members = list_member_types(settings, targets.row_count), None
        fold_indices = assign_folds(settings, len(member_types), folds.fold_count, targets.row_count)
        specs = [member_type.encoding for member_type in member_types]
        encoders, fold_rows = fit_encoders(
            session, source, summary, settings.scale, specs, folds, 1 + max(map(max, fold_indices))
        )
    preprocessor = build_preprocessor(settings, schema, targets, encoders[0], warm_start)
    output_bias, baseline = fit_constant_model(settings, preprocessor, targets, schema)
    if initial_members:
        types = [_continue_type(members, preprocessor, encoder) for members, encoder in zip(initial_members, encoders)]
    else:
        types = [
            _build_type(settings, source, statistics, member_type, replace(preprocessor, encoder=encoder), output_bias)
            for member_type, encoder in zip(member_types, encoders)
        ]
    is_stacked = all(
        is_stackable(settings, item.member.grid, item.member.preprocessor.encoder.sparse) for item in types
    )
    validation_statistics = validation and summarize_source(session, validation)
    return EnsembleProblem(
        settings=settings,
        seed=seed,
        types=types,
        groups=plan_groups(fold_indices, is_stacked),
        is_stacked=is_stacked,
        training=LabelledSource(source, targets, folds),
        validation=LabelledSource(validation, validation_statistics.targets)
        if validation and validation_statistics
        else None,
        summary=summary,
        folds=folds,
        fold_rows=fold_rows,
        validation_rows=validation_statistics.features.sample if validation_statistics else None,
        model=Model(prune_schema(schema, encoders), (), settings.loss_name, link),
        loss=loss,
        baseline=baseline,
    )


def _build_type(
    settings: Settings,
    source: Source,
    statistics: SourceStatistics,
    member_type: MemberType,
    preprocessor: Preprocessor,
    output_bias: np.ndarray,
) -> TypeProblem:
    (summary, targets), encoder = statistics, preprocessor.encoder
    if (
        member_type.transforms_target
        and settings.scale
        and (settings.task, settings.loss_name) == ("regression", "squared_error")
    ):
        low, high = preprocessor.scale_targets(np.array([[targets.minimum], [targets.maximum]], float))[:, 0]
        transform = LogTargetTransform.fit(preprocessor.scale_targets(summary.sample.y), low, high)
        preprocessor = replace(preprocessor, target_transform=transform)
    grid = build_grid(settings, source.schema, encoder.width, member_type.hidden_layer_sizes, encoder.sparse)
    input_gains = member_type.input_gain * ~np.isin(encoder.input_kinds, member_type.zero_input_kinds)
    arguments = compute_mean_input_square(encoder, summary), output_bias, member_type.activation, input_gains[:, None]
    initializer = WeightInitializer(settings.init, grid, settings.dtype, 0, *arguments)
    return TypeProblem(Member(preprocessor, grid, member_type.activation, []), initializer, member_type.tuning)


def _continue_type(members: list[Member], preprocessor: Preprocessor, encoder: Encoder) -> TypeProblem:
    transform = members[0].preprocessor.target_transform
    preprocessor = replace(
        preprocessor, encoder=encoder, target_transform=transform and replace(transform, correction=1.0)
    )
    return TypeProblem(replace(members[0], preprocessor=preprocessor), members, MemberTuning())
