"""Figures: headline.png from the first suite, and one for each suite that compares every peer."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter

from .report import Report, Result
from .suites import OURS, size_text
from .trial import TENSORDICT, TORCH

BLUE, GREY = "#1467d2", "#8b929b"

# A peer with two strategies is drawn once, at its better one.
SERIES = {
    "torchshare": (OURS, BLUE),
    "torch": (TORCH, GREY),
    "numpy": (("numpy",), "#e69f00"),
    "tensordict": (TENSORDICT, "#009e73"),
    "Ray": (("ray",), "#cc79a7"),
}


def _axes(title: str, height: float) -> Axes:
    figure = Figure(figsize=(8, height), dpi=150, layout="constrained")
    figure.suptitle(title, fontweight="bold")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    return axes


def _headline(results: list[Result]) -> Axes:
    axes = _axes(
        "Messages a second between two processes, relative to stock torch", 1.1 + 0.45 * len(results)
    )
    for line, result in enumerate(results):
        ours, stock = result.best(OURS), result.best(TORCH)
        if ours and stock:
            slow = axes.barh(line - 0.2, 1, 0.38, color=GREY)
            fast = axes.barh(line + 0.2, stock / ours, 0.38, color=BLUE)
            axes.bar_label(slow, [f"{1 / stock:,.0f}/s"], padding=4, fontsize=8, color="#555")
            axes.bar_label(fast, [f"{stock / ours:.1f}x  ({1 / ours:,.0f}/s)"], padding=4, fontsize=9)
    if axes.containers:
        names = ["torch.multiprocessing, its faster strategy", "with import torchshare"]
        axes.figure.legend(axes.containers[:2], names, loc="outside lower center", ncols=2, frameon=False)
    axes.set_yticks(range(len(results)), [result.row.title for result in results])
    axes.invert_yaxis()
    axes.margins(x=0.25, y=0.02)
    axes.xaxis.set_visible(False)
    axes.spines["bottom"].set_visible(False)
    axes.tick_params(left=False)
    return axes


def _sizes(results: list[Result]) -> Axes:
    axes = _axes("Time for each fresh dense tensor (lower is better)", 4.8)
    sizes = [next(iter(result.row.cells.values())).message.size for result in results]
    for name, (columns, colour) in (SERIES | {"one memcpy": (("memcpy",), "black")}).items():
        costs = [result.best(columns) for result in results]
        if points := [(size, cost) for size, cost in zip(sizes, costs, strict=True) if size and cost]:
            axes.plot(*zip(*points, strict=True), "o-" if name in SERIES else ":", color=colour, label=name)
    if 0 in sizes and (empty := results[sizes.index(0)].best(TORCH)):
        axes.axhline(empty, color="black", linestyle="--", linewidth=1, label="empty message")
    axes.set(xscale="log", yscale="log")
    axes.set_xticks([256 * 16**power for power in range(6)])
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: size_text(int(size))))
    axes.yaxis.set_major_formatter(EngFormatter("s"))
    axes.minorticks_off()
    axes.grid(color="#e8e8e8")
    if axes.lines:
        axes.legend(frameon=False)
    return axes


def _dots(report: Report) -> Axes:
    axes = _axes(f"{report.suite.title} (lower is better)", 1.4 + 0.4 * len(report.results))
    for rank, (name, (columns, colour)) in enumerate(SERIES.items()):
        costs = [result.best(columns) for result in report.results]
        if points := [(cost, line + (rank - 2) * 0.08) for line, cost in enumerate(costs) if cost]:
            axes.plot(*zip(*points, strict=True), "o", color=colour, label=name)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(EngFormatter("B" if report.suite.unit == "bytes" else "s"))
    axes.minorticks_off()
    axes.set_yticks(range(len(report.results)), [result.row.title for result in report.results])
    axes.invert_yaxis()
    axes.grid(color="#e8e8e8")
    if axes.lines:
        axes.figure.legend(loc="outside lower center", ncols=len(SERIES), frameon=False)
    return axes


def draw(report: Report, folder: Path) -> None:
    name = report.suite.name
    if name == "table":
        _headline(report.results).figure.savefig(folder / "headline.png")
    elif name == "sizes":
        _sizes(report.results).figure.savefig(folder / "sizes.png")
    elif name in ("kinds", "latency", "memory"):
        _dots(report).figure.savefig(folder / f"{name}.png")
