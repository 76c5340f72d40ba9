import pytest

from workflows.benchmarks import growth


@pytest.mark.parametrize(
    ("name", "megabytes", "cpu_seconds", "expected_exit_code"),
    [
        ("keep-text", 299, 50, 0),
        ("keep-text", 301, 1, 1),
        ("label-columns", 999, 3.9, 0),
        ("label-columns", 100, 4.1, 1),
    ],
)
def test_exit_code_reports_an_exceeded_limit(tmp_path, monkeypatch, name, megabytes, cpu_seconds, expected_exit_code):
    measurements = [{"megabytes": 100, "cpu_seconds": 1}, {"megabytes": megabytes, "cpu_seconds": cpu_seconds}]
    monkeypatch.setattr(growth, "measure_case", lambda case: measurements)
    assert growth.main(["--cases", name, "--out", str(tmp_path)]) == expected_exit_code
    assert f"| 100 to {megabytes} |" in (tmp_path / "report.md").read_text("utf-8")
