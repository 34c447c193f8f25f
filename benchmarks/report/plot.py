"""The plot of the docs. A mark is a median, and its line goes from the lowest round to the highest."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from .results import Results

# For each peer: its name in the legend, its colour and its marker.
_STYLES = {
    "torchshare": ("with the import", "#1467d2", "o"),
    "torchshare.Queue": ("torchshare.Queue", "#0b2a5b", "D"),
    "stock": ("stock", "#6b727b", "s"),
    "file_system": ("stock, file_system", "#b4b9c0", "s"),
    "numpy": ("as NumPy", "#e69f00", "^"),
    "faster-fifo": ("faster-fifo", "#d55e00", "v"),
    "buffers": ("shared buffers", "#009e73", "P"),
    "spdl": ("SPDL", "#cc79a7", "X"),
    "tensordict": ("TensorDict", "#8c6d31", "*"),
}


def draw(results: Results, path: Path) -> None:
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
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)
