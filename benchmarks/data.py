"""What `freeze` and sharing by name cost and save, beside a plain list and a packed one.

    python -m benchmarks.data [--items 2000000] [--model-mib 200] [--servers 4] [--rounds 5] [--only NAME,...]

The packed list keeps the items' pickles in one NumPy array, as mmengine and detectron2 do. Each trial runs in
a process of its own. Times are given as the median of the rounds' ratios, with their range.
"""

import argparse
import functools
import json
import multiprocessing
import os
import pickle
import random
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import psutil
import torch
from torch.utils.data import DataLoader

import torchshare

MIB = 1 << 20
READS = 100_000


def records(count: int) -> Iterator[dict[str, Any]]:
    for i in range(count):
        yield {"file": f"shard/{i:09d}.jpg", "label": i % 1000, "box": [i + 0.5, i + 1.5, i + 2.5, i + 3.5]}


class Packed:
    def __init__(self, items: Iterable[object]) -> None:
        pickles = [pickle.dumps(item, 5) for item in items]
        self.ends = numpy.cumsum([len(data) for data in pickles])
        self.data = numpy.frombuffer(b"".join(pickles), numpy.uint8)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, index: int) -> Any:
        start = self.ends[index - 1].item() if index else 0
        return pickle.loads(memoryview(self.data[start : self.ends[index].item()]))


KINDS: dict[str, Callable[[Any], Any]] = {"list": list, "packed": Packed, "frozen": torchshare.freeze}


def total_of(batch: list[dict[str, Any]]) -> int:
    return sum(item["label"] + len(item["file"]) + int(sum(item["box"])) for item in batch)


def in_a_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(function, *arguments).result()


def status(field: str) -> int:
    """A size from /proc/self/status, in bytes."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) << 10


def spread(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def judge(what: str, value: float, limit: float) -> None:
    print(f"  target: {what} is at most {limit}: {value:.3f}, {'met' if value <= limit else 'MISSED'}")


def note_start(starts: torch.Tensor, worker: int) -> None:
    starts[worker] = psutil.Process().memory_full_info().uss


def epoch(kind: str, count: int) -> tuple[int, int]:
    """The size of the data, and how much the private memory of a forked worker grows in an epoch."""
    before = status("VmRSS")
    data = KINDS[kind](records(count))
    size, starts = status("VmRSS") - before, torchshare.empty(2, dtype=torch.int64)
    loader = DataLoader(
        data,
        batch_size=1000,
        shuffle=True,
        num_workers=2,
        collate_fn=total_of,
        persistent_workers=True,
        worker_init_fn=functools.partial(note_start, starts),
        multiprocessing_context="fork",
    )
    if sum(loader) != sum(i % 1000 + 19 + 4 * i + 8 for i in range(count)):
        raise RuntimeError(f"the loader has read wrong items from the {kind} data")
    ends = [psutil.Process(child.pid).memory_full_info().uss for child in multiprocessing.active_children()]
    return size, max(ends) - int(starts.min())


def memory(options: argparse.Namespace) -> None:
    """A forked worker's private memory after a shuffled epoch"""
    results = {kind: in_a_process(epoch, kind, options.items) for kind in KINDS}
    plain = results["list"][0]
    for kind, (_, growth) in results.items():
        print(f"  {kind}: +{growth / MIB:.1f} MiB, {growth / plain:.1%} of the list's {plain / MIB:.0f} MiB")
    judge("growth over the list's size", results["frozen"][1] / plain, 0.02)


def first_batches(count: int, rounds: int) -> dict[str, list[tuple[float, float]]]:
    def seconds(data: Any) -> float:
        start = time.perf_counter()
        batches = iter(
            DataLoader(data, 100, num_workers=2, collate_fn=total_of, multiprocessing_context=context)
        )
        next(batches)
        return time.perf_counter() - start

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchshare", "psutil"])  # or importing torch would hide all the rest
    seconds(list(records(100)))  # starts the server
    times = {}
    for kind, make in KINDS.items():
        small, large = make(records(100)), make(records(count))
        times[kind] = [(seconds(small), seconds(large)) for _ in range(rounds)]
    return times


def start(options: argparse.Namespace) -> None:
    """The time to the first batch under forkserver, over that for 100 items"""
    for kind, times in in_a_process(first_batches, options.items, options.rounds).items():
        ratios = [large / small for small, large in times]
        print(f"  {kind}: {spread(ratios)}, {statistics.median(large for _, large in times):.3f} s")
    judge("the frozen ratio", statistics.median(ratios), 1.2)


def read_times(count: int, rounds: int) -> dict[str, list[float]]:
    kinds = {kind: make(records(count)) for kind, make in KINDS.items()}
    times: dict[str, list[float]] = {kind: [] for kind in kinds}
    for seed in range(rounds):
        indices = random.Random(seed).choices(range(count), k=min(count, READS))
        for kind, data in kinds.items():
            began = time.process_time()
            for index in indices:
                data[index]
            times[kind].append((time.process_time() - began) / len(indices))
    return times


def read(options: argparse.Namespace) -> None:
    """The CPU time to read an item at random, over the packed list's"""
    times = in_a_process(read_times, options.items, options.rounds)
    for kind, own in times.items():
        ratios = [mine / packed for mine, packed in zip(own, times["packed"], strict=True)]
        print(f"  {kind}: {spread(ratios)}, {statistics.median(own) * 1e6:.2f} us")
    judge("the frozen ratio", statistics.median(ratios), 1.0)


def freezing(count: int) -> tuple[float, int, int]:
    """The CPU time, the peak of memory and the frozen size. The peak counts shared and private pages."""
    torchshare.freeze(records(10))  # loads the code
    torchshare.trim()
    before, used, began = status("VmRSS"), torchshare.stats().used_bytes, time.process_time()
    frozen = torchshare.freeze(records(count))
    seconds = time.process_time() - began
    assert len(frozen) == count
    return seconds, status("VmHWM") - before, torchshare.stats().used_bytes - used


def build(options: argparse.Namespace) -> None:
    """Freezing an iterator"""
    tenth = options.items // 10
    runs = [
        (in_a_process(freezing, tenth), in_a_process(freezing, 10 * tenth)) for _ in range(options.rounds)
    ]
    peaks = [peak / size for _, (_, peak, size) in runs]
    ratios = [large[0] / (10 * small[0]) for small, large in runs]
    seconds = statistics.median(large[0] for _, large in runs)
    print(
        f"  frozen: {runs[0][1][2] / MIB:.0f} MiB in {seconds:.2f} s of CPU, with a peak of {spread(peaks)}"
    )
    print(f"  the time for each item, over that for a tenth as many: {spread(ratios)}")
    judge("the peak over the frozen size", max(peaks), 1.3)
    judge("the time ratio", statistics.median(ratios), 1.2)


def server_worker(name: str, mib: int) -> None:
    """Gets the model, by name if there is one, and uses it. Reports its memory when it is asked."""

    def load() -> torch.nn.Module:
        return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(mib // 4)))

    before = status("RssAnon")
    model = torchshare.per_host(load, name=name) if name else load()
    with torch.inference_mode():
        model(torch.ones(1, 1024))
    print("ready", flush=True)
    sys.stdin.readline()
    print(json.dumps([status("RssAnon") - before, torchshare.stats().resident_bytes]), flush=True)
    sys.stdin.read()


def server_memory(name: str, mib: int, count: int) -> tuple[int, int]:
    """What the workers have gained in private memory, and what their heaps hold."""
    command = [sys.executable, "-c", f"import benchmarks.data as b; b.server_worker({name!r}, {mib})"]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    workers: list[Any] = [subprocess.Popen(command, env=env, **pipes) for _ in range(count)]
    try:
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            print(file=worker.stdin, flush=True)
        private, heaps = zip(*(json.loads(worker.stdout.readline()) for worker in workers), strict=True)
        return sum(private), sum(heaps)
    finally:
        for worker in workers:
            worker.communicate()


def server(options: argparse.Namespace) -> None:
    """Server workers that were started separately, and each use the same model"""
    for title, name in ("each loads it", ""), ("by name", uuid.uuid4().hex):
        private, heaps = server_memory(name, options.model_mib, options.servers)
        copies = (private + heaps) / (options.model_mib * MIB)
        print(
            f"  {title}: {private / MIB:.0f} MiB private, {heaps / MIB:.0f} MiB in heaps, {copies:.2f} copies"
        )
    judge("the number of copies", copies, 1.2)


SUITES = {suite.__name__: suite for suite in (memory, start, read, build, server)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.data", description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=2_000_000)
    parser.add_argument("--model-mib", type=int, default=200, help="a multiple of 4")
    parser.add_argument("--servers", type=int, default=4, help="how many workers use the model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default=",".join(SUITES), help="some of %(default)s")
    options = parser.parse_args()
    names = options.only.split(",")
    if unknown := set(names) - SUITES.keys():
        parser.error(f"there is no suite {unknown.pop()!r}")
    if torchshare.stats().transport != "heap":
        parser.error("this benchmark needs the heap: see `python -m torchshare doctor`")
    torch.set_num_threads(1)
    print(f"{options.items:,} items, and {options.servers} server workers with {options.model_mib} MiB")
    for name in names:
        print(f"## {name}: {SUITES[name].__doc__}", flush=True)
        SUITES[name](options)


if __name__ == "__main__":
    main()
