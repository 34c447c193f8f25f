"""Starting the processes of a soak, and noticing that one fails or hangs."""

import contextlib
import mmap
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Collection, Iterable
from multiprocessing.process import BaseProcess

import torchshare

from .namespaces import own_pid_namespace

FORK = multiprocessing.get_context("fork")
PATIENCE_S = 60


class Failure(Exception):
    pass


def shared_numbers(count: int) -> memoryview:
    return memoryview(mmap.mmap(-1, 8 * count)).cast("q")


def start(
    name: str, job: Callable[[random.Random], None], rng: random.Random, namespaces: float
) -> BaseProcess:
    """`job` gets random numbers of its own. `namespaces` is its chance to get a PID namespace of its own."""

    def run(seed: float) -> None:
        os.nice(10)  # or else the busy processes slow down the one that kills and replaces them
        job(random.Random(seed))

    process = FORK.Process(target=run, args=(rng.random(),), name=name, daemon=True)
    with own_pid_namespace() if rng.random() < namespaces else contextlib.nullcontext():
        process.start()
    return process


def join(process: BaseProcess, allowed: Collection[int]) -> int:
    """Wait for a process to end with one of the allowed statuses, and return its status."""
    process.join(PATIENCE_S)
    if (status := process.exitcode) is None:
        raise Failure(f"a {process.name} hangs")
    if status not in allowed:
        raise Failure(f"a {process.name} ended with status {status}")
    process.close()
    return status


def wait_for_the_dead() -> None:
    """The kernel may free a dead process's lock a moment after its exit."""
    deadline = time.monotonic() + 10
    living = 1 + len(multiprocessing.active_children())
    while torchshare.stats().members > living and time.monotonic() < deadline:
        time.sleep(0.01)


class Watchdog:
    def __init__(self) -> None:
        self._messages, self._since = 0, time.monotonic()

    def check(self, processes: Iterable[BaseProcess], messages: int) -> None:
        """Fail if one of the processes has ended, or the count of their messages has long stood still."""
        for process in processes:
            if process.exitcode is not None:
                raise Failure(f"a {process.name} ended by itself, with status {process.exitcode}")
        if messages > self._messages:
            self._messages, self._since = messages, time.monotonic()
        elif time.monotonic() > self._since + PATIENCE_S:
            raise Failure(f"no message has arrived for {PATIENCE_S} s")
