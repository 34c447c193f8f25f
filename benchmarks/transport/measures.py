"""Timed trials. Each returns its samples in seconds."""

import ctypes
import math
from collections.abc import Callable
from contextlib import closing
from time import perf_counter

import torch

from .links import Child, Link, open_channel, open_link
from .payloads import payload_of
from .trial import DEPTH, Trial, WrongMessage

WARM_UP_SHARE = 0.3
SETTLED = 0.75  # of the previous burst's cost
FULL_PIPELINE = DEPTH + 2  # the queue's messages, the producer's and the consumer's


def _time(link: Link, count: int) -> float:
    start = perf_counter()
    link.run(count)
    return perf_counter() - start


def burst(link: Link, seconds: float, estimate: float = math.inf) -> float:
    """The cost of a message in a burst of about `seconds`. One that ends much sooner is run again, longer."""
    while True:
        count = max(FULL_PIPELINE, math.ceil(seconds / estimate))
        elapsed = _time(link, count)
        estimate = elapsed / count
        if elapsed > seconds / 2:
            return estimate


def warm_up(link: Link, seconds: float) -> float:
    """Run bursts until their cost stops falling, and return that cost."""
    previous, cost = math.inf, burst(link, seconds)
    while cost < previous * SETTLED:
        previous, cost = cost, burst(link, seconds, cost)
    return cost


def throughput(trial: Trial) -> list[float]:
    """The cost of a message in one burst, timed from the order to the producers until the last check."""
    live = [torch.zeros(64).share_memory_() for _ in range(trial.live_tensors)]
    idle = [Child(print) for _ in range(trial.idle_processes)]
    with closing(open_link(trial)) as link:
        link.run(trial.producers)  # a producer's first send starts threads and servers
        cost = burst(link, trial.seconds, warm_up(link, trial.seconds * WARM_UP_SHARE))
    for child in idle:
        child.stop()
    del live
    return [cost]


def _repeat(sample: Callable[[], float], seconds: float) -> list[float]:
    def for_at_least(duration: float, count: int) -> list[float]:
        end = perf_counter() + duration
        samples: list[float] = []
        while len(samples) < count or perf_counter() < end:
            samples.append(sample())
        return samples

    sample()
    for_at_least(seconds * WARM_UP_SHARE, 0)
    return for_at_least(seconds, 2)


def latency(trial: Trial) -> list[float]:
    """Round trips over two queues, one at a time. Each makes, sends and checks two messages."""
    with closing(open_link(trial)) as link:
        return _repeat(lambda: _time(link, 1), trial.seconds)


def send_cost(trial: Trial) -> list[float]:
    """`Connection.send` of a tensor that is already made, which copies it and frees its first buffer.

    The receiver checks and drops each tensor before the next is made, outside the timing.
    """
    if trial.peer == "memcpy":
        return _copy_and_free(trial)
    payload = payload_of(trial.message)
    send, receive = open_channel("Pipe")
    confirm, confirmed = open_channel("Pipe")
    receiver = Child(lambda _: confirm(payload.read(receive())))
    stamps = iter(range(1 << 24))

    def sample() -> float:
        tensor = payload.make(stamp := next(stamps))
        start = perf_counter()
        send(tensor)
        elapsed = perf_counter() - start
        del tensor
        receiver.order(True)
        if confirmed() != stamp:
            raise WrongMessage(f"message {stamp} arrived as another")
        return elapsed

    samples = _repeat(sample, trial.seconds)
    receiver.stop()
    return samples


def _copy_and_free(trial: Trial) -> list[float]:
    payload = payload_of(trial.message)
    target = payload.make(0)

    def sample() -> float:
        source = payload.make(1)
        start = perf_counter()
        ctypes.memmove(target.data_ptr(), source.data_ptr(), payload.nbytes)
        del source
        return perf_counter() - start

    return _repeat(sample, trial.seconds)
