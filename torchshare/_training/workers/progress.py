"""The progress bar: one line on the terminal that shows what all workers report."""

import contextlib
import os
import sys
import time
from datetime import timedelta

from .tally import Totals

REFRESH_S = 0.1
_BAR_WIDTH = 20
_DEFAULT_COLUMNS = 80


class Bar:
    def __init__(self, progress: bool | int | None) -> None:
        self.stream = sys.stderr
        self.visible = progress is not False and self._on_terminal()
        self.total = None if isinstance(progress, bool) else progress
        self.started = time.monotonic()
        self._next_draw = 0.0
        self._on_screen = False

    @property
    def due(self) -> bool:
        return self.visible and time.monotonic() >= self._next_draw

    def draw(self, totals: Totals, end: str = "") -> None:
        self._next_draw = time.monotonic() + REFRESH_S
        if self.visible and (totals.count or totals.latest):
            self._write(f"\r{self._line(totals)[: self._columns() - 1]}\x1b[K{end}")
            self._on_screen = not end

    def hide(self) -> None:
        """Clear the bar's line, so that what is printed next has a line of its own."""
        if self._on_screen:
            self._write("\r\x1b[K")
            self._on_screen = False

    def _on_terminal(self) -> bool:
        try:
            return self.stream.isatty()
        except (AttributeError, ValueError):
            return False

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # a terminal that has gone must not end the training
            self.stream.write(text)
            self.stream.flush()

    def _columns(self) -> int:
        try:
            return os.get_terminal_size(self.stream.fileno()).columns or _DEFAULT_COLUMNS
        except (AttributeError, OSError, ValueError):
            return _DEFAULT_COLUMNS

    def _line(self, totals: Totals) -> str:
        seconds = max(time.monotonic() - self.started, 1e-9)
        count = f"{totals.count:,.0f}"
        if self.total:
            part = min(totals.count / self.total, 1)
            count = f"{part:4.0%} |{'#' * int(part * _BAR_WIDTH):<{_BAR_WIDTH}}| {count}/{self.total:,}"
        details = [str(timedelta(seconds=int(seconds))), f"{totals.count / seconds:,.1f} it/s"]
        details += [f"{name}={_text(value)}" for name, value in totals.latest.items()]
        return f"{count} [{', '.join(details)}]"


def _text(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.4g}"
