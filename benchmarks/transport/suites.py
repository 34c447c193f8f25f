"""What is measured, and the targets that torchshare is held to."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from .trial import FLOORS, KIB, MIB, RIVALS, TENSORDICT, TORCH, Message, Trial

OURS = ("torchshare",)
EVERYONE = (*OURS, *RIVALS)


class Target(NamedTuple):
    """The least of the `over` cells, divided by the least of the `under` cells if any, against a bound."""

    name: str
    over: tuple[str, ...]
    under: tuple[str, ...]
    relation: str  # a key of report.RELATIONS
    bound: float


class Row(NamedTuple):
    name: str
    title: str
    cells: dict[str, Trial]
    targets: tuple[Target, ...] = ()
    rounds: int | None = None  # None is the suite's


class Suite(NamedTuple):
    name: str
    title: str
    unit: str  # a key of report.UNITS
    rounds: int
    rows: list[Row]
    seconds: float = 0.2  # how long a trial measures, after its warm-up


def size_text(nbytes: int) -> str:
    unit, name = (MIB, "MiB") if nbytes >= MIB else (KIB, "KiB") if nbytes >= KIB else (1, "B")
    return f"{nbytes // unit} {name}"


class Case(NamedTuple):
    """A message and the way it is sent, which any measure can be taken of."""

    name: str
    title: str
    message: Message
    channel: str = "Queue"
    producers: int = 1

    def trial(self, measure: str, peer: str, **options: Any) -> Trial:
        return Trial(measure, peer, self.message, self.channel, self.producers, **options)

    def row(self, measure: str, peers: Iterable[str], *targets: Target, **options: Any) -> Row:
        cells = {peer: self.trial(measure, peer, **options) for peer in peers}
        # One round of every peer takes over half a minute at this size.
        return Row(self.name, self.title, cells, targets, 1 if self.message.size >= 256 * MIB else None)


def dense(nbytes: int, producers: int = 1) -> Case:
    name, title = f"dense-{size_text(nbytes).replace(' ', '')}", f"dense, {size_text(nbytes)}"
    if producers > 1:
        name, title = f"producers-{name}", f"{title}, {producers} producers"
    return Case(name, title, Message("dense", nbytes), producers=producers)


EMPTY = Case("empty", "empty message", Message("empty"))
DICT = Case("dict", "dict of 100 tensors of 256 B", Message("dict", 100))
SMALL_COO = Case("coo-1k", "COO, 1,000 entries", Message("coo", 1000))
SMALL_CSR = Case("csr-1k", "CSR, 1,000 entries", Message("csr", 1000))
LARGE_COO = Case("coo-1m", "COO, 1,000,000 entries", Message("coo", 1_000_000))
STATE = Case("state-dict", "state dict, 48 tensors, 12 MiB", Message("state", 4))
SHARED = Case("shared", "already shared, 1 MiB", Message("dense", MIB, resent=True))
LOADER = Case("loader", "DataLoader, 32 x 3 x 224 x 224", Message("images", 32), "DataLoader")
TWO_WORKERS = LOADER._replace(name="loader-2", title="DataLoader, 2 workers", producers=2)
LOADER_PEERS = (*OURS, *TORCH, "numpy")


def faster_than(name: str, rivals: tuple[str, ...], times: float = 1) -> Target:
    return Target(f"speed over {name}", rivals, OURS, ">=" if times > 1 else ">", times)


AHEAD_OF_STORES = faster_than("tensordict", TENSORDICT), faster_than("ray", ("ray",))
AHEAD_OF_NUMPY = faster_than("numpy", ("numpy",))
NEAR_NUMPY = Target("cost over numpy", OURS, ("numpy",), "<=", 1.25)


def _table() -> Suite:
    ratios = [
        (dense(4 * KIB), 6),
        (dense(MIB), 7),
        (DICT, 15),
        (SMALL_COO, 5),
        (SMALL_CSR, 6),
        (LARGE_COO, 3.5),
        (LOADER, 5),
    ]
    rows = [
        case.row("throughput", OURS + TORCH, faster_than("torch", TORCH, times)) for case, times in ratios
    ]
    return Suite("table", "Against the faster of torch's two strategies", "time", 9, rows)


def _sizes() -> Suite:
    rows = [EMPTY.row("throughput", (*OURS, "torch-fd"))]
    for nbytes in (64, 4 * KIB, 32 * KIB, 64 * KIB, MIB, 16 * MIB, 256 * MIB):
        numpy = AHEAD_OF_NUMPY if nbytes >= 64 * KIB else NEAR_NUMPY
        rows.append(dense(nbytes).row("throughput", EVERYONE + FLOORS, numpy, *AHEAD_OF_STORES))
    return Suite("sizes", "Dense tensors against every peer", "time", 3, rows, seconds=0.1)


def _kinds() -> Suite:
    small = [DICT, SMALL_COO, SMALL_CSR, dense(4 * KIB, producers=4)]
    large = [LARGE_COO, STATE, SHARED, dense(MIB, producers=4)]
    rows = [case.row("throughput", EVERYONE + FLOORS, *AHEAD_OF_STORES) for case in small]
    rows += [case.row("throughput", EVERYONE + FLOORS, AHEAD_OF_NUMPY, *AHEAD_OF_STORES) for case in large]
    rows.append(TWO_WORKERS.row("throughput", (*LOADER_PEERS, "memcpy"), AHEAD_OF_NUMPY))
    return Suite("kinds", "Other messages against every peer", "time", 3, rows, seconds=0.1)


def _latency() -> Suite:
    cases = [*map(dense, (64, 64 * KIB, MIB, 16 * MIB, 256 * MIB)), SMALL_COO, STATE, SHARED]
    rows = [EMPTY.row("latency", (*OURS, "torch-fd")), *(case.row("latency", EVERYONE) for case in cases)]
    return Suite("latency", "Round trips", "latency", 2, rows, seconds=0.1)


def _memory() -> Suite:
    cases = [dense(MIB), dense(256 * MIB), LARGE_COO, STATE]
    rows = [case.row("memory", EVERYONE) for case in cases]
    rows += [case.row("memory", LOADER_PEERS) for case in (dense(64), SHARED, dense(MIB, 4), LOADER)]
    return Suite("memory", "Peak memory while streaming", "bytes", 1, rows)


def _send() -> Suite:
    rows = []
    for nbytes in (16 * MIB, 64 * MIB, 256 * MIB):
        case = dense(nbytes)
        cells = {
            "warm": case.trial("send", "torchshare", max_idle_bytes=1024 * MIB),
            "default": case.trial("send", "torchshare"),
            "cold": case.trial("send", "torchshare", max_idle_bytes=0),
            "memcpy+free": case.trial("send", "memcpy"),
            "torch-fd": case.trial("send", "torch-fd"),
        }
        target = Target("warm send over memcpy+free", ("warm",), ("memcpy+free",), "<=", 1.3)
        rows.append(Row(case.name, case.title, cells, (target,)))
    return Suite(
        "send", "One large send, with an idle cap of 1 GiB (warm), the default, or 0 (cold)", "time", 3, rows
    )


def _plain() -> Suite:
    messages = {
        "small tuple": Message("tuple"),
        "list of 1,000 ints": Message("ints", 1000),
        "list of 20 dataclasses": Message("records", 20),
        "4 KiB of bytes": Message("bytes", 4 * KIB),
    }
    target = Target("speed over stock", ("torch-fd",), OURS, ">=", 0.9)
    cases = [
        Case(f"{message.kind}-{channel}", f"{title}, {channel}", message, channel)
        for channel in ("Queue", "SimpleQueue", "Pipe")
        for title, message in messages.items()
    ]
    rows = [case.row("throughput", (*OURS, "torch-fd"), target, one_core=True) for case in cases]
    return Suite("plain", "Messages without tensors, on one core", "time", 11, rows, seconds=0.1)


def _scaling() -> Suite:
    target = Target("growth in cost", ("many",), ("few",), "<", 1.25)
    crowds = [
        ("live", "10,000 or 100,000 live tensors", "live_tensors", {"few": 10_000, "many": 100_000}),
        ("idle", "4 or 40 idle processes", "idle_processes", {"few": 4, "many": 40}),
    ]
    rows = []
    for name, title, option, counts in crowds:
        for case in (dense(4 * KIB), dense(MIB)):
            cells = {
                key: case.trial("throughput", "torchshare", one_core=True, **{option: counts[key]})
                for key in counts
            }
            rows.append(Row(f"{name}-{case.name}", f"{case.title}, {title}", cells, (target,)))
    return Suite("scaling", "A message's cost in a crowded heap, on one core", "time", 7, rows)


def _residency() -> Suite:
    target = Target("share of the bound", OURS, (), "<=", 1)
    rows = [
        Row(
            f"cap-{cap}MiB",
            f"64 B to 8 MiB mixed, idle cap {cap} MiB",
            {"torchshare": Trial("residency", "torchshare", Message("dense"), max_idle_bytes=cap * MIB)},
            (target,),
        )
        for cap in (256, 16)
    ]
    return Suite("residency", "Resident heap over 1.3 x live bytes + idle cap", "share", 1, rows)


def _import() -> Suite:
    cells = {"torchshare": Trial("import", "torchshare", EMPTY.message)}
    row = Row("import", "import torchshare after torch", cells, (Target("seconds", OURS, (), "<", 0.03),))
    return Suite("import", "Import time in a new interpreter", "time", 3, [row])


# The suites that use Ray are together, so that its daemons run during no other.
SUITES = [
    _table(),
    _plain(),
    _send(),
    _scaling(),
    _residency(),
    _import(),
    _sizes(),
    _kinds(),
    _latency(),
    _memory(),
]
