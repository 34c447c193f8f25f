"""Markdown tables of results. `pages.py` makes those of the docs from these parts."""

import statistics
from collections.abc import Iterable, Sequence

from ..cases import Ratio
from .results import Results, Row
from .units import figure_text, range_text


def table(header: Sequence[str], lines: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """The columns after the first `text_columns` hold numbers. A table without lines is left out."""
    rule = "|" + "---|" * text_columns + "--:|" * (len(header) - text_columns)
    head, *body = ("| " + " | ".join(line) + " |" for line in [header, *lines])
    return "\n".join([head, rule, *body]) if body else ""


def median_text(row: Row, peer: str, figure: str = "seconds") -> str:
    values = row.values(peer, figure)
    return figure_text(figure, statistics.median(values)) if values else ""


def ratio_text(row: Row, title: str) -> str:
    values = row.quotients(title)
    return range_text("ratio", values) if values else ""


def _target(ratio: Ratio, median: float) -> str:
    if ratio.at_least is not None:
        return f"{ratio.at_least} or more{'' if median >= ratio.at_least else ': MISSED'}"
    if ratio.at_most is not None:
        return f"{ratio.at_most} or less{'' if median <= ratio.at_most else ': MISSED'}"
    return ""


def summary(results: Results) -> str:
    """Every figure, and every ratio with its target, for the person who runs the benchmark."""
    figures = (
        [row.name, peer, ", ".join(f"{name} {range_text(name, values)}" for name, values in found.items())]
        for row in results.rows
        for peer, found in row.peers.items()
    )
    ratios = (
        [row.name, title, ratio_text(row, title), _target(ratio, statistics.median(row.quotients(title)))]
        for row in results.rows
        for title, ratio in row.ratios.items()
        if row.quotients(title)
    )
    tables = (
        table(["Case", "Peer", "Figures"], figures, 3),
        table(["Case", "Ratio", "Measured", "Target"], ratios, 2),
    )
    return "\n\n".join(tables).strip()
