"""The parts of the docs that are made from results.

A page marks such a part with the lines `<!-- results: NAME -->` and `<!-- end of results -->`, where NAME is
a key of `PARTS`. Everything between the two lines is replaced.
"""

import re
from collections.abc import Callable

from .results import Results, spreads
from .tables import by_case, by_peer, by_ratio, by_run, figure_range, median_text, ratio_text, table
from .units import figure_text

AGAINST_STOCK = "torchshare against stock torch"
SMALL_TENSORS = ("dense-4k", "step", "dataclass", "dict-100", "coo-1k", "csr-1k")
LARGE_TENSORS = ("dense-1m", "coo-1m", "loader")

_PART = re.compile(r"(<!-- results: ([\w-]+) -->\n).*?(<!-- end of results -->)", re.DOTALL)


def _ratio_range(results: Results, suite: str, title: str, *names: str) -> str:
    """From the worst round of the worst case to the best round of the best."""
    found = [spread for row in results.select(suite, *names) if (spread := row.spread(title))]
    values = [value for spread in found for value in spread.values]
    return f"{figure_text('ratio', min(values))} to {figure_text('ratio', max(values))}" if values else ""


def headline(results: Results) -> list[str]:
    jobs = [
        ("Whole programs, wall time", "programs", "wall time"),
        ("Whole programs, CPU time", "programs", "CPU time"),
        ("Messages of small tensors, dense or sparse", "messages", AGAINST_STOCK, *SMALL_TENSORS),
        ("Messages of tensors of 1 MiB or more", "messages", AGAINST_STOCK, *LARGE_TENSORS),
        ("NumPy arrays of 1 MiB or more", "messages", AGAINST_STOCK, "numpy-1m", "numpy-16m"),
        ("Small arrays, and messages without tensors", "messages", AGAINST_STOCK, "numpy-4k", "no-tensor"),
    ]
    lines = [[job, gain] for job, *ratio in jobs if (gain := _ratio_range(results, *ratio))]
    return [table(["Job", "Gain over stock torch, worst round to best"], lines)]


def runs(results: Results) -> list[str]:
    rounds = max(len(spread.values) for _, _, spread in spreads(results.rows))
    machine = results.runs[0]["machine"]
    return [f"The figures are from {len(results.runs)} runs with {rounds} rounds in all, on {machine}."]


def programs(results: Results) -> list[str]:
    lines = []
    for row in results.select("programs"):
        wall, cpu, memory = (
            f"{median_text(row, 'stock', figure)} → {median_text(row, 'torchshare', figure)}"
            for figure in ("seconds", "cpu_seconds", "peak_bytes")
        )
        gains = ratio_text(row.spread("wall time")), ratio_text(row.spread("CPU time"))
        lines.append([row.title, wall, gains[0], cpu, gains[1], memory])
    return [table(["Program", "Wall time", "Gain", "CPU time", "Gain", "Peak memory"], lines)]


def message_ratios(results: Results) -> list[str]:
    columns = {
        "The import, against stock": AGAINST_STOCK,
        "The import, against the best other way": "torchshare against the best other way",
        "`torchshare.Queue`, against stock": "torchshare.Queue against stock torch",
        "`torchshare.Queue`, against the best other way": "torchshare.Queue against the best other way",
    }
    lines = (
        [row.title, *(ratio_text(row.spread(title)) for title in columns.values())]
        for row in results.select("messages")
    )
    return [table(["Message", *columns], lines)]


def latency(results: Results) -> list[str]:
    rows = results.select("latency")
    return [by_peer(rows, "Way", {"Median": "seconds", "99th percentile": "p99_seconds"}), by_ratio(rows)]


def queue(results: Results) -> list[str]:
    timed = [row for row in results.select("queue") if row.values("torchshare.Queue")]
    names = {"core_share": "share of a core for a waiting process", "queue_bytes": "memory"}
    others = [
        [f"{row.title}: {names[figure]}", figure_range(row, peer, figure)]
        for row in results.select("queue")
        if row not in timed
        for peer in row.peers
        for figure in row.figures(peer)
    ]
    return [
        by_case(timed, "Traffic", {"`torchshare.Queue` against faster-fifo": "against faster-fifo"}),
        table(["Case", "Measured"], others),
    ]


def data(results: Results) -> list[str]:
    figures = {
        "Size": "size_bytes",
        "A worker's growth": "growth_bytes",
        "First batch": "start_seconds",
        "Reading an item": "read_seconds",
    }
    kinds = [
        ("Plain list", "unfrozen", "list"),
        ("Packed list", "unfrozen", "packed"),
        ("`freeze`", "frozen", "frozen"),
    ]
    rows = {row.name: row for row in results.select("data")}

    def cell(case: str, kind: str, figure: str) -> str:
        # The packed list is read in every round beside the frozen one, since a ratio rests on that.
        row = rows.get("frozen" if (kind, figure) == ("packed", "read_seconds") else case)
        return figure_range(row, kind, figure) if row else ""

    lines = (
        [title, *(cell(case, kind, figure) for figure in figures.values())] for title, case, kind in kinds
    )
    return [table(["Data set", *figures], lines), by_ratio(results.select("data"))]


def hogwild(results: Results) -> list[str]:
    training = {"Time for a step": "seconds", "Held-out accuracy": "accuracy_share"}
    return [
        by_peer(results.select("hogwild", "training"), "Trainer", training),
        by_peer(results.select("hogwild", "scheduler"), "`scheduler=`", {"CPU time for a step": "seconds"}),
        by_peer(results.select("hogwild", "start"), "Start method", {"Until all workers run": "seconds"}),
        by_ratio(results.select("hogwild")),
    ]


def large_sends(results: Results) -> list[str]:
    peers = {"Warm block": "warm", "Cold block": "cold", "Stock": "stock", "`memcpy` and `free`": "memcpy"}
    rows = results.select("overheads", "large-send")
    return [table(list(peers), ([figure_range(row, peer) for peer in peers.values()] for row in rows), 0)]


def overheads(results: Results) -> list[str]:
    imports = results.select("overheads", "import")
    times = [f"{row.title} takes {figure_range(row, 'torchshare')}." for row in imports]
    return [by_ratio(results.select("overheads")), *times]


def machine(results: Results) -> list[str]:
    costs = {
        "Copying 1 MiB into memory that is in use": "copy_seconds",
        "Copying 1 MiB into a new shared-memory file, and freeing it": "new_pages_seconds",
        "The same for 1 byte": "new_file_seconds",
        "A system call from Python": "system_call_seconds",
        "Waking a process on another core through a pipe": "wake_seconds",
    }
    rows = [row for run in results.runs for row in Results([run]).select("machine")]
    lines = ([cost, *(figure_range(row, "machine", name) for row in rows)] for cost, name in costs.items())
    return [table(["Cost", *(f"Run {number + 1}" for number in range(len(rows)))], lines)]


def agreement(results: Results) -> list[str]:
    verdicts = [len(spread.runs) > 1 and spread.runs_agree() for _, _, spread in spreads(results.rows)]
    others = by_run(results, only_disagreeing=True)
    count = f"The runs agree on {sum(verdicts)} of the {len(verdicts)} ratios."
    return [f"{count} These are the others:" if others else count, others]


PARTS: dict[str, Callable[[Results], list[str]]] = {
    "headline": headline,
    "runs": runs,
    "headline-plot": lambda _: ["![The gain from the import, with its range](figures/headline.png)"],
    "programs": programs,
    "message-ratios": message_ratios,
    "message-times": lambda results: [
        "![The time for each message, for every way of sending it](figures/peers.png)",
        by_case(results.select("messages"), "Message"),
    ],
    "latency": latency,
    "queue": queue,
    "data": data,
    "hogwild": hogwild,
    "large-sends": large_sends,
    "overheads": overheads,
    "machine": machine,
    "agreement": agreement,
}


def fill(page: str, results: Results) -> str:
    """The text of a page with its marked parts made anew. They are empty if there are no runs."""

    def replace(part: re.Match[str]) -> str:
        paragraphs = PARTS[part[2]](results) if results.runs else []
        text = "".join(f"{paragraph}\n\n" for paragraph in paragraphs if paragraph)
        return f"{part[1]}\n{text}{part[3]}"

    return _PART.sub(replace, page)
