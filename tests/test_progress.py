import sys
from types import SimpleNamespace

import pytest

from dasknewton import progress
from dasknewton.progress import Activity, Progress, format_duration
from dasknewton.terminal import format_count


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "monotonic", lambda: clock.now)
    return clock


def simulate_fit(display, clock, iterations):
    """Report one iteration of 2,000 rows per second, with validation every fourth iteration."""
    for iteration in iterations:
        clock.now += 1
        record = {"iteration": iteration, "seconds": iteration, "rows": 2000 * iteration, "loss": 1 / iteration}
        if iteration % 4 == 0:
            record |= {"validation_loss": 0.5, "validation_score": iteration / 100}
        assert not display(SimpleNamespace(records=[record], fraction=iteration / 100, max_iter=100, score_name="AUC"))


def test_short_work_shows_nothing(clock, capsys):
    with Progress(delay=5) as display:
        simulate_fit(display, clock, range(1, 4))
    assert capsys.readouterr() == ("", "")


def test_log_gets_a_plain_line_every_five_seconds(clock, capsys):
    with Progress(delay=5) as display:
        display.log_message("waiting for \x1b[2Jworkers")
        simulate_fit(display, clock, range(1, 13))
    assert capsys.readouterr().err.splitlines() == [
        r"waiting for \x1b[2Jworkers",
        "iter 5/100  loss 0.2  val AUC 0.0400  2k rows/s  1:35 left",
        "iter 10/100  loss 0.1  val AUC 0.0800  2k rows/s  1:30 left",
        "iter 12/100  loss 0.08333  val AUC 0.1200  2k rows/s  in 0:12",
    ]


def test_remaining_time_of_a_resumed_fit_uses_the_rate_since_resumption(clock, capsys):
    with Progress(delay=3) as display:
        simulate_fit(display, clock, range(78, 81))
    assert "0:20 left" in capsys.readouterr().err


def test_terminal_shows_a_bar_and_restores_the_cursor(clock, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with pytest.raises(KeyboardInterrupt), Activity("[red]reading", "rows", delay=0) as activity:
        activity(1500, 3000)
        raise KeyboardInterrupt
    output = capsys.readouterr().err
    assert "━" in output and "[red]reading  1.5k of 3k rows" in output
    assert output.endswith("\x1b[?25h")


def test_counts_and_durations_are_formatted():
    assert [format_count(count) for count in (950, 999.9, 12_345, 999_999, 11e6)] == ["950", "1k", "12.3k", "1M", "11M"]
    assert [format_duration(seconds) for seconds in (59.7, 3725)] == ["1:00", "1:02:05"]
