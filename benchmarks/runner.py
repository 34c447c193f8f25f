"""Runs a suite: forks a process for each trial, and lets the peers take turns."""

import gc
import importlib
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from .cases import Case, Figures, Settings, Trial
from .report.units import figure_text

# The name of each suite, and its module.
SUITES = {
    "programs": "programs",
    "peaks": "programs.peaks",
    "messages": "transport.messages",
    "latency": "transport.latency",
    "queue": "queue",
    "overheads": "transport.overheads",
    "rows": "rows",
    "latest": "latest",
    "data": "frozen",
    "hogwild": "training",
}
TRIAL_TIME_OUT = 60  # seconds
CHECKSUM_TOLERANCE = 1e-3  # Sums of floats depend a little on their order and on the alignment of memory.


class Failed(Exception):
    """A forked function raised, ended without a result, or took too long."""


def _answer_and_exit(function: Callable[[], Any], answers: Connection, own_group: bool) -> NoReturn:
    try:
        if own_group:
            os.setpgid(0, 0)
        answers.send((function(), ""))
    except Exception as error:
        traceback.print_exc()
        answers.send((None, f"{type(error).__name__}: {error}"))
    finally:
        os._exit(0)


def in_a_fork(function: Callable[[], Any], time_out: float | None = None, own_group: bool = False) -> Any:
    """Calls `function` in a fork. With `own_group`, every process that it started is killed afterwards."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        _answer_and_exit(function, writer, own_group)
    ended = os.pidfd_open(pid)
    try:
        ready = wait([reader, ended], time_out)
        result, error = None, "its process was killed" if ready else f"no result in {time_out} s"
        if reader.poll():
            result, error = reader.recv()
    finally:
        if own_group:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(ended)
    if error:
        raise Failed(error)
    return result


def run_trial(trial: Trial, time_out: float = TRIAL_TIME_OUT) -> Figures:
    """Runs a trial in processes of its own. It need not stop them, since they are killed when it returns."""
    return in_a_fork(trial, time_out, own_group=True)


class Record:
    """The figures of one case, as the rounds add to them."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.peers: dict[str, dict[str, list[float]]] = {peer: {} for peer in case.trials}
        self.errors: dict[str, str] = {}
        self.checksum: float | None = None

    def run_round(self, number: int) -> None:
        """Runs each peer once. Each round starts one peer further on, so that none is always the first."""
        peers = list(self.peers)
        first = number % len(peers)
        for peer in peers[first:] + peers[:first]:
            try:
                figures = run_trial(self.case.trials[peer])
                self._compare(figures.pop("checksum", None))
            except Failed as error:
                self.errors[peer] = str(error)
                del self.peers[peer]
                continue
            for name, value in figures.items():
                self.peers[peer].setdefault(name, []).append(float(f"{value:.4g}"))

    def _compare(self, checksum: float | None) -> None:
        if self.checksum is None:
            self.checksum = checksum
        elif checksum is not None and not math.isclose(checksum, self.checksum, rel_tol=CHECKSUM_TOLERANCE):
            raise Failed(f"its checksum is {checksum}, and that of an earlier trial was {self.checksum}")

    def latest(self) -> str:
        """The first figure of each peer in the latest round."""
        firsts = {peer: next(iter(figures.items())) for peer, figures in self.peers.items()}
        texts = [f"{peer} {figure_text(name, values[-1])}" for peer, (name, values) in firsts.items()]
        return ", ".join([*texts, *(f"{peer} FAILED" for peer in self.errors)])

    def as_json(self) -> dict[str, Any]:
        ratios = [
            {field: value for field, value in ratio._asdict().items() if value} for ratio in self.case.ratios
        ]
        return {"title": self.case.title, "ratios": ratios, "peers": self.peers, "errors": self.errors}


def _run_here(suite: str, only: Collection[str], settings: Settings, rounds: int) -> dict[str, Any]:
    cases = importlib.import_module(f".{SUITES[suite]}", __package__).cases(settings)
    if "torchshare" in sys.modules:
        raise RuntimeError("the suite has imported torchshare, so none of its trials would be on stock torch")
    names = [case.name for case in cases]
    if unknown := set(only) - set(names):
        raise Failed(f"there is no case {unknown.pop()!r}, only {', '.join(names)}")
    records = [Record(case) for case in cases if not only or case.name in only]
    gc.freeze()  # Otherwise a trial's first full collection would copy the pages of all imported modules.
    # A round goes through all cases before the next begins, so that a case's range covers slow drifts too.
    for number in range(rounds):
        for record in records:
            if not record.peers or (record.case.once and number):
                continue
            start = time.monotonic()
            record.run_round(number)
            where = f"{suite}/{record.case.name}, round {number + 1} ({time.monotonic() - start:.1f} s)"
            print(f"{where}: {record.latest()}", flush=True)
    return {record.case.name: record.as_json() for record in records}


def run_suite(suite: str, only: Collection[str], settings: Settings, rounds: int) -> dict[str, Any]:
    """Runs the cases in `only`, or all. It does so in a fork, so that no other suite sees its imports."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:

        def run() -> dict[str, Any]:
            tempfile.tempdir = folder  # Killed trials leave their temporary files here.
            return _run_here(suite, only, settings, rounds)

        return in_a_fork(run)
