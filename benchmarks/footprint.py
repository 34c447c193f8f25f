"""The memory that some processes take together, whatever else runs on the machine.

Private memory is the sum of their PSS, which counts an inherited page once. PSS misses the shared pages that
nobody has mapped, such as those of unread messages and of freed blocks. So shared memory is instead the size
of the nameless shared-memory files that they have open.
"""

import functools
import os
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

from .cases import MIB
from .processes import proc_bytes

POLL_SECONDS, LONGEST_GAP_SECONDS = 0.01, 0.1

_GONE = FileNotFoundError, ProcessLookupError


def peak_of(process: BaseProcess) -> int:
    """Starts a program and waits for it. Returns the most memory that it added to this process's.

    A reading takes tens of milliseconds. So it is taken when the whole machine's count, which is quick to
    read, reaches a new height. In case other programs move that count, it is also taken at regular times.
    """
    around, height, due = forked_from(), 0, 0.0
    most = before = memory_of(around)
    process.start()
    while process.join(POLL_SECONDS) or process.is_alive():
        level = proc_bytes("meminfo", "AnonPages", "Shmem")
        if level > height + MIB or time.perf_counter() > due:
            with stopped(process.pid) as pids:
                most = max(most, memory_of(around + pids))
            height, due = max(height, level), time.perf_counter() + LONGEST_GAP_SECONDS
    return most - before


def memory_of(pids: Iterable[int]) -> int:
    """The processes must not run meanwhile, and must include all that share private pages with them."""
    private, files = 0, {}
    for pid in pids:
        private += proc_bytes(f"{pid}/smaps_rollup", "Pss_Anon")
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(*_GONE):  # The listing's own descriptor is closed by now.
                status = os.stat(f"/proc/{pid}/fd/{descriptor}")
                if status.st_dev in _shared_memory_devices() and status.st_nlink == 0:
                    files[status.st_dev, status.st_ino] = status.st_blocks * 512
    return private + sum(files.values())


@functools.cache
def _shared_memory_devices() -> tuple[int, int]:
    with open(os.memfd_create("probe"), "rb") as file:
        return os.fstat(file.fileno()).st_dev, os.stat("/dev/shm").st_dev


def forked_from() -> list[int]:
    """This process, and those of which it is a fork. They all have one command line."""
    pids, command = [os.getpid()], Path("/proc/self/cmdline").read_bytes()
    while True:
        parent = int(_status(pids[-1])[1])
        if parent == 0 or Path(f"/proc/{parent}/cmdline").read_bytes() != command:
            return pids
        pids.append(parent)


@contextmanager
def stopped(root: int) -> Iterator[list[int]]:
    """Stops a process and all its descendants for a while, and gives their pids.

    A parent is stopped before its children are listed, so it can neither start nor reap one meanwhile.
    """
    pids, waiting = [], [root]
    try:
        while waiting:
            if _stop(pid := waiting.pop()):
                pids.append(pid)
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    with suppress(*_GONE):
                        waiting += map(int, (thread / "children").read_text().split())
        yield pids
    finally:
        for pid in reversed(pids):
            os.kill(pid, signal.SIGCONT)


def _stop(pid: int) -> bool:
    """Returns False if the process has ended instead."""
    with suppress(*_GONE):
        os.kill(pid, signal.SIGSTOP)
        while (state := _status(pid)[0]) not in "TZX":
            time.sleep(0.0001)
        return state == "T"
    return False


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat that follow the name: the state, the parent, and so on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
