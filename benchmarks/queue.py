"""The suite `queue`: several producers or consumers on one queue, batches, and a queue that is idle.

`python -m benchmarks.queue` runs it, with the round trip of the suite `latency`.
"""

import itertools
import queue
import runpy
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from .cases import KIB, MIB, Case, Figures, Ratio, Settings, WrongResult
from .processes import FORK, import_torchshare, start
from .timing import WARM_UP_SHARE
from .transport.payloads import Dense, NoTensor, Payload
from .transport.peers import CHANNELS, DEPTH, installed
from .transport.traffic import consume

OURS = "torchshare.Queue"
CROWDS = {"four-to-one": (4, 1), "one-to-four": (1, 4), "eight-to-eight": (8, 8)}
BATCH = 64  # messages in one call of `put_many` or `get_many`
LAST_STAMP = 1 << 24  # It tells a consumer to stop. No trial gets so far, and a float holds it exactly.
IDLE_QUEUES = 10_000


def crowd(peer: str, payload: Payload, producers: int, consumers: int, seconds: float) -> Figures:
    """The time for each message. The two sides' sums of stamps differ if one is lost or repeated."""
    channel, stopping = CHANNELS[peer](payload), FORK.RawValue("b")
    sent, received = FORK.RawArray("q", producers), FORK.RawArray("q", consumers)
    counts = FORK.RawArray("q", consumers)

    def produce(rank: int) -> None:
        for stamp in itertools.count(rank + 1, producers):
            if stopping.value:
                return
            channel.put(stamp)
            sent[rank] += stamp

    def receive(rank: int) -> None:
        while (stamp := payload.read(channel.get())) != LAST_STAMP:
            received[rank] += stamp
            counts[rank] += 1

    def time_for_each(duration: float) -> float:
        began, before = time.perf_counter(), sum(counts)
        time.sleep(duration)
        while sum(counts) == before:
            time.sleep(0.001)
        return (time.perf_counter() - began) / (sum(counts) - before)

    senders = [start(produce, rank) for rank in range(producers)]
    receivers = [start(receive, rank) for rank in range(consumers)]
    time_for_each(seconds * WARM_UP_SHARE)
    cost = time_for_each(seconds)
    stopping.value = True
    for process in senders:
        process.join()
    for _ in receivers:
        channel.put(LAST_STAMP)
    for process in receivers:
        process.join()
    if sum(sent) != sum(received):
        raise WrongResult("a message was lost or repeated")
    return {"seconds": cost}


def in_batches(peer: str, payload: Payload, seconds: float) -> Figures:
    """The time for each message, with `put_many` and `get_many`."""
    if peer == OURS:
        batches: Any = import_torchshare().Queue(DEPTH * BATCH)
        get_many = partial(batches.get_many, BATCH)
    else:
        from faster_fifo import Queue

        batches = Queue(MIB, maxsize=DEPTH * BATCH)
        get_many = partial(batches.get_many, max_messages_to_get=BATCH)

    def produce() -> None:
        for first in itertools.count(0, BATCH):
            batches.put_many([payload.make(stamp) for stamp in range(first, first + BATCH)])

    start(produce)
    return consume(itertools.chain.from_iterable(iter(get_many, None)).__next__, payload, seconds)


def idle(seconds: float) -> Figures:
    """The share of a core that a process uses in `get`, and the heap's memory for an empty, used queue."""
    torchshare = import_torchshare()
    before = torchshare.stats().resident_bytes
    queues = [torchshare.Queue() for _ in range(IDLE_QUEUES)]
    for each in queues:
        each.put(None), each.get()
    size, began = torchshare.stats().resident_bytes - before, time.process_time()
    with suppress(queue.Empty):
        queues[0].get(timeout=seconds)
    return {"core_share": (time.process_time() - began) / seconds, "queue_bytes": size / IDLE_QUEUES}


def cases(settings: Settings) -> list[Case]:
    fifo = installed(["faster-fifo"])

    def case(name: str, title: str, peers: Sequence[str], trial: Callable[..., Figures], *job: Any) -> Case:
        trials = {peer: partial(trial, peer, *job, settings.seconds) for peer in [OURS, *peers]}
        return Case(name, title, trials, [Ratio(f"against {peer}", [peer], OURS) for peer in peers])

    peers, tensor = ["torchshare", *fifo], Dense(4 * KIB)
    return [
        *(
            case(name, "{} to {}, 4 KiB".format(*sizes), peers, crowd, tensor, *sizes)
            for name, sizes in CROWDS.items()
        ),
        case("get-many", f"`put_many` and `get_many`, {BATCH} small dicts", fifo, in_batches, NoTensor()),
        Case("idle", "An idle queue", {OURS: partial(idle, 2 * settings.seconds)}),
    ]


if __name__ == "__main__":
    sys.argv[1:1] = "--only", "queue,latency"
    runpy.run_module("benchmarks", run_name="__main__")
