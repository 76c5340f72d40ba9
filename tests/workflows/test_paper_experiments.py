import numpy as np
import pytest

from dasknewton import NewtonClassifier, linearize
from dasknewton.graphs.grid import Grid
from workflows.datasets import FILES, Catalog
from workflows.paper_experiments import __main__ as command
from workflows.paper_experiments import report, runs, settings, sgd, speed
from workflows.results import Results

DATASET = settings.QUICK_DATASET


def make_run(scores, iteration_seconds, cg_steps=0, objectives=None):
    curve = [
        {"iteration": iteration, "seconds": iteration * iteration_seconds, "score": score, "objective": objective}
        for iteration, (score, objective) in enumerate(zip(scores, objectives or scores), 1)
    ]
    return {**curve[-1], "cg_steps": cg_steps, "curve": curve}


def test_all_ten_datasets_have_files_and_a_valid_split():
    networks = {name: network for name, network in settings.NETWORKS.items() if name != DATASET}
    assert len(networks) == 10
    for name, network in networks.items():
        assert (
            Grid.from_widths((FILES[name].n_features, *network.hidden_sizes, 2), network.split).split == network.split
        )


def test_sgd_has_the_objective_and_gradient_of_the_newton_variants():
    data = settings.load_dataset(Catalog(), DATASET)
    estimator = NewtonClassifier(**settings.get_parameters(DATASET, settings.PROPOSED, 1, 0)).fit(data.X, data.y)
    linearization, layers, targets = (
        linearize(estimator, data.X, data.y),
        estimator.model_.members[0].read_layers(),
        np.eye(10)[data.y],
    )
    assert sgd.compute_objective(layers, data.X, targets) == pytest.approx(linearization.value, rel=1e-5)
    parts = sgd.compute_gradient(layers, data.X, targets, len(data.y))
    flat = np.concatenate([np.append(weights.T, bias) for weights, bias in parts])
    np.testing.assert_allclose(flat, linearization.gradient, atol=1e-4)


def test_sgd_learns():
    assert runs.run_variant(DATASET, settings.load_dataset(Catalog(), DATASET), "sgd", 20, 0)["score"] > 0.9


def test_scoring_time_is_excluded(monkeypatch):
    monkeypatch.setattr(runs, "perf_counter", iter([10, 11, 111, 113, 200]).__next__)
    curve = runs.LearningCurve(DATASET, Catalog().load(DATASET))
    for iteration in (1, 2):
        with curve.add_point(iteration):
            pass
    assert [point["seconds"] for point in curve.points] == [1, 3]


def test_claims_are_checked_against_the_runs():
    variant_runs = {
        settings.PROPOSED: make_run([0.5, 0.7, 0.9], 1, cg_steps=30),
        "no-damping": make_run([0.6, 0.9, 0.95], 4, cg_steps=300),
        "no-combination": make_run([0.8, 0.8, 0.8], 0.5),
    }
    assert [claim[1:] for claim in report.check_claims(variant_runs)] == [
        (3, 2, True),
        (3, 8, True),
        (10, 100, True),
        (3, 1, False),
        (3, 0.5, False),
        (1, 0.5, False),
    ]


def test_kronecker_speedup_compares_times_to_the_same_objective(tmp_path):
    results = Results(tmp_path / "results.json")
    for variant, objectives, iteration_seconds in (
        (settings.PROPOSED, [3, 1.04, 1], 10),
        ("kronecker", [2, 1.06, 1.01], 1),
        ("kronecker-cg", [3, 2, 2], 1),
    ):
        results.measure(f"usps/{variant}", {}, make_run([0.9] * 3, iteration_seconds, objectives=objectives).copy)
    text = report.format_kronecker_speedup(results)
    assert "| 20 | kronecker | 3 | 6.7× |" in text
    assert "| kronecker-cg | not reached |" in text


def test_cg_flops_count_the_contraction_in_each_partition():
    first, second = 5 * (3 + 1) * 4 + 5 * 4 * 2, 5 * (4 + 1) * 2 + 2 * 5 * 2 * 2
    assert speed.count_cg_flops((3, 4, 2), (1, 2, 1), row_count=5) == 4 * (first + second)


def test_quick_mode_runs_every_variant_and_resumes_after_an_interruption(tmp_path, monkeypatch):
    started_variants = []

    def run_with_interrupt(name, data, variant, **options):
        started_variants.append(variant)
        if len(started_variants) == 3:
            raise KeyboardInterrupt
        return runs.run_variant(name, data, variant, **options)

    monkeypatch.setattr(command, "run_variant", run_with_interrupt)
    arguments = ["--quick", "--parts", "compare", "--out", str(tmp_path)]
    with pytest.raises(KeyboardInterrupt):
        command.main(arguments)
    command.main(arguments)
    assert started_variants == [*settings.VARIANTS[:3], *settings.VARIANTS[2:]]

    results = Results(tmp_path / "quick" / "results.json")
    for variant in settings.VARIANT_OVERRIDES:
        objectives = [point["objective"] for point in results.get(f"{DATASET}/{variant}")["curve"]]
        assert objectives == sorted(objectives, reverse=True)
        assert objectives[-1] < objectives[0]
    assert results.get(f"{DATASET}/default")["score"] > 0.9
    assert "VII: (61) takes fewer iterations" in (tmp_path / "quick" / "report.md").read_text()
    assert (tmp_path / "quick" / f"{DATASET}.png").read_bytes().startswith(b"\x89PNG")


def test_unsplit_factors_have_the_same_objective():
    data = settings.load_dataset(Catalog(), DATASET)
    blocks, whole = (
        NewtonClassifier(**settings.get_parameters(DATASET, variant, 10, 0)).fit(data.X, data.y)
        for variant in ("kronecker", "kronecker-whole")
    )
    assert [w.numblocks for w in blocks.coefs_] == [(1, 2), (2, 2), (2, 1)]
    assert [w.numblocks for w in whole.coefs_] == [(1, 1)] * 3
    theta = linearize(whole, data.X, data.y).theta
    assert linearize(blocks, data.X, data.y, theta=theta).value == pytest.approx(whole.history_[-1]["objective"], 1e-5)
