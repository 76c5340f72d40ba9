import os
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dasknewton import load
from dasknewton.reports import evaluation


@pytest.mark.parametrize("output_name", ["out.csv", "out.tsv.gz", "out.parquet", "out.parq", "out.parquet.gzip", None])
def test_parts_are_predicted_in_natural_order_with_kept_columns(run_cli, model_path, table, monkeypatch, output_name):
    monkeypatch.setattr(evaluation, "_MAX_OUTPUT_VALUES", 2 * 70)  # splits each part into three batches
    os.mkdir("parts")
    for number, start in zip((1, 2, 10), (0, 200, 400)):
        table[start : start + 200][["city", "id", "age"]].to_csv(f"parts/part{number}.csv", index=False)
    result = run_cli(f"predict {model_path} parts --keep id" + (f" -o {output_name}" if output_name else ""))
    if "parq" in str(output_name):
        output = pd.read_parquet(output_name)
    else:
        separator = "\t" if "tsv" in str(output_name) else ","
        output = pd.read_csv(output_name or StringIO(result.out), sep=separator, dtype={"id": str})
    classifier = load(model_path)
    assert list(output) == ["id", "prediction", "probability_basic", "probability_plus"]
    assert output["id"].tolist() == table["id"].tolist()
    assert output["prediction"].tolist() == classifier.predict(table).tolist()
    np.testing.assert_allclose(output.iloc[:, 2:], classifier.predict_proba(table), atol=1e-6)
    assert "warning" not in result.err


@pytest.mark.filterwarnings("default::UserWarning")
def test_column_in_other_units_is_named_in_one_warning(run_cli, model_path, table):
    table.assign(age=table["age"] * 365).to_csv("days.csv", index=False)
    (warning,) = run_cli(f"predict {model_path} days.csv days.csv").err.splitlines()
    assert warning.startswith("warning: ") and "'age'" in warning


def test_each_target_gets_a_column(run_cli, table):
    run_cli("train people.csv -o m.zarr --label spend,age --features city --hidden 4 --max-iter 3")
    output = pd.read_csv(StringIO(run_cli("predict m.zarr people.csv").out))
    assert list(output) == ["prediction_spend", "prediction_age"]
    np.testing.assert_allclose(output, load("m.zarr").predict(table), rtol=1e-6)


@pytest.mark.parametrize("input_name", ["rows.csv", "rows.parquet"])
def test_kept_integers_are_integers_in_parquet(run_cli, model_path, table, input_name):
    rows = table.assign(order=2**62 + np.arange(600))
    rows.to_csv("rows.csv", index=False)
    rows.to_parquet("rows.parquet")
    run_cli(f"predict {model_path} {input_name} --keep order,id,age -o out.parquet")
    output = pq.read_table("out.parquet")
    assert output["order"].type == pa.int64()
    assert output.select(["order", "id", "age"]).to_pydict() == rows[["order", "id", "age"]].to_dict("list")


def test_formulas_are_escaped_unless_verbatim(run_cli, model_path, table):
    notes = ["=1+1", "@SUM(A1)", "-2+f(x)", "-1.5e-3", "+44 20 7946", "-", "a=b"]
    table[:7].assign(note=notes).to_csv("notes.csv", index=False)
    command = f"predict {model_path} notes.csv --keep note"
    result = run_cli(command)
    assert pd.read_csv(StringIO(result.out))["note"].tolist() == [f"'{note}" for note in notes[:3]] + notes[3:]
    assert "3 cells" in result.err
    assert pd.read_csv(StringIO(run_cli(f"{command} --verbatim").out))["note"].tolist() == notes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("people.csv -o old.csv", "--force"),
        ("people.csv -o people.csv --force", "input"),
        ("parts -o parts/1.csv --force", "input"),
        ("parts/*.csv -o parts/1.csv --force", "input"),
        ("parts -o parts/new.csv", "input"),
        ("people.csv -o out.xlsx", ".parquet"),
        ("people.csv -o out.parquet.gz", ".parquet"),
        ("people.csv -o out.csv --keep nothing", "nothing"),
        ("people.csv --json", "-o"),
        ("narrow.csv -o old.csv --force", "'age'"),
        ("people.csv invalid.csv -o old.csv --force", "'old'"),
        ("people.csv invalid.csv -o out.parquet", "'old'"),
    ],
)
def test_failure_leaves_all_files_unchanged(run_cli, model_path, table, arguments, message):
    def read_all_files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    Path("old.csv").write_text("existing")
    os.mkdir("parts")
    table.to_csv("parts/1.csv", index=False)
    table.drop(columns="age").to_csv("narrow.csv", index=False)
    table.astype({"age": object}).replace({"age": {table["age"][599]: "old"}}).to_csv("invalid.csv", index=False)
    expected_files = read_all_files()
    assert message in run_cli(f"predict {model_path} {arguments}", 1).err
    assert read_all_files() == expected_files


def test_exported_model_runs_in_onnxruntime(run_cli, model_path, table):
    result = run_cli(f"export {model_path} m.onnx --json")
    assert [(entry["name"], entry["type"]) for entry in result.json["inputs"]] == [("age", "float"), ("city", "string")]
    assert "warning" not in result.err
    assert "--force" in run_cli(f"export {model_path} m.onnx", 1).err
    inputs = {"age": table[["age"]].to_numpy(np.float32), "city": table[["city"]].to_numpy(object)}
    (probabilities,) = pytest.importorskip("onnxruntime").InferenceSession("m.onnx").run(["probabilities"], inputs)
    np.testing.assert_allclose(probabilities, load(model_path).predict_proba(table), rtol=0, atol=1e-5)
