"""The bar that `freeze` draws on a terminal once it has taken a while."""

import contextlib
import sys
import time
from collections.abc import Generator, Iterable
from typing import Any

_DELAY_S = 1.0
_REFRESH_S = 0.1
_WIDTH = 20


def shown(
    items: Iterable[Any], total: int, unit: str = "items"
) -> contextlib.AbstractContextManager[Iterable[Any]]:
    """Returns a context manager that yields `items`, with a bar if stderr is a terminal.

    A `total` of 0 means that the number of items is unknown.
    """
    with contextlib.suppress(AttributeError, ValueError):  # there is no stream, or it is closed
        if sys.stderr.isatty():
            return contextlib.closing(_counted(items, total, unit))
    return contextlib.nullcontext(items)


def _counted(items: Iterable[Any], total: int, unit: str) -> Generator[Any, None, None]:
    first = due = time.monotonic() + _DELAY_S
    done = 0
    try:
        for item in items:
            yield item
            done += 1
            if time.monotonic() >= due:
                due = time.monotonic() + _REFRESH_S
                _draw(done, total, unit, "")
    finally:
        if due != first:
            _draw(done, total, unit, "\n")


def _draw(done: int, total: int, unit: str, end: str) -> None:
    line = f"{done:,}"
    if done <= total:
        line = f"{done / total:4.0%} |{'#' * (done * _WIDTH // total):<{_WIDTH}}| {line}/{total:,}"
    with contextlib.suppress(OSError, ValueError):  # A closed terminal must not make `freeze` fail.
        print(f"\rfreeze: {line} {unit}\x1b[K", end=end, file=sys.stderr, flush=True)
