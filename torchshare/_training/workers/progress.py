"""One line on the terminal for what all workers report."""

import contextlib
import os
import sys
import time
from datetime import timedelta
from typing import NamedTuple

REFRESH_S = 0.1
_BAR_WIDTH = 20
_DEFAULT_COLUMNS = 80


class Report(NamedTuple):
    done: float  # since this worker's last report
    metrics: dict[str, str]


class Bar:
    def __init__(self, progress: bool | int | None) -> None:
        self.stream = sys.stderr
        self.visible = progress is not False and self._on_terminal()
        self.total = None if isinstance(progress, bool) else progress
        self.done: float = 0
        self.metrics: dict[str, str] = {}
        self.started = time.monotonic()
        self.due = 0.0

    def add(self, report: Report) -> None:
        self.done += report.done
        self.metrics.update(report.metrics)

    def refresh(self) -> None:
        if time.monotonic() >= self.due:
            self.due = time.monotonic() + REFRESH_S
            self._draw("")

    def close(self) -> None:
        self._draw("\n")

    def _on_terminal(self) -> bool:
        try:
            return self.stream.isatty()
        except (AttributeError, ValueError):
            return False

    def _draw(self, end: str) -> None:
        if self.visible and (self.done or self.metrics):
            with contextlib.suppress(
                OSError, ValueError
            ):  # a terminal that has gone must not end the training
                self.stream.write(f"\r{self._line()[: self._columns() - 1]}\x1b[K{end}")
                self.stream.flush()

    def _columns(self) -> int:
        try:
            return os.get_terminal_size(self.stream.fileno()).columns or _DEFAULT_COLUMNS
        except (AttributeError, OSError, ValueError):
            return _DEFAULT_COLUMNS

    def _line(self) -> str:
        seconds = max(time.monotonic() - self.started, 1e-9)
        count = f"{self.done:,.0f}"
        if self.total:
            part = min(self.done / self.total, 1)
            count = f"{part:4.0%} |{'#' * int(part * _BAR_WIDTH):<{_BAR_WIDTH}}| {count}/{self.total:,}"
        details = [str(timedelta(seconds=int(seconds))), f"{self.done / seconds:,.1f} it/s"]
        details += [f"{name}={text}" for name, text in self.metrics.items()]
        return f"{count} [{', '.join(details)}]"
