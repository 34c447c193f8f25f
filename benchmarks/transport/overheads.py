"""The suite `overheads`: one large send, and the places where the import could cost something."""

import ctypes
import itertools
import os
import random
import signal
import statistics
import subprocess
import sys
from contextlib import suppress
from functools import cache, partial

import torch

from ..cases import KIB, MIB, Case, Figures, Ratio, Settings
from ..processes import FORK, import_torchshare, keep_to_one_core, start
from ..timing import samples, time_of
from .payloads import Dense, NoTensor, Objects, Payload
from .peers import as_it_is
from .traffic import expect, stream, stream_over

# The heap should hold at most this many times the bytes of the live tensors, and `max_idle_bytes` more.
LIVE_FACTOR = 1.3
# For each phase: the largest size as a power of two, and how many MiB the consumer keeps. They change from
# phase to phase, so that the blocks that one phase frees fit the next one badly.
PHASES = [(23, 512), (14, 16), (20, 256), (23, 32), (17, 64), (22, 256), (12, 4), (21, 128)]


def large_send(peer: str, payload: Dense, seconds: float) -> Figures:
    """The time of `Connection.send` for a tensor that is already made.

    The receiver checks and drops each tensor before the next is made. That is outside the timing.
    """
    if peer != "stock":
        import_torchshare().configure(max_idle_bytes=0 if peer == "cold" else None)
    (ours, theirs), stamps = FORK.Pipe(), itertools.count()

    def receive() -> None:
        while True:
            theirs.send(payload.read(theirs.recv()))

    def send() -> float:
        tensor = payload.make(stamp := next(stamps))
        elapsed = time_of(partial(ours.send, tensor))
        del tensor
        expect(ours.recv(), stamp)
        return elapsed

    start(receive)
    return {"seconds": statistics.median(samples(send, seconds))}


def copy_and_free(payload: Dense, seconds: float) -> Figures:
    """The least that a send must do: copy the tensor, and free its first buffer."""
    target = payload.make(0)

    def copy() -> float:
        sources = [payload.make(1)]
        copying = time_of(lambda: ctypes.memmove(target.data_ptr(), sources[0].data_ptr(), target.nbytes))
        return copying + time_of(sources.clear)

    return {"seconds": statistics.median(samples(copy, seconds))}


def plain_stream(peer: str, payload: Payload, over_a_pipe: bool, seconds: float) -> Figures:
    keep_to_one_core()
    if not over_a_pipe:
        return stream(peer, payload, seconds)
    if peer == "torchshare":
        import_torchshare()
    reader, writer = FORK.Pipe(duplex=False)
    return stream_over(as_it_is(payload, writer.send, reader.recv), payload, seconds)


def crowded_stream(tensors: int, processes: int, seconds: float) -> Figures:
    torchshare = import_torchshare()
    for _ in range(processes):
        start(signal.pause)
    live = [torchshare.empty(64) for _ in range(tensors)]
    keep_to_one_core()
    return stream("torchshare", Dense(4 * KIB), seconds) | {"live_tensors": len(live)}


def residency(messages_a_phase: int) -> Figures:
    """The heap's resident memory and its bound, at the moment when it comes closest to that bound.

    The consumer keeps what it gets, and drops tensors at random to stay within the phase's budget. It asks
    for one tensor at a time, so that it knows the live bytes exactly.
    """
    torchshare, rng, idle_bytes = import_torchshare(), random.Random(0), 16 * MIB
    torchshare.configure(max_idle_bytes=idle_bytes)
    ours, theirs = FORK.Pipe()

    def produce() -> None:
        for nbytes in iter(theirs.recv, None):
            theirs.send(Dense(nbytes).make(nbytes))

    def check(tensor: torch.Tensor) -> int:
        expect(Dense(tensor.nbytes).read(tensor), tensor.nbytes)
        return tensor.nbytes

    start(produce)
    kept, live, moments = [], 0, []
    for largest, budget in PHASES:
        for _ in range(messages_a_phase):
            ours.send(int(2 ** rng.uniform(6, largest)) // 4 * 4)
            kept.append(ours.recv())
            live += kept[-1].nbytes
            moments.append((_resident_bytes(), LIVE_FACTOR * live + idle_bytes))
            while live > budget * MIB:
                live -= check(kept.pop(rng.randrange(len(kept))))
    expect(sum(map(check, kept)), live)
    resident, bound = max(moments, key=lambda moment: moment[0] / moment[1])
    return {"resident_bytes": resident, "bound_bytes": bound}


@cache
def _heap_descriptor() -> int:
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("/memfd:torchshare-"):
                return int(name)
    raise RuntimeError("this process has not opened a heap")


def _resident_bytes() -> int:
    """Asks the kernel, because `stats()` may tidy the heap and so change what is measured."""
    return os.fstat(_heap_descriptor()).st_blocks * 512


_IMPORT = """
import time, torch
from benchmarks.processes import proc_bytes
before, began = proc_bytes("self/status", "RssAnon"), time.perf_counter()
import torchshare
print(time.perf_counter() - began, proc_bytes("self/status", "RssAnon") - before)
"""


def import_cost() -> Figures:
    """This needs a new interpreter. In a fork, the import would also pay for copying inherited pages."""
    seconds, size = map(float, subprocess.check_output([sys.executable, "-c", _IMPORT]).split())
    return {"seconds": seconds, "private_bytes": size}


def cases(settings: Settings) -> list[Case]:
    seconds, shrink = settings.seconds, 50 if settings.quick else 1
    large = Dense(32 * MIB // shrink)
    sends = {peer: partial(large_send, peer, large, seconds) for peer in ("warm", "cold", "stock")}

    def plain(name: str, title: str, payload: Payload, over_a_pipe: bool) -> Case:
        peers = ("torchshare", "stock")
        trials = {peer: partial(plain_stream, peer, payload, over_a_pipe, seconds) for peer in peers}
        return Case(name, title, trials, [Ratio("speed against stock", ["stock"], peers[0], at_least=0.9)])

    return [
        Case(
            "large-send",
            "One send of 32 MiB",
            sends | {"memcpy": partial(copy_and_free, large, seconds)},
            [Ratio("time for a warm block, over a `memcpy` and a `free`", ["warm"], "memcpy", at_most=1.3)],
        ),
        plain("pipe", "A small dict through a `Pipe`", NoTensor(), over_a_pipe=True),
        plain("objects", "20 dataclasses through a `Queue`", Objects(), over_a_pipe=False),
        Case(
            "crowded",
            "A heap with 100,000 tensors and 40 idle processes",
            {
                "few": partial(crowded_stream, 10_000 // shrink, 4, seconds),
                "many": partial(crowded_stream, 100_000 // shrink, 40, seconds),
            },
            [Ratio("time for a message, over that with a tenth of each", ["many"], "few", at_most=1.25)],
        ),
        Case(
            "residency",
            "Mixed sizes from 64 B to 8 MiB",
            {"torchshare": partial(residency, 400 // shrink)},
            [
                Ratio(
                    "peak of the heap, over 1.3 times the live bytes plus `max_idle_bytes`",
                    ["torchshare"],
                    "torchshare",
                    "resident_bytes",
                    "bound_bytes",
                    at_most=1,
                )
            ],
        ),
        Case(
            "import",
            "`import torchshare` after `import torch`",
            {"torchshare": import_cost},
        ),
    ]
