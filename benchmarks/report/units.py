"""Writes numbers for a reader, with two or three digits and a unit."""

import statistics
from collections.abc import Sequence

_UNITS = {
    "seconds": [(1.0, " s"), (1e-3, " ms"), (1e-6, " µs"), (1e-9, " ns")],
    "bytes": [(2.0**20, " MiB"), (2.0**10, " KiB"), (1.0, " B")],
    "share": [(0.01, "%")],
    "ratio": [(1.0, "x")],
}


def _digits(number: float) -> str:
    size = abs(number)
    return f"{number:,.{0 if size >= 99.95 else 1 if size >= 9.995 else 2 if size >= 0.1 else 3}f}"


def _unit(figure: str, value: float) -> tuple[float, str]:
    units = _UNITS.get(figure.rpartition("_")[2], [(1.0, "")])
    return next((unit for unit in units if abs(value) >= unit[0]), units[-1])


def figure_text(figure: str, value: float) -> str:
    """A value in the unit that the last word of the figure's name gives."""
    size, symbol = _unit(figure, value)
    return _digits(value / size) + symbol


def range_text(figure: str, values: Sequence[float]) -> str:
    """The median, followed by the lowest and the highest value in brackets if there are several."""
    median = statistics.median(values)
    if len(values) == 1:
        return figure_text(figure, median)
    size, _ = _unit(figure, median)
    low, high = _digits(min(values) / size), _digits(max(values) / size)
    return f"{figure_text(figure, median)} ({low}\N{EN DASH}{high})"
