"""Starts the processes of a trial, and reads how much memory is in use."""

import importlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType

from .cases import KIB

FORK = multiprocessing.get_context("fork")


def import_torchshare() -> ModuleType:
    """Imports torchshare, and refuses to measure it without its heap."""
    torchshare = importlib.import_module("torchshare")
    if torchshare.stats().transport != "heap":
        raise RuntimeError("torchshare has no heap here: `python -m torchshare doctor` says why")
    return torchshare


def start(function: Callable[..., object], *arguments: object) -> BaseProcess:
    """Runs `function` in a forked process. If it raises, the trial ends at once and does not wait for it."""
    trial = os.getpid()

    def run() -> None:
        try:
            function(*arguments)
        except Exception:
            sys.excepthook(*sys.exc_info())
            os.kill(trial, signal.SIGKILL)

    process = FORK.Process(target=run, daemon=True)
    process.start()
    return process


def keep_to_one_core() -> None:
    """The costs of producer and consumer then add up, and the noise of waking another core is gone."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def proc_bytes(file: str, *fields: str) -> int:
    """The sum of some sizes in a file such as /proc/meminfo or /proc/self/status."""
    text = Path("/proc", file).read_text()
    return sum(int(text.split(f"\n{field}:")[1].split()[0]) for field in fields) * KIB
