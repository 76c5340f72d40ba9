import bz2
import gzip
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from workflows.benchmarks import __main__ as command
from workflows.benchmarks import adamw, report, search, speed, tasks, time_to_target
from workflows.datasets import Catalog, evaluate_predictions
from workflows.results import Results, get_versions, hash_sources, select_datasets

TINY_TASK = tasks.Task("Iris", (8,), 0.9, sklearn_epochs=30)


def test_libsvm_files_are_one_based_and_padded_to_the_declared_width(tmp_path):
    (tmp_path / "pen").mkdir()
    (tmp_path / "pen" / "pendigits.bz2").write_bytes(bz2.compress(b"3 1:5 16:7\n4 2:1\n"))
    (tmp_path / "pendigits.t").write_text("3 2:9\n")
    catalog = Catalog(tmp_path, tmp_path / "cache")
    for _ in ("parsed", "cached"):
        data = catalog.load("pendigits")
        assert data.X[0].tolist() == [5, *[0] * 14, 7]
        assert data.X_test.tolist() == [[0, 9, *[0] * 14]]
        assert data.y.tolist() == [3, 4]
        (tmp_path / "pendigits.t").unlink(missing_ok=True)


def test_dataset_without_a_test_file_holds_out_a_fifth(tmp_path):
    lines = ["a,b,c,d,e,f,g,h,target", *(",".join([str(row)] * 8 + [str(row + 0.5)]) for row in range(20))]
    (tmp_path / "california_housing.csv.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    data = Catalog(tmp_path).load("california-housing")
    assert (data.X.shape, data.X_test.shape) == ((16, 8), (4, 8))
    assert sorted([*data.X[:, 0], *data.X_test[:, 0]]) == list(range(20))
    np.testing.assert_array_equal(data.y, data.X[:, 7] + 0.5)


def test_missing_datasets_are_skipped_unless_requested(tmp_path, capsys):
    assert select_datasets(Catalog(tmp_path), ["usps", "small-iris"], None) == ["small-iris"]
    assert "usps" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="no files for usps"):
        select_datasets(Catalog(tmp_path), ["usps", "small-iris"], ["usps"])


def test_scores_and_losses():
    probabilities, classes = np.array([[0.8, 0.2], [0.6, 0.4], [0.1, 0.9]]), np.array([-1, 1])
    y, loss = np.array([-1, 1, 1]), -math.log(0.8 * 0.4 * 0.9) / 3
    assert evaluate_predictions("a9a", y, probabilities, classes) == pytest.approx({"score": 2 / 3, "loss": loss})
    assert evaluate_predictions("higgs", y, probabilities, classes) == pytest.approx({"score": 1, "loss": loss})
    assert evaluate_predictions("abalone", np.array([0, 4]), np.array([1, 3])) == pytest.approx(
        {"score": 0.75, "loss": 1}
    )
    assert evaluate_predictions("a9a", y, probabilities * np.nan, classes)["score"] == -math.inf


def test_results_are_reused_only_for_the_same_settings(tmp_path):
    path = tmp_path / "results.json"
    assert Results(path).measure("a/ours", (1,), lambda: "first") == "first"
    assert Results(path).measure("a/ours", (1,), lambda: "second") == "first"
    assert Results(path, redo="peer").measure("a/ours", (1,), lambda: "second") == "first"
    assert Results(path, redo="ours").measure("a/ours", (1,), lambda: "second") == "second"
    assert Results(path).measure("a/ours", (2,), lambda: "third") == "third"


@pytest.mark.parametrize("package", ["dasknewton", "lightgbm"])
def test_results_are_not_reused_after_a_version_change(tmp_path, monkeypatch, package):
    path = tmp_path / "results.json"
    Results(path).measure("a/ours", (), lambda: "first")
    monkeypatch.setitem(get_versions(), package, "changed")
    assert Results(path).measure("a/ours", (), lambda: "second") == "second"


def test_source_hash_depends_on_every_module(tmp_path):
    (tmp_path / "subpackage").mkdir()
    hashes = []
    for source in ("x = 1", "x = 2", "x = 1"):
        (tmp_path / "subpackage" / "module.py").write_text(source)
        hashes.append(hash_sources(tmp_path))
    assert hashes[0] == hashes[2] != hashes[1]


@given(st.integers(-6, 12), st.integers(-6, 10))
def test_budget_search_finds_the_lowest_level_from_any_start(min_level, start):
    def run_trial(budget_level, seed):  # the first seed is one level better than the median
        return {"seconds": 1.0, "score": 0.9 + 0.001 * (budget_level - min_level + (seed == 0))}

    result = search.search_budget(run_trial, 0.9, start, max_level=10)
    assert (result["budget_level"], result["reached"]) == (min(min_level, 10), min_level <= 10)
    assert result["search_seconds"] == result["search_runs"]


def test_grid_search_finds_the_cheapest_candidate():
    def run_trial(candidate, seed):
        distance = (
            abs(math.log2(candidate.learning_rate / 0.016))
            + abs(math.log2(candidate.batch_size / 128)) * 2
            + (candidate.activation != "relu")
        )
        return {"seconds": 1.0, "score": 0.9 + 0.001 * (candidate.budget_level - 3 - 2 * distance)}

    result = search.search_grid(run_trial, 0.9, adamw.Hyperparameters("silu", 0.004, 256, 0.1, 6), max_seconds=1000)
    assert result["reached"]
    assert [
        result["hyperparameters"][key] for key in ("activation", "learning_rate", "batch_size", "budget_level")
    ] == ["relu", 0.016, 128, 3]


def test_stored_hyperparameters_are_on_the_grid():
    stored_settings = json.loads(command.SETTINGS_PATH.read_text())
    for name, task in tasks.TASKS.items():
        settings = stored_settings[name]["adamw"]
        assert all(settings["hyperparameters"][key] in values for key, values in search.GRID.items())
        assert settings["reached"] == (sum(score >= task.target for score in settings["scores"]) >= 2)


def test_schedule_matches_pytorch_one_cycle():
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.AdamW([torch.zeros(1)])
    schedule, expected = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=1000), []
    for _ in range(1000):
        expected.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"][0]))
        optimizer.step()
        schedule.step()
    np.testing.assert_allclose(
        np.transpose(adamw.compute_one_cycle(np.linspace(0, 1, 1000), 0.01)), expected, 1e-3, 5e-5
    )


def test_pytorch_and_jax_train_the_same_model():
    pytest.importorskip("torch"), pytest.importorskip("optax")
    data, candidate = Catalog().load("small-iris"), adamw.Hyperparameters("silu", 0.064, 32, 0.1, 7)
    fits = [fit(TINY_TASK, data, candidate, 0) for fit in adamw.FRAMEWORKS.values()]
    np.testing.assert_allclose(*(fit.predict(data.X_test) for fit in fits), atol=1e-3)
    assert fits[0].evaluate_test_set("small-iris", data)["score"] >= 0.9


def test_run_below_the_target_has_no_speedup(tmp_path):
    results = Results(tmp_path / "results.json")
    settings = {"search_runs": 1, "search_seconds": 1}
    for name, ours_score in (("usps", 0.96), ("letter", 0.9)):
        for label, seconds, score in (("ours", 1, ours_score), ("jax", 3, 0.99), ("pytorch", 5, 0.99)):
            entry = {"seconds": seconds, "score": score, "loss": 1, "compile_seconds": 1, "settings": settings}
            results.measure(f"race/{name}/{label}", {}, entry.copy)
    text = report.format_time_to_target(results)
    assert "over 1 of 2 tasks: **3.00×**" in text
    assert "1 s (90.00%, below target)" in text


def test_gradient_flops():
    assert speed.count_gradient_flops((28, 300, 1)) == 2 * (2 * 28 * 300 + 3 * 300)


def test_command_measures_reports_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(tasks.TASKS, "small-iris", TINY_TASK)
    monkeypatch.setattr(time_to_target, "SPIN_DOWN_SECONDS", 0)
    settings_path = tmp_path / "winners.json"
    settings_path.write_text(json.dumps({"small-iris": {"adamw": {"hyperparameters": {"budget_level": 10}}}}))
    arguments = ["--tasks", "small-iris", "--parts", "race", "defaults", "--trainers", "ours", "sklearn"]
    arguments += ["--out", str(tmp_path), "--winners", str(settings_path)]
    command.main(arguments)
    results = Results(tmp_path / "results.json")
    assert results.get("race/small-iris/ours")["score"] >= TINY_TASK.target
    assert results.get("defaults/small-iris/ours")["score"] >= 0.9
    assert json.loads(settings_path.read_text())["small-iris"]["ours"]["reached"]
    assert "| small-iris | 120 | accuracy |" in (tmp_path / "report.md").read_text()
    assert (tmp_path / "time-to-score.png").read_bytes().startswith(b"\x89PNG")

    capsys.readouterr()
    command.main(arguments)
    assert "measuring" not in capsys.readouterr().out
    assert Results(tmp_path / "results.json").entries == results.entries
