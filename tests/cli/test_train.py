import html
import os
import signal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

from dasknewton import load
from dasknewton.cli import main
from dasknewton.progress import Progress
from dasknewton.reports import evaluation

SMALL_MODEL = "--hidden 8 --max-iter 10"
TRAIN = f"train people.csv -o m.zarr --label plan --ignore id,spend {SMALL_MODEL}"


def test_train_writes_only_the_model_and_its_reports(model_path):
    directory = model_path.parent
    expected_names = {"people.csv", "model.zarr", "model.report.html", "model.curves.png", "model.history.csv"}
    assert {path.name for path in directory.iterdir()} == expected_names
    assert len(pd.read_csv(directory / "model.history.csv")) == len(load(model_path).history_)
    assert "a 10% sample of people.csv" in (directory / "model.report.html").read_text("utf-8")


def test_reports_are_not_read_as_parts_of_the_input_directory(run_cli, model_path):
    assert run_cli(f"evaluate {model_path} {model_path.parent} --json").json["n_rows"] == 600


def test_evaluate_matches_scikit_learn(run_cli, model_path, table):
    metrics = run_cli(f"evaluate {model_path} people.csv --json").json
    classifier = load(model_path)
    probabilities = classifier.predict_proba(table)
    assert metrics["accuracy"] == pytest.approx(accuracy_score(table["plan"], classifier.predict(table)))
    assert metrics["auc"] == pytest.approx(roc_auc_score(table["plan"], probabilities[:, 1]), abs=1e-4)
    assert metrics["log_loss"] == pytest.approx(log_loss(table["plan"], probabilities), abs=1e-4)
    assert metrics["accuracy"] > 0.9 and (metrics["rows"], metrics["n_rows"]) == ("people.csv", 600)


def test_multiclass_metrics_ignore_class_weight_and_batch_size(run_cli, table, monkeypatch):
    monkeypatch.setattr(evaluation, "_MAX_OUTPUT_VALUES", 3 * 70)
    labels = np.digitize(table["spend"], [55, 125])
    table.assign(y=labels).to_csv("people.csv", index=False)
    options = "--label y --task classification --features age --class-weight balanced --test people.csv"
    trained = run_cli(f"train people.csv -o m.zarr {options} {SMALL_MODEL} --json").json
    probabilities = load("m.zarr").predict_proba(table)
    for metrics in (trained, run_cli("evaluate m.zarr people.csv --json").json):
        assert not metrics["weighted"]
        assert metrics["accuracy"] == pytest.approx(np.mean(probabilities.argmax(axis=1) == labels))
        assert metrics["log_loss"] == pytest.approx(log_loss(labels, probabilities), abs=1e-5)
        assert metrics["auc"] == pytest.approx(roc_auc_score(labels, probabilities, multi_class="ovr"), abs=1e-3)


def test_regression_is_weighted_and_scored_on_the_test_file(run_cli, table):
    weighted = table.assign(w=np.where(table["age"] > 45, 5, 1))
    weighted[:500].to_csv("a.csv", index=False)
    weighted[500:].to_csv("b.csv", index=False)
    command = "train a.csv --test b.csv -o m.zarr --label spend --features age --weight w --hidden 8 --json"
    metrics = run_cli(command).json
    errors = load("m.zarr").predict(weighted[500:]) - table["spend"][500:]
    assert metrics["rmse"] == pytest.approx(np.average(errors**2, weights=weighted["w"][500:]) ** 0.5, rel=1e-4)
    assert metrics["rmse"] < 11 and metrics["weighted"] and metrics["rows"] == "b.csv"


def test_store_gives_the_same_model_as_its_file(run_cli, table):
    convert = "convert people.csv s.zarr --label plan --ignore id --ignore spend --json"
    assert [run_cli(convert).json["reused"] for _ in range(2)] == [False, True]
    assert "--force" in run_cli("convert people.csv s.zarr --label city", 1).err
    assert "--label does not apply to the store" in run_cli("train s.zarr -o n.zarr --label city", 1).err
    output = run_cli(TRAIN).out
    assert all(word in output for word in ("600", "classification", "basic", "categorical"))
    run_cli(f"train s.zarr -o n.zarr --label plan {SMALL_MODEL}")
    np.testing.assert_array_equal(load("m.zarr").predict_proba(table), load("n.zarr").predict_proba(table))


def test_leak_is_reported_and_training_rows_are_named(run_cli, table):
    table.assign(fee=(table["plan"] == "plus") * 9.5).to_csv("people.csv", index=False)
    result = run_cli(f"{TRAIN} --holdout 0 --json")
    assert "'fee' alone predicts" in result.err and len(result.json["warnings"]) == 1
    assert result.json["rows"] == "the training rows of people.csv"


def test_excluded_columns_are_listed_with_reasons(run_cli, table):
    table.assign(remark=None).to_csv("people.csv", index=False)
    result = run_cli(f"{TRAIN} --json")
    reasons = {column["name"]: column["reason"] for column in result.json["data"]["columns"] if "reason" in column}
    assert list(reasons) == ["id", "spend", "remark"]
    report = html.unescape(Path("m.report.html").read_text("utf-8"))
    assert all(reason in result.err and reason in report for reason in reasons.values())


def test_control_characters_in_data_are_escaped(run_cli, table):
    table.replace({"plan": {"plus": "pl\x1b[2Jus"}}).rename(columns={"age": "a\x07ge"}).to_csv(
        "people.csv", index=False
    )
    result = run_cli(TRAIN)
    assert r"pl\x1b[2Jus" in result.out and r"a\x07ge" in result.out
    assert not {"\x1b", "\x07"} & {*result.out, *result.err} and "warning" not in result.err


@pytest.mark.parametrize(
    ("command", "exit_code", "message"),
    [
        ("train people.csv -o m.zarr", 1, "--label"),
        ("train missing.csv -o m.zarr --label plan", 1, "missing.csv"),
        ("train people.csv -o people.csv --label plan --force", 1, "input"),
        ("train people.csv -o . --label plan --force", 1, "input"),
        (f"{TRAIN} --split 2,2", 1, "split"),
        (f"{TRAIN} --loss huber", 1, "huber"),
        (f"{TRAIN} --checkpoint m.zarr/c", 1, "outside the model"),
        (f"{TRAIN} --hidden 0", 2, "> 0"),
        (f"{TRAIN} --workers 2 --scheduler x", 2, "not allowed"),
        ("train people.csv -o m.zarr --label spend --ignore id --class-weight balanced", 1, "regression"),
        ("evaluate people.csv people.csv", 1, "not a dasknewton model"),
    ],
)
def test_invalid_command_prints_a_message_and_writes_nothing(run_cli, command, exit_code, message):
    assert message in run_cli(command, exit_code).err
    assert os.listdir() == ["people.csv"]


def test_http_error_names_the_file_without_credentials(run_cli, monkeypatch):
    class ForbiddenHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), ForbiddenHandler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://user:secret@127.0.0.1:{server.server_port}/rows.csv?signature=secret"
        try:
            message = run_cli(f"train {url} -o m.zarr --label plan", 1).err
        finally:
            server.shutdown()
    assert "rows.csv" in message and "403" in message and "secret" not in message


def test_outputs_are_replaced_only_with_force(run_cli):
    Path("m.history.csv").write_text("existing")
    assert "m.history.csv already exists" in run_cli(TRAIN, 1).err
    assert Path("m.history.csv").read_text() == "existing"
    run_cli(f"{TRAIN} --force")
    assert "m.zarr already exists" in run_cli(TRAIN, 1).err


@pytest.mark.parametrize("option", ["", "--no-checkpoint"])
def test_second_identical_command_fails_without_disturbing_the_first(run_cli, monkeypatch, option):
    command, exit_codes = f"{TRAIN} {option} --json", []

    def run_second_command(progress, event):
        if not exit_codes:
            exit_codes.append(None)
            exit_codes[0] = main(command.split())

    monkeypatch.setattr(Progress, "__call__", run_second_command)
    result = run_cli(command)
    assert exit_codes == [1] and "another process is training m.zarr" in result.err
    assert result.json["n_rows"] == 60


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_the_best_model_and_the_same_command_resumes(run_cli, table, monkeypatch, signal_number):
    def raise_signal(progress, event):
        if event.iteration > 5:
            signal.raise_signal(signal_number)

    command = TRAIN.replace("--max-iter 10", "--max-iter 60")
    run_cli(command.replace("m.zarr", "full.zarr"))
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "__call__", raise_signal)
        assert "best model so far is in m.zarr" in run_cli(command, 128 + signal_number).err
        result = run_cli(f"{command} -o full.zarr --force --no-checkpoint", 128 + signal_number)
        assert "best model so far is in full.interrupted.zarr" in result.err
    assert load("m.zarr").n_iter_ < load("full.zarr").n_iter_
    assert "m.zarr already exists" in run_cli(f"{command} --seed 1", 1).err
    run_cli(command)
    np.testing.assert_array_equal(load("m.zarr").predict_proba(table), load("full.zarr").predict_proba(table))
    assert not [name for name in os.listdir() if "checkpoint" in name or "scratch" in name or "lock" in name]


def test_plan_writes_nothing(run_cli):
    assert run_cli("plan people.csv --label plan --ignore id --hidden 7,5 --json").json["data"]["rows"] == 600
    assert os.listdir() == ["people.csv"]


@pytest.mark.parametrize(("holdout", "row_count"), [("", 540), ("--holdout 0", 600), ("--holdout 0.5", 300)])
def test_plan_counts_the_rows_and_iterations_that_train_uses(run_cli, holdout, row_count):
    options = f"people.csv --label plan --ignore id --hidden 4 --max-epochs 20 {holdout} --json"
    plan, fit = run_cli(f"plan {options}").json, run_cli(f"train {options} -o m.zarr").json
    assert (plan["rows"], plan["iterations"]) == (row_count, fit["iterations"])
