"""The passes over the rows before training, and the choice between one network and an ensemble."""

from dasknewton.data import Source
from dasknewton.encoding import Encoder, needs_category_targets
from dasknewton.kernels.blas import single_blas_thread
from dasknewton.model import Model
from dasknewton.session import Session
from dasknewton.solver.cost import Workload
from dasknewton.solver.encoders import create_folds, fit_encoders, update_encoders, warn_about_new_categories
from dasknewton.solver.ensemble.portfolio import uses_ensemble
from dasknewton.solver.ensemble.preparation import prepare_ensemble
from dasknewton.solver.ensemble.problem import EnsembleProblem
from dasknewton.solver.problem import NetworkProblem, build_problem, split_validation
from dasknewton.solver.settings import Settings
from dasknewton.solver.statistics import LabelledSource, SourceStatistics, summarize_source, summarize_targets


def prepare_problem(
    session: Session, settings: Settings, source: Source, validation: Source | None, seed: int, warm_start: Model | None
) -> NetworkProblem | EnsembleProblem:
    if warm_start and settings.n_estimators not in (None, len(warm_start.members)):
        raise ValueError(
            f"warm_start continues the {len(warm_start.members)} fitted networks, and the parameters now give "
            f"n_estimators={settings.n_estimators}"
        )
    is_ensemble = len(warm_start.members) > 1 if warm_start else uses_ensemble(settings, source.schema, source.n_rows)
    if warm_start and is_ensemble:
        _check_member_sizes(settings, warm_start)
    if validation is None and not (is_ensemble and settings.validation_fraction is None):
        source, validation = split_validation(settings, source, seed)
    statistics = summarize_source(session, source)
    if warm_start:
        warn_about_new_categories(warm_start.encoder, source, statistics.features)
    with single_blas_thread:
        prepare = prepare_ensemble if is_ensemble else prepare_network
        return prepare(session, settings, source, statistics, validation, seed, warm_start)


def _check_member_sizes(settings: Settings, warm_start: Model) -> None:
    if any(settings.hidden_layer_sizes not in (None, member.grid.widths[1:-1]) for member in warm_start.members):
        raise ValueError(
            f"warm_start continues the fitted networks {warm_start.describe_networks()}, and the parameters now give "
            f"hidden_layer_sizes={settings.hidden_layer_sizes}"
        )


def prepare_network(
    session: Session,
    settings: Settings,
    source: Source,
    statistics: SourceStatistics,
    validation: Source | None,
    seed: int,
    warm_start: Model | None,
) -> NetworkProblem:
    summary, spec, folds = statistics.features, settings.single_encoding, None
    if warm_start and warm_start.encoder.has_target_encoding:
        folds = create_folds(source, summary)
        (encoder,), _ = update_encoders(session, source, summary, [warm_start.encoder], folds, validation_count=0)
    elif warm_start:
        encoder = warm_start.encoder
    elif settings.scale and (spec.needs_booster or needs_category_targets(source.schema, summary, spec)):
        folds = create_folds(source, summary)
        (encoder,), _ = fit_encoders(session, source, summary, settings.scale, [spec], folds, validation_count=0)
    else:
        encoder = Encoder.fit(source.schema, summary, settings.scale, spec)
    labelled_validation = LabelledSource(validation, summarize_targets(session, validation)) if validation else None
    training = LabelledSource(source, statistics.targets, folds)
    return build_problem(settings, training, summary, encoder, labelled_validation, seed, warm_start)


def list_workloads(problem: NetworkProblem | EnsembleProblem) -> list[Workload]:
    """Return the workload of the network, or of one member of each type."""
    members = [item.member for item in problem.types] if isinstance(problem, EnsembleProblem) else problem.model.members
    row_count = problem.training.targets.row_count
    return [
        Workload(problem.settings, member.grid, row_count, member.preprocessor.encoder.sparse) for member in members
    ]
