"""Trials that measure memory, as the kernel counts it."""

import os
import random
import re
import threading
from contextlib import closing, suppress
from pathlib import Path

import torch

from .links import Child, Link, open_channel, open_link
from .measures import burst
from .payloads import Dense
from .trial import KIB, MIB, Trial, WrongMessage

SAMPLE_SECONDS = 0.002
LIVE_FACTOR = 1.3
MIXED_MESSAGES_A_SECOND = 150_000  # of `Trial.seconds`: this run is long beside the timed ones


def _counter(path: str, name: str) -> int:
    with suppress(FileNotFoundError, ProcessLookupError):
        if match := re.search(rf"^{name}:\s+(\d+) kB", Path(path).read_text(), re.MULTILINE):
            return int(match[1]) * KIB
    return 0


class Footprint:
    """What a link has taken since now: its processes' private memory, and the machine's shared memory.

    A message in flight is mapped by nobody, so only the machine's count sees it. Other programs that
    use shared memory at the same time disturb this.
    """

    def __init__(self, link: Link) -> None:
        self.link = link
        self.shared = _counter("/proc/meminfo", "Shmem")
        self.private = {pid: self._private(pid) for pid in link.pids()}

    @staticmethod
    def _private(pid: int) -> int:
        return _counter(f"/proc/{pid}/status", "RssAnon")

    def growth(self) -> int:
        forked = self.private[os.getpid()]  # where a DataLoader's workers start from
        private = sum(self._private(pid) - self.private.get(pid, forked) for pid in self.link.pids())
        return private + _counter("/proc/meminfo", "Shmem") - self.shared


def peak_memory(trial: Trial) -> list[float]:
    """The largest footprint, in bytes, that a sampling thread sees while messages stream."""
    with closing(open_link(trial)) as link:
        footprint, samples, done = Footprint(link), [0], threading.Event()

        def watch() -> None:
            while not done.wait(SAMPLE_SECONDS):
                samples.append(footprint.growth())

        link.run(1)  # a DataLoader forks here, before there is a second thread
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        burst(link, trial.seconds)
        done.set()
        watcher.join()
    return [max(samples)]


def heap_descriptor() -> int:
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("/memfd:torchshare-"):
                return int(name)
    raise RuntimeError("this process has no heap: `python -m torchshare doctor` says why")


def _mixed_sizes(count: int, rng: random.Random) -> list[tuple[int, int]]:
    """Sizes from 64 B to 8 MiB, each with a budget of live bytes.

    Phases change the largest size and the budget, so that what one frees fits the next badly.
    """
    phases = [(23, 512), (14, 16), (20, 256), (23, 32), (17, 64), (22, 512), (12, 4), (21, 128)]
    return [
        (int(2 ** rng.uniform(6, largest)) // 4 * 4, budget * MIB)
        for largest, budget in phases
        for _ in range(count // len(phases))
    ]


def residency(trial: Trial) -> list[float]:
    """The heap's resident bytes as a share of 1.3 x live bytes + the idle cap, at the worst moment.

    The consumer keeps what it gets and drops tensors at random to stay in budget. It asks for one at a
    time, so that it knows the live bytes exactly.
    """
    assert trial.max_idle_bytes is not None
    heap, rng = heap_descriptor(), random.Random(0)
    send, receive = open_channel("Pipe")
    producer = Child(lambda nbytes: send(Dense(nbytes).make(nbytes)))
    kept, live, worst = [], 0, 0.0
    for nbytes, budget in _mixed_sizes(round(MIXED_MESSAGES_A_SECOND * trial.seconds), rng):
        producer.order(nbytes)
        kept.append(receive())
        live += nbytes
        worst = max(worst, os.fstat(heap).st_blocks * 512 / (LIVE_FACTOR * live + trial.max_idle_bytes))
        while live > budget:
            live -= _check_size(kept.pop(rng.randrange(len(kept))))
    producer.stop()
    for tensor in kept:
        _check_size(tensor)
    return [worst]


def _check_size(tensor: torch.Tensor) -> int:
    if Dense(tensor.nbytes).read(tensor) != tensor.nbytes:
        raise WrongMessage(f"a kept tensor of {tensor.nbytes} bytes changed")
    return tensor.nbytes
