import subprocess
import sys
import warnings

import pytest

from dasknewton.cli.arguments import build_parser, format_flag
from dasknewton.cli.shell import run_command
from dasknewton.errors import OptionError


def test_help_imports_no_third_party_library():
    command = [sys.executable, "-X", "importtime", "-m", "dasknewton", "train", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--label" in process.stdout
    modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert not modules & {"numpy", "dask", "rich", "fsspec"}


def test_negative_numbers_are_values():
    args = build_parser().parse_args(["convert", "a.csv", "a.zarr", "--missing", "-999,-1", "--label", "-1"])
    assert (vars(args)["read.missing"], vars(args)["read.label"]) == (["-999", "-1"], ["-1"])


@pytest.mark.parametrize("name", ["date_format", "n_features", "hidden_layer_sizes", "C", "overwrite", "random_state"])
def test_formatted_flag_exists(name, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["train", "--help"])
    assert format_flag(name) in capsys.readouterr().out.replace(",", " ").split()


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OptionError("set <option:date_format> or <option:overwrite>"), "set --date-format or --force"),
        (ValueError("bad \x1b]0;title\x07\r\x9b\u202e"), r"bad \x1b]0;title\x07\r\x9b\u202e"),
        (OSError("cannot read https://user:secret@host/a.csv?signature=secret"), "cannot read https://host/a.csv"),
        (ImportError("Install s3fs to access S3"), "Install s3fs to access S3"),
    ],
)
def test_error_is_printed_as_one_safe_line(error, expected, capsys):
    def raise_error():
        raise error

    assert run_command(raise_error, "program") == 1
    assert capsys.readouterr() == ("", f"program: error: {expected}\n")


@pytest.mark.filterwarnings("default")
def test_warning_is_printed_as_one_line(capsys):
    assert run_command(lambda: warnings.warn("first\nsecond \x1b[2J", stacklevel=1), "program") == 0
    assert capsys.readouterr() == ("", "warning: first second \\x1b[2J\n")
