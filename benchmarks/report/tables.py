"""Markdown tables of results, in a few general shapes. `pages.py` says which shape each suite gets."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from ..cases import Ratio
from .results import Results, Row, Spread, spreads
from .units import figure_text, range_text

PEER_TITLES = {
    "torchshare": "With the import",
    "torchshare.Queue": "`torchshare.Queue`",
    "stock": "Stock",
    "file_system": "Stock, `file_system`",
    "numpy": "As NumPy",
    "faster-fifo": "faster-fifo",
    "buffers": "Shared buffers",
    "spdl": "SPDL",
    "tensordict": "TensorDict",
}


def table(header: Sequence[str], lines: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """The columns after the first `text_columns` hold numbers. A table without lines is left out."""
    rule = "|" + "---|" * text_columns + "--:|" * (len(header) - text_columns)
    head, *body = ("| " + " | ".join(line) + " |" for line in [header, *lines])
    return "\n".join([head, rule, *body]) if body else ""


def median_text(row: Row, peer: str, figure: str = "seconds") -> str:
    values = row.values(peer, figure)
    return figure_text(figure, statistics.median(values)) if values else ""


def figure_range(row: Row, peer: str, figure: str = "seconds") -> str:
    values = row.values(peer, figure)
    return range_text(figure, values) if values else ""


def ratio_text(spread: Spread | None) -> str:
    return range_text("ratio", spread.values) if spread else ""


def by_case(rows: Sequence[Row], corner: str, ratios: Mapping[str, str] | None = None) -> str:
    """A line for each case, with each peer's median time. `ratios` maps more headings to ratios' titles."""
    found = dict.fromkeys(peer for row in rows for peer in row.peers)
    peers = [peer for peer in PEER_TITLES | found if peer in found]
    ratios = ratios or {}
    return table(
        [corner, *(PEER_TITLES.get(peer, peer) for peer in peers), *ratios],
        (
            [
                row.title,
                *(median_text(row, peer) for peer in peers),
                *(ratio_text(row.spread(title)) for title in ratios.values()),
            ]
            for row in rows
        ),
    )


def by_peer(rows: Sequence[Row], corner: str, figures: Mapping[str, str]) -> str:
    """A line for each peer, with the range of each figure. `figures` maps a heading to a figure's name."""
    return table(
        [corner, *figures],
        (
            [PEER_TITLES.get(peer, peer), *(figure_range(row, peer, name) for name in figures.values())]
            for row in rows
            for peer in row.peers
        ),
    )


def _target(ratio: Ratio, spread: Spread) -> str:
    if ratio.at_least is not None:
        bound, met = f"{ratio.at_least} or more", spread.median >= ratio.at_least
    elif ratio.at_most is not None:
        bound, met = f"{ratio.at_most} or less", spread.median <= ratio.at_most
    else:
        return ""
    return f"{bound}: {'met' if met else '**missed**'}"


def by_ratio(rows: Sequence[Row]) -> str:
    """A line for each ratio, with its target. The median decides whether a target is met."""
    return table(
        ["Case", "Ratio", "Measured", "Target"],
        (
            [row.title, ratio.title, ratio_text(spread), _target(ratio, spread)]
            for row, ratio, spread in spreads(rows)
        ),
        text_columns=2,
    )


def by_run(results: Results, only_disagreeing: bool = False) -> str:
    """A line for each ratio, with what each run found by itself."""
    count = len(results.runs)
    lines = []
    for row, ratio, spread in spreads(results.rows):
        runs = [range_text("ratio", rounds) for rounds in spread.runs] + [""] * (count - len(spread.runs))
        verdict = "one run" if len(spread.runs) < 2 else "yes" if spread.runs_agree() else "no"
        if verdict != "yes" or not only_disagreeing:
            lines.append([row.title, ratio.title, *runs, verdict])
    return table(["Case", "Ratio", *(f"Run {i + 1}" for i in range(count)), "Agree"], lines, text_columns=2)


def summary(results: Results) -> str:
    """Every figure and every ratio, whatever the suite."""
    figures = table(
        ["Case", "Peer", "Figures"],
        (
            [
                row.name,
                peer,
                ", ".join(f"{name} {figure_range(row, peer, name)}" for name in row.figures(peer)),
            ]
            for row in results.rows
            for peer in row.peers
        ),
        text_columns=3,
    )
    return f"{figures}\n\n{by_ratio(results.rows)}".strip()
