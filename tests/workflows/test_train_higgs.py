import re
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from dasknewton import load
from dasknewton.data.simulate import collision_source, collisions, write_csv
from workflows import train_higgs

SMALL_MODEL = "--hidden 16 --max-iter 30"
TINY_MODEL = "--hidden 4 --max-iter 2"


@pytest.fixture
def run_workflow(tmp_path, monkeypatch, capsys):
    """A function that runs the workflow in an empty directory, and returns its output and the AUC on the last line."""
    monkeypatch.chdir(tmp_path)

    def run_command_line(command_line):
        train_higgs.main(command_line.split())
        out, err = capsys.readouterr()
        auc = float(re.fullmatch(r"test AUC (\d\.\d{4})", out.splitlines()[-1])[1])
        return SimpleNamespace(out=out, err=err, auc=auc)

    return run_command_line


def test_default_simulates_data_and_keeps_earlier_runs(run_workflow):
    result = run_workflow(f"--rows 5000 {SMALL_MODEL}")
    assert "SIMULATED" in result.out and "a 10% sample of simulated collisions" in result.out and result.auc > 0.7
    names = {path.name for path in Path("runs/higgs-1").iterdir()}
    assert names == {"model.zarr", "history.csv", "curves.png", "report.html"}
    run_workflow(f"--rows 1000 {TINY_MODEL}")
    models = [load(f"runs/higgs-{number}/model.zarr") for number in (1, 2)]
    assert [model.hidden_layer_sizes[0] for model in models] == [16, 4]
    assert tuple(models[0].feature_names_in_) == train_higgs.FEATURE_NAMES


def test_columns_of_a_headerless_file_are_named(run_workflow):
    write_csv("a.csv.gz", 500)
    run_workflow(f"--data a.csv.gz --ignore m_bb --out run {TINY_MODEL}")
    names = load("run/model.zarr").feature_names_in_.tolist()
    assert (len(names), names[0], names[8], names[-3:]) == (
        27,
        "lepton_pt",
        "jet_1_b_tag",
        ["m_jlv", "m_wbb", "m_wwbb"],
    )


def test_event_weight_is_reported_as_a_leak_unless_declared(run_workflow):
    x, y = collisions(1000)
    weights = np.where(y, 0.01, 1) * np.random.default_rng(0).uniform(1, 2, 1000)
    pd.DataFrame(x).add_prefix("x").assign(event_weight=weights, signal=y).to_csv("events.csv", index=False)
    command = f"--data events.csv --label signal --out run {TINY_MODEL}"
    assert "'event_weight' alone predicts" in run_workflow(command).err
    assert "event_weight&#x27; alone predicts" in Path("run/report.html").read_text("utf-8")
    result = run_workflow(f"{command} --weight event_weight")
    assert "alone predicts" not in result.err and "weighted" in result.out
    assert load("run/model.zarr").n_features_in_ == 28


def test_column_option_requires_data(run_workflow):
    with pytest.raises(ValueError, match="--ignore requires --data"):
        run_workflow("--ignore m_bb")


def test_store_is_reused_only_while_its_file_is_unchanged(run_workflow):
    write_csv("a.csv.gz", 1000)
    command, metadata_path = f"--data a.csv.gz --out run {TINY_MODEL}", Path("run/a.csv.gz.train.zarr/zarr.json")
    expected_auc = run_workflow(command).auc
    modification_time = metadata_path.stat().st_mtime_ns
    assert run_workflow(command).auc == expected_auc and metadata_path.stat().st_mtime_ns == modification_time
    write_csv("a.csv.gz", 1200)
    assert "(1,080 rows" in run_workflow(command).out


def test_cluster_gives_the_same_score_as_threads(run_workflow, cluster):
    write_csv("a.csv.gz", 2000)
    write_csv("b.csv.gz", 500, seed=1)
    options = "--test b.csv.gz --hidden 8,8 --split 2,2,1,1 --max-iter 4"
    expected_auc = run_workflow(f"--data a.csv.gz {options}").auc
    result = run_workflow(f"--data runs/stores/a.csv.gz.train.zarr {options} --scheduler {cluster.scheduler_address}")
    assert result.auc == expected_auc
    assert "dashboard http://127.0.0.1" in result.out and "b.csv.gz (500 rows)" in result.out


def test_download_writes_to_the_data_directory(run_workflow, monkeypatch):
    write_csv("mirror.csv.gz", 500)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        Thread(target=server.handle_request, daemon=True).start()
        result = run_workflow(f"--download --url http://127.0.0.1:{server.server_port}/mirror.csv.gz {TINY_MODEL}")
    assert "a 10% sample of HIGGS.csv.gz (50 rows)" in result.out and Path("data/HIGGS.csv.gz").exists()


def test_last_rows_of_the_full_file_are_the_test_set():
    training, test = train_higgs.split_data(collision_source(11_000_000), train_higgs.build_parser().parse_args([]), "")
    assert (training.n_rows, test.name) == (10_500_000, "the last 500,000 rows of simulated collisions")


def test_unrelated_file_is_not_overwritten(run_workflow):
    Path("history.csv").write_text("existing")
    with pytest.raises(FileExistsError, match=r"history\.csv"):
        run_workflow("--out .")
    assert [path.name for path in Path().iterdir()] == ["history.csv"]


def test_real_sample_reaches_the_documented_auc(run_workflow, shared_data):
    directory = shared_data / "higgs"
    assert run_workflow(f"--data {directory}/HIGGS.train.csv.gz --test {directory}/HIGGS.test.csv.gz").auc >= 0.805
