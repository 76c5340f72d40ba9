"""Progress reporting: a bar on a terminal, plain lines in a log, live curves in a notebook.

Output goes to standard error or to the notebook's cell. Work that ends within `delay` seconds shows nothing.
Rendering is rate-limited, so frequent updates are cheap.
"""

import sys
from collections.abc import Callable
from time import monotonic
from typing import Any, Self

from dasknewton.terminal import escape_control_characters, format_count


def format_duration(seconds: float) -> str:
    minutes, remainder = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{remainder:02}" if minutes >= 60 else f"{minutes}:{remainder:02}"


class _LogDisplay:
    """Prints a line every `interval` seconds, for logs and pipes."""

    interval = 5.0

    def show_status(self, text: str, fraction: float | None) -> None:
        self.log_message(text)

    def log_message(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def close(self) -> None:
        pass


class _TerminalDisplay(_LogDisplay):
    """Redraws one line with a progress bar."""

    interval = 0.2

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        self.live = Live(console=Console(stderr=True), auto_refresh=False, redirect_stdout=False)

    def show_status(self, text: str, fraction: float | None) -> None:
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        row = Table.grid(padding=(0, 1))
        width = min(max(self.live.console.width - len(text) - 2, 6), 30)
        row.add_row(ProgressBar(None if fraction is None else 1, fraction or 0, width=width), Text(text))
        self.live.start()
        self.live.update(row, refresh=True)

    def log_message(self, text: str) -> None:
        self.live.console.print(text, markup=False, highlight=False, soft_wrap=True)

    def close(self) -> None:
        self.live.stop()


class _NotebookDisplay(_LogDisplay):
    """Updates a line of text, and a figure if there is one, in a notebook's cell."""

    interval = 1.0

    def __init__(self, render_figure: Callable[[], bytes | None]) -> None:
        from IPython.display import DisplayHandle

        self.render_figure, self.handles, self.output_count = render_figure, (DisplayHandle(), DisplayHandle()), 0

    def show_status(self, text: str, fraction: float | None) -> None:
        from base64 import b64encode

        start_time, png = monotonic(), self.render_figure()
        contents = [{"text/plain": text}, *([{"image/png": b64encode(png).decode()}] if png else [])]
        for index, (handle, content) in enumerate(zip(self.handles, contents)):
            (handle.update if index < self.output_count else handle.display)(content, raw=True)
        self.output_count = len(contents)
        self.interval = max(1.0, 20 * (monotonic() - start_time))

    def log_message(self, text: str) -> None:
        print(text, flush=True)


class _ProgressReporter:
    """Selects the display, limits the update rate and estimates the remaining time. Subclasses format the status."""

    def __init__(self, delay: float) -> None:
        self._start_time = monotonic()
        self._next_update_time = self._start_time + delay
        self._display: _LogDisplay | None = None
        self._first_update: tuple[float, float] | None = None  # time and fraction
        self._fraction: float | None = None
        self._is_visible = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._display is None:
            return
        if self._is_visible and error_type is None:
            elapsed = format_duration(monotonic() - self._start_time)
            self._display.show_status(f"{self._format_status()}  in {elapsed}", self._fraction)
        self._display.close()

    def log_message(self, text: str) -> None:
        """Print a permanent line immediately."""
        self._get_display().log_message(escape_control_characters(text))

    def _format_status(self) -> str:
        raise NotImplementedError

    def _render_figure(self) -> bytes | None:
        return None

    def _get_display(self) -> _LogDisplay:
        if self._display is None:
            shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
            if hasattr(shell, "kernel"):
                self._display = _NotebookDisplay(self._render_figure)
            else:
                self._display = _TerminalDisplay() if sys.stderr and sys.stderr.isatty() else _LogDisplay()
        return self._display

    def _update_fraction(self, fraction: float | None) -> None:
        now, self._fraction = monotonic(), fraction
        if self._first_update is None and fraction is not None:
            self._first_update = (now, fraction)  # resumed work does not start at 0, so the rate is measured from here
        if now < self._next_update_time or (self._is_visible and fraction == 1):  # __exit__ shows the final status
            return
        text = self._format_status()
        if fraction is not None and self._first_update is not None and self._first_update[1] < fraction < 1:
            first_time, first_fraction = self._first_update
            text += f"  {format_duration((now - first_time) * (1 - fraction) / (fraction - first_fraction))} left"
        display = self._get_display()
        display.show_status(text, fraction)
        self._is_visible, self._next_update_time = True, monotonic() + display.interval


class Activity(_ProgressReporter):
    """Progress of a counted operation. Use it as a context manager, and call it with `(count, total)`."""

    def __init__(self, title: str, unit: str, delay: float = 1.0) -> None:
        super().__init__(delay)
        self._title, self._unit, self._count = title, unit, 0
        self._total: int | None = None

    def __call__(self, count: int, total: int | None = None, *, fraction: float | None = None) -> None:
        """`fraction` is the completed fraction of an operation whose `total` is unknown."""
        self._count, self._total = count, total
        self._update_fraction(count / total if total else fraction)

    def _format_status(self) -> str:
        total = f" of {format_count(self._total)}" if self._total else ""
        return f"{self._title}  {format_count(self._count)}{total} {self._unit}"


class Progress(_ProgressReporter):
    """Progress of a fit. Use it as a context manager, and pass it as one of the fit's callbacks."""

    def __init__(self, delay: float = 2.0) -> None:
        super().__init__(delay)
        self._history: list[dict[str, Any]] = []
        self._score: float | None = None
        self._score_name, self._max_iter = "score", 0

    def __call__(self, event: Any) -> None:
        self._history += event.records
        self._score_name, self._max_iter = event.score_name, event.max_iter
        for record in event.records:
            self._score = record.get("validation_score", self._score)
        if self._history:
            self._update_fraction(event.fraction)

    def _format_status(self) -> str:
        record = self._history[-1]
        parts = [f"iter {record['iteration']}/{self._max_iter}", f"loss {record['loss']:.4g}"]
        if self._score is not None:
            parts.append(f"val {self._score_name} {self._score:.4f}")
        if record["seconds"] > 0:
            parts.append(f"{format_count(record['rows'] / record['seconds'])} rows/s")
        return "  ".join(parts)

    def _render_figure(self) -> bytes:
        from dasknewton.reports.figures import render_figure

        return render_figure(self._history, self._score_name, dpi=80)
