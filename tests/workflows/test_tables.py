import json
import math

import numpy as np
import pandas as pd
import pytest

from dasknewton import NewtonRegressor
from workflows.benchmarks import tables

SMALL_MODEL = {"hidden_layer_sizes": [4], "max_iter": 5}


@pytest.fixture
def table(monkeypatch):
    monkeypatch.setattr(tables, "SPIN_DOWN_SECONDS", 0)
    days = np.random.default_rng(0).permutation(200)
    dates = pd.Timestamp("2024-01-01", tz="UTC") + pd.to_timedelta(days, "D")
    return pd.DataFrame({"date": dates, "shop: name": ["a", "b", None, "a"] * 50, "target": days.astype(float)})


def test_command_appends_runs_and_reuses_them(table, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "warm_up_trainer", lambda trainer: None)
    table.to_parquet(tmp_path / "sales.parquet")
    arguments = ["--data", str(tmp_path), "--out", str(tmp_path / "out"), "--trainers", "dasknewton", "--sizes", "1000"]
    for seeds in (["0"], ["0", "1"]):
        tables.main([*arguments, "--parameters", json.dumps(SMALL_MODEL), "--seeds", *seeds])
    runs = tables.read_runs(tmp_path / "out" / "results.jsonl")
    assert [(run["seed"], run["rows"]) for run in runs] == [(0, 150), (1, 150)]
    X, y = table.drop(columns="target"), table["target"]
    errors = NewtonRegressor(**SMALL_MODEL, random_state=0).fit(X[:150], y[:150]).predict(X[150:]) - y[150:]
    assert runs[0]["error"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert "| sales | other |" in (tmp_path / "out" / "report.md").read_text("utf-8")


@pytest.mark.parametrize("trainer", ["catboost", "lightgbm"])
def test_trees_learn_from_dates_and_text(table, trainer):
    pytest.importorskip(trainer)
    labels = np.where(table["shop: name"].isna(), "unknown", np.where(table["target"] > 100, "late", "early"))
    assert tables.run_trainer(trainer, table.assign(target=labels), 1000, 0, {})["error"] < 0.2


def test_log_loss_penalizes_a_class_that_is_absent_from_training():
    loss = tables.compute_log_loss(pd.Series(["b", "c"]), np.array([[0.2, 0.8], [0.5, 0.5]]), ["a", "b"])
    assert loss == pytest.approx(-math.log(0.8 * tables.MIN_PROBABILITY) / 2)


def test_summary_separates_tuning_tables_and_ignores_earlier_versions():
    errors = {"magic": (1, 4, 2), "flights": (9, 4, 3), "wages": (1, 2, 1)}
    records = [("dasknewton", "pol", 1000, 0, "old", 99, 99)] + [
        (label, name, 1000, 0, "new", error, seconds)
        for name, table_errors in errors.items()
        for label, error, seconds in zip(tables.TRAINERS, table_errors, (1, 4, 2))
    ]
    runs = pd.DataFrame(records, columns=[*tables.RUN_FIELDS, "version", "error", "seconds"])
    summary, details = tables.format_report(tables.select_latest_runs(runs))
    assert "| 1,000 | tuning | dasknewton | 0.750 | 1 of 2 | 3.000 (flights) | 0.25 | 2.0 |" in summary
    assert "| 1,000 | other | dasknewton | 0.500 | 1 of 1 | 1.000 (wages) | 0.25 | 1.0 |" in summary
    assert "| magic | tuning | 1 (0.250), 1.00 s | 4, 4.00 s | 2 (0.500), 2.00 s |" in details and "pol" not in details
