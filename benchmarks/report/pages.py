"""The parts of the docs that are made from results.

A page marks such a part with the lines `<!-- results: NAME -->` and `<!-- end of results -->`, where NAME is
a key of `PARTS`. Everything between the two lines is replaced.
"""

import re
from collections.abc import Callable

from .results import Results
from .tables import median_text, ratio_text, table
from .units import figure_text

AGAINST_STOCK = "torchshare against stock torch"
SMALL_TENSORS = ("dense-4k", "step", "dataclass", "dict-100", "coo-1k", "csr-1k")
LARGE_TENSORS = ("dense-1m", "coo-1m", "loader")

_PART = re.compile(r"(<!-- results: ([\w-]+) -->\n).*?(<!-- end of results -->)", re.DOTALL)


def _ratio_range(results: Results, suite: str, title: str, *names: str) -> str:
    """From the worst round of the worst case to the best round of the best."""
    values = [value for row in results.select(suite, *names) for value in row.quotients(title)]
    return f"{figure_text('ratio', min(values))} to {figure_text('ratio', max(values))}" if values else ""


def _ratios(results: Results, suite: str, *names: str) -> str:
    """A line for each ratio of these cases."""
    rows = results.select(suite, *names)
    lines = ([row.title, title, ratio_text(row, title)] for row in rows for title in row.ratios)
    return table(["Case", "Ratio", "Measured"], lines, text_columns=2)


def headline(results: Results) -> list[str]:
    jobs = [
        ("Whole programs, wall time", "programs", "wall time"),
        ("Messages of small tensors, dense or sparse", "messages", AGAINST_STOCK, *SMALL_TENSORS),
        ("Messages of tensors of 1 MiB or more", "messages", AGAINST_STOCK, *LARGE_TENSORS),
        ("NumPy arrays of 1 MiB or more", "messages", AGAINST_STOCK, "numpy-1m", "numpy-16m"),
        ("Small arrays, and messages without tensors", "messages", AGAINST_STOCK, "numpy-4k", "no-tensor"),
        (
            "Batches of a sparse matrix from `Rows`, with a worker",
            "rows",
            "against stock",
            "csr-1",
            "dense-1",
        ),
        ("Batches of a dense `TensorDataset`", "rows", "against stock", "tensors-0", "tensors-1"),
    ]
    lines = [[job, gain] for job, *ratio in jobs if (gain := _ratio_range(results, *ratio))]
    return [table(["Job", "Gain over stock torch, worst round to best"], lines)]


def programs(results: Results) -> list[str]:
    peaks = {row.name: row for row in results.select("peaks")}
    lines = (
        [
            row.title,
            ratio_text(row, "wall time"),
            ratio_text(row, "CPU time"),
            *(median_text(peaks.get(row.name, row), peer, "peak_bytes") for peer in ("stock", "torchshare")),
        ]
        for row in results.select("programs")
    )
    return [table(["Program", "Wall time", "CPU time", "Stock's peak", "torchshare's peak"], lines)]


def messages(results: Results) -> list[str]:
    columns = {
        "The import, against stock": AGAINST_STOCK,
        "`torchshare.Queue`, against stock": "torchshare.Queue against stock torch",
        "The import, against the best by hand": "torchshare against the best other way",
    }
    rows = results.select("messages") + results.select("latency")
    lines = ([row.title, *(ratio_text(row, title) for title in columns.values())] for row in rows)
    plot = "![The time for each message, for every way of sending it](figures/peers.png)"
    return [table(["Message", *columns], lines), plot]


def queue(results: Results) -> list[str]:
    gains = ((row, ratio_text(row, "against faster-fifo")) for row in results.select("queue"))
    lines = ([row.title, gain] for row, gain in gains if gain)
    return [table(["Producers to consumers", "`torchshare.Queue`, against faster-fifo"], lines)]


def rows(results: Results) -> list[str]:
    gains = "against stock", "against imported"
    lines = (
        [row.title, median_text(row, "torchshare"), *(ratio_text(row, title) for title in gains)]
        for row in results.select("rows")
        if gains[0] in row.ratios
    )
    header = ["Loader", "A batch", "Against stock", "Against slices after the import"]
    return [table(header, lines), _ratios(results, "rows", "scaling", "spawned")]


def frozen(results: Results) -> list[str]:
    figures = {
        "Size": "size_bytes",
        "A worker's growth": "growth_bytes",
        "First batch": "start_seconds",
        "Reading an item": "read_seconds",
    }
    kinds = {"list": "Plain list", "packed": "Packed list", "frozen": "`freeze`"}
    lines = (
        [
            f"{title}, {row.title.split()[0]} dicts",
            *(median_text(row, kind, name) for name in figures.values()),
        ]
        for row in results.select("data", "unfrozen", "frozen")
        for kind, title in kinds.items()
        if row.values(kind, "size_bytes")
    )
    return [table(["Data set", *figures], lines)]


def overheads(results: Results) -> list[str]:
    imports = [
        f"{row.title} takes {median_text(row, 'torchshare')} "
        f"and {median_text(row, 'torchshare', 'private_bytes')}."
        for row in results.select("overheads", "import")
    ]
    return [_ratios(results, "overheads", "pipe", "objects"), *imports]


def machine(results: Results) -> list[str]:
    rounds = max(len(row.quotients(title)) for row in results.rows for title in row.ratios)
    return [f"The figures are from {rounds} rounds on {results.machine}."]


PARTS: dict[str, Callable[[Results], list[str]]] = {
    "headline": headline,
    "programs": programs,
    "messages": messages,
    "queue": queue,
    "rows": rows,
    "frozen": frozen,
    "latest": lambda results: [_ratios(results, "latest")],
    "serving": lambda results: [_ratios(results, "data", "servers")],
    "hogwild": lambda results: [_ratios(results, "hogwild", "training")],
    "overheads": overheads,
    "machine": machine,
}


def fill(page: str, results: Results) -> str:
    """The text of a page with its marked parts made anew."""

    def replace(part: re.Match[str]) -> str:
        text = "".join(f"{paragraph}\n\n" for paragraph in PARTS[part[2]](results) if paragraph)
        return f"{part[1]}\n{text}{part[3]}"

    return _PART.sub(replace, page)
