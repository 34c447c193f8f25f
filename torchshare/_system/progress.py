"""The progress bar: one line on stderr, which is drawn only if stderr is a terminal."""

import contextlib
import os
import sys
import time
from collections.abc import Generator, Iterable, Mapping
from datetime import timedelta
from typing import Any

from . import interrupts

REFRESH_S = 0.1
_QUICK_S = 1.0  # `shown` draws nothing for a loop that is over within this time
_WIDTH = 20
_DEFAULT_COLUMNS = 80
# A stream may be missing, closed or gone, and none of that must end the work that the bar shows.
_STREAM_ERRORS = (AttributeError, OSError, ValueError)


class Bar:
    """Shows a count and its rate, and how much of `total` it is if that is given."""

    def __init__(self, total: int | None = None, label: str = "", unit: str = "it", delay: float = 0) -> None:
        self.visible = False
        self._stream = sys.stderr
        with interrupts.suppress(*_STREAM_ERRORS):
            self.visible = self._stream.isatty()
        self._total, self._label, self._unit = total, label, unit
        self._began = time.monotonic()
        self._next_draw = self._began + delay
        self.on_screen = False

    @property
    def due(self) -> bool:
        return self.visible and time.monotonic() >= self._next_draw

    def draw(
        self, count: float, details: Mapping[str, float | str] | None = None, last: bool = False
    ) -> None:
        """Replace the bar's line. With `last`, the line is ended, and stays on the screen."""
        self._next_draw = time.monotonic() + REFRESH_S
        if self.visible:
            self._write(f"\r{self._line(count, details or {})}\x1b[K" + ("\n" if last else ""))
            self.on_screen = not last

    def hide(self) -> None:
        """Clear the bar's line, so that what is printed next has a line of its own."""
        if self.on_screen:
            self._write("\r\x1b[K")
            self.on_screen = False

    def _line(self, count: float, details: Mapping[str, float | str]) -> str:
        seconds = max(time.monotonic() - self._began, 1e-9)
        line, room = f"{count:,.0f}", self._columns() - 1
        if self._total and 0 <= (part := count / self._total) <= 1:
            line = f"{part:4.0%} |{'#' * int(part * _WIDTH):<{_WIDTH}}| {line}/{self._total:,}"
        line += f" [{timedelta(seconds=int(seconds))}, {count / seconds:,.1f} {self._unit}/s"
        for name, value in details.items():
            if len(line) > room:
                break
            line += f", {name}={_text(value)}"
        line = f"{self._label}: {line}]" if self._label else f"{line}]"
        # A control character in a name or a value would be a command to the terminal.
        return "".join(char if char.isprintable() else " " for char in line[:room])

    def _columns(self) -> int:
        with interrupts.suppress(*_STREAM_ERRORS):
            return os.get_terminal_size(self._stream.fileno()).columns or _DEFAULT_COLUMNS
        return _DEFAULT_COLUMNS

    def _write(self, text: str) -> None:
        with interrupts.suppress(*_STREAM_ERRORS):
            self._stream.write(text)
            self._stream.flush()


def _text(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.0f}" if float(value).is_integer() and abs(value) < 1e15 else f"{value:.4g}"


def shown(
    items: Iterable[Any], total: int, label: str, unit: str = "items"
) -> contextlib.AbstractContextManager[Iterable[Any]]:
    """Returns a context manager that yields `items`. A bar counts them, once that has taken a second.

    A `total` of 0 means that the number of items is unknown.
    """
    bar = Bar(total, label, unit, delay=_QUICK_S)
    return contextlib.closing(_counted(items, bar)) if bar.visible else contextlib.nullcontext(items)


def _counted(items: Iterable[Any], bar: Bar) -> Generator[Any, None, None]:
    done = 0
    try:
        for item in items:
            yield item
            done += 1
            if bar.due:
                bar.draw(done)
    finally:
        if bar.on_screen:
            bar.draw(done, last=True)
