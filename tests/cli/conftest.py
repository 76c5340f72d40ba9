import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from dasknewton.cli import main


@pytest.fixture(scope="session")
def table():
    """Customers whose `plan` depends on `age` and `city`, and whose `spend` depends on `age`."""
    rng = np.random.default_rng(0)
    age, city = rng.uniform(20, 70, 600).round(1), rng.choice(["Lima", "Oslo", "Pune"], 600)
    return pd.DataFrame(
        {
            "id": [f"{index:05}" for index in range(600)],
            "age": age,
            "city": city,
            "spend": (age * 2 + rng.normal(0, 8, 600)).round(2),
            "plan": np.where((age > 45) ^ (city == "Oslo"), "plus", "basic"),
        }
    )


@pytest.fixture(scope="session")
def model_path(table, tmp_path_factory):
    """A read-only model that predicts `plan`, in a directory with people.csv and the reports."""
    directory = tmp_path_factory.mktemp("model")
    table.to_csv(directory / "people.csv", index=False)
    options = ["--label", "plan", "--ignore", "id,spend", "--hidden", "16"]
    assert main(["train", str(directory / "people.csv"), "-o", str(directory / "model.zarr"), *options]) == 0
    return directory / "model.zarr"


@pytest.fixture
def run_cli(table, tmp_path, monkeypatch, capfd):
    """A function that runs a command line in a directory with people.csv, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    table.to_csv("people.csv", index=False)

    def run_command_line(command_line, expected_exit_code=0):
        capfd.readouterr()
        try:
            exit_code = main(command_line.split())
        except SystemExit as error:
            exit_code = error.code
        out, err = capfd.readouterr()
        assert exit_code == expected_exit_code, err
        has_json = "--json" in command_line and not exit_code
        return SimpleNamespace(out=out, err=err, json=json.loads(out) if has_json else None)

    return run_command_line
