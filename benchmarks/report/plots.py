"""The plots of the docs. A mark is a median, and its line goes from the lowest round to the highest."""

import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from .pages import AGAINST_STOCK
from .results import Results, Row
from .units import range_text

BLUE, PALE_BLUE, GREY = "#1467d2", "#9cc2f2", "#6b727b"

# For each peer: its name in the legend, its colour and its marker.
_STYLES = {
    "torchshare": ("with the import", BLUE, "o"),
    "torchshare.Queue": ("torchshare.Queue", "#0b2a5b", "D"),
    "stock": ("stock", GREY, "s"),
    "file_system": ("stock, file_system", "#b4b9c0", "s"),
    "numpy": ("as NumPy", "#e69f00", "^"),
    "faster-fifo": ("faster-fifo", "#d55e00", "v"),
    "buffers": ("shared buffers", "#009e73", "P"),
    "spdl": ("SPDL", "#cc79a7", "X"),
    "tensordict": ("TensorDict", "#8c6d31", "*"),
}


def _label_rows(axes: Axes, rows: list[Row]) -> None:
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)


def _gains(axes: Axes, rows: list[Row], series: dict[str, str]) -> None:
    """A bar for each row and each ratio of `series`, which maps a ratio's title to a colour."""
    height = 0.76 / len(series)
    for rank, (title, colour) in enumerate(series.items()):
        for line, row in enumerate(rows):
            if spread := row.spread(title):
                y, ends = (
                    line + (rank - (len(series) - 1) / 2) * height,
                    (min(spread.values), max(spread.values)),
                )
                axes.barh(y, spread.median, height * 0.9, color=colour, label=None if line else title)
                axes.plot(ends, [y, y], "|-", color="black", linewidth=0.9, markersize=4)
                label = range_text("ratio", spread.values)
                axes.annotate(label, (ends[1], y), (5, 0), textcoords="offset points", va="center", size=8)
    axes.axvline(1, color=GREY, linestyle="--", linewidth=1)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.28)
    axes.xaxis.set_major_formatter("{x:g}x")
    _label_rows(axes, rows)


def _headline(results: Results) -> Figure:
    programs, messages = results.select("programs"), results.select("messages")
    figure = Figure(figsize=(8, 7.4), dpi=130, layout="constrained")
    figure.suptitle("The gain from import torchshare (1x is stock torch)", fontweight="bold")
    above, below = figure.subplots(2, height_ratios=[5, 7])
    _gains(above, programs, {"wall time": BLUE, "CPU time": PALE_BLUE})
    above.set_title("Whole programs", loc="left")
    above.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=2, frameon=False)
    _gains(below, messages, {AGAINST_STOCK: BLUE})
    below.set_title("Sending alone", loc="left")
    below.set_xlabel("A bar is the median. Its line goes from the worst round to the best.", color=GREY)
    return figure


def _peers(results: Results) -> Figure:
    rows = results.select("messages")
    figure = Figure(figsize=(8, 7.4), dpi=130, layout="constrained")
    figure.suptitle("The time for each message (further left is faster)", fontweight="bold")
    axes = figure.subplots(subplot_kw={"xscale": "log"})
    for rank, (peer, (name, colour, marker)) in enumerate(_STYLES.items()):
        found = [(line + (rank - 3.5) * 0.09, row.values(peer)) for line, row in enumerate(rows)]
        if points := [(y, statistics.median(times), min(times), max(times)) for y, times in found if times]:
            lines, medians, lows, highs = zip(*points, strict=True)
            axes.hlines(lines, lows, highs, color=colour, linewidth=1.2)
            axes.plot(medians, lines, marker, color=colour, markersize=5, label=name)
    for line in range(0, len(rows), 2):
        axes.axhspan(line - 0.5, line + 0.5, color="#f3f4f6", zorder=0)
    axes.xaxis.set_major_formatter(EngFormatter("s"))
    axes.minorticks_off()
    axes.grid(axis="x", color="#dcdfe3")
    _label_rows(axes, rows)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def draw(results: Results, folder: Path) -> None:
    _headline(results).savefig(folder / "headline.png")
    _peers(results).savefig(folder / "peers.png")
