"""The suite `data`: what `freeze` and sharing by name cost and save.

A frozen list is measured beside a plain list and a packed one. The packed list keeps the items' pickles in
one NumPy array, as mmengine and detectron2 do. Their loaders all run after `import torchshare`.
"""

import ctypes
import gc
import multiprocessing
import multiprocessing.forkserver
import pickle
import statistics
import time
import uuid
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader

from .cases import MIB, Case, Figures, Ratio, Settings, WrongResult
from .processes import FORK, import_torchshare, proc_bytes, start
from .timing import mean_time

READS = 10_000  # in one step of the timing
SERVERS = 4


def records(count: int) -> Iterator[dict[str, Any]]:
    for i in range(count):
        yield {"file": f"shard/{i:09d}.jpg", "label": i % 1000, "box": [i + 0.5, i + 1.5, i + 2.5, i + 3.5]}


def total_of(batch: list[dict[str, Any]]) -> int:
    return sum(item["label"] + len(item["file"]) + int(item["box"][3]) for item in batch)


class Packed:
    def __init__(self, items: Iterable[object]) -> None:
        pickles = [pickle.dumps(item, 5) for item in items]
        self.ends = numpy.cumsum([len(data) for data in pickles])
        self.data = numpy.frombuffer(b"".join(pickles), numpy.uint8)
        self.nbytes = self.ends.nbytes + self.data.nbytes

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> Any:
        first = self.ends[index - 1].item() if index else 0
        return pickle.loads(memoryview(self.data[first : self.ends[index].item()]))


def _plain_list(count: int) -> tuple[list[Any], int]:
    """The list and its size in memory."""
    before = proc_bytes("self/status", "VmRSS")
    gc.disable()  # Collections would take most of the time.
    items = list(records(count))
    gc.freeze()
    gc.enable()
    return items, proc_bytes("self/status", "VmRSS") - before


def _freeze(count: int) -> tuple[Any, Figures]:
    """Freezes an iterator. The peak of memory counts shared pages and private ones."""
    torchshare = import_torchshare()
    torchshare.freeze(records(10))  # This loads the code.
    before, began = proc_bytes("self/status", "VmRSS"), time.process_time()
    data = torchshare.freeze(records(count))
    return data, {
        "freeze_seconds": (time.process_time() - began) / count,
        "peak_bytes": proc_bytes("self/status", "VmHWM") - before,
        "size_bytes": torchshare.stats().used_bytes,
    }


def _private_bytes(process: int | str | None) -> int:
    return proc_bytes(f"{process}/smaps_rollup", "Private_Clean", "Private_Dirty")


def _growth_in_an_epoch(data: Any) -> int:
    """How much the private memory of a forked worker grows in a shuffled epoch."""
    starts = FORK.RawArray("q", 2)

    def note_start(worker: int) -> None:
        starts[worker] = _private_bytes("self")

    options = {"collate_fn": total_of, "worker_init_fn": note_start, "persistent_workers": True}
    loader, numbers = DataLoader(data, 1000, shuffle=True, num_workers=2, **options), numpy.arange(len(data))
    if sum(loader) != (numbers % 1000 + 19 + numbers + 3).sum():
        raise WrongResult("the loader has read wrong items")
    return max(_private_bytes(worker.pid) for worker in multiprocessing.active_children()) - min(starts)


def _read_time(data: Any, seconds: float) -> float:
    rng = numpy.random.default_rng(0)

    def read() -> None:
        for index in rng.integers(len(data), size=READS).tolist():
            data[index]

    return mean_time(read, seconds) / READS


def _first_batch_times(data: Any, few: Any, seconds: float) -> Figures:
    """The time until a loader with one worker gives its first batch under forkserver, for both data sets."""

    def first_batch(items: Any) -> float:
        began = time.perf_counter()
        loader = DataLoader(
            items, 100, num_workers=1, collate_fn=total_of, multiprocessing_context="forkserver"
        )
        next(batches := iter(loader))
        elapsed = time.perf_counter() - began
        del batches  # Stopping the worker is outside the timing.
        return elapsed

    first_batch(few)  # This waits for the fork server.
    pairs, end = [], time.perf_counter() + seconds
    while not pairs or time.perf_counter() < end:
        pairs.append((first_batch(data), first_batch(few)))
    of_all, of_few = map(statistics.median, zip(*pairs, strict=True))
    return {"start_seconds": of_all, "few_start_seconds": of_few}


def under_a_loader(data: Any, few: Any, size: float, seconds: float) -> Figures:
    """`few` is a data set of the same kind as `data`, with 100 items."""
    import_torchshare()
    # The fork server imports torch during the epoch. If each worker did so, that would hide all the rest.
    multiprocessing.set_forkserver_preload(["torchshare", __name__])
    multiprocessing.forkserver.ensure_running()
    return {
        "growth_bytes": _growth_in_an_epoch(data),
        "size_bytes": size,
        **_first_batch_times(data, few, seconds),
        "read_seconds": _read_time(data, seconds),
    }


def frozen_list(count: int, plain_size: int, seconds: float) -> Figures:
    data, figures = _freeze(count)
    few = import_torchshare().freeze(records(100))
    return under_a_loader(data, few, figures["size_bytes"], seconds) | figures | {"plain_bytes": plain_size}


def servers(name: str | None, mib: int) -> Figures:
    """The memory of workers that each get a model and use it. Each imports torchshare by itself."""
    reports, all_there = FORK.SimpleQueue(), FORK.Barrier(SERVERS)

    def load() -> torch.nn.Module:
        return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(mib // 4)))

    def serve() -> None:
        torchshare = import_torchshare()
        before = proc_bytes("self/status", "RssAnon")
        model = torchshare.per_host(load, name=name) if name else load()
        with torch.inference_mode():
            model(torch.ones(1, 1024))
        all_there.wait()
        reports.put(proc_bytes("self/status", "RssAnon") - before + torchshare.stats().resident_bytes)
        all_there.wait()

    for _ in range(SERVERS):
        start(serve)
    return {"total_bytes": sum(reports.get() for _ in range(SERVERS)), "model_bytes": mib * MIB}


def cases(settings: Settings) -> list[Case]:
    count, mib = (2000, 8) if settings.quick else (2_000_000, 200)
    seconds, (plain, plain_size) = settings.seconds, _plain_list(count)
    packed = Packed(plain)
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory that is still resident would hide part of a trial's peak.
    unfrozen = {
        "list": partial(under_a_loader, plain, plain[:100], plain_size, seconds),
        "packed": partial(under_a_loader, packed, Packed(plain[:100]), packed.nbytes, seconds),
    }
    lists = {
        "frozen": partial(frozen_list, count, plain_size, seconds),
        "a tenth": lambda: _freeze(count // 10)[1],
        "packed": lambda: {"read_seconds": _read_time(packed, seconds)},
    }
    models = {
        "each loads it": partial(servers, None, mib),
        "by name": lambda: servers(uuid.uuid4().hex, mib),
    }

    def frozen(title: str, figure: str, under: str, under_figure: str, at_most: float) -> Ratio:
        return Ratio(title, ["frozen"], under, figure, under_figure, at_most=at_most)

    def copies(title: str, peer: str, at_most: float | None = None) -> Ratio:
        return Ratio(title, [peer], peer, "total_bytes", "model_bytes", at_most=at_most)

    return [
        # These take half a minute, and no ratio rests on them.
        Case("unfrozen", f"{count:,} dicts", unfrozen, once=True),
        Case(
            "frozen",
            f"{count:,} frozen dicts",
            lists,
            [
                frozen(
                    "a worker's growth, over the list's size", "growth_bytes", "frozen", "plain_bytes", 0.02
                ),
                frozen(
                    "first batch, over that of 100 items", "start_seconds", "frozen", "few_start_seconds", 1.2
                ),
                frozen("reading an item, over the packed list", "read_seconds", "packed", "", 1),
                frozen(
                    "peak while freezing, over the frozen size", "peak_bytes", "frozen", "size_bytes", 1.3
                ),
                frozen(
                    "freezing an item, over that in a tenth as many", "freeze_seconds", "a tenth", "", 1.2
                ),
            ],
        ),
        Case(
            "servers",
            f"{SERVERS} servers, a model of {mib} MiB",
            models,
            [copies("copies if each loads it", "each loads it"), copies("copies by name", "by name", 1.2)],
        ),
    ]
