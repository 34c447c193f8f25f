"""Starts the hosts, and has the trials of a row take turns."""

import compileall
import importlib.util
import os
import statistics
import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple

from .suites import Row
from .trial import TENSORDICT, Outcome, Trial

_ROOT = Path(__file__).parents[2]
_UNSHARE = ["unshare", "-n"]
_TIME_IMPORT = (
    "import time, torch; t = time.perf_counter(); import torchshare; print(time.perf_counter() - t)"
)


class Cell(NamedTuple):
    rounds: list[Outcome]

    @property
    def error(self) -> str:
        return next((outcome.error for outcome in self.rounds if outcome.error), "")

    @property
    def medians(self) -> list[float]:
        return [statistics.median(outcome.samples) for outcome in self.rounds if outcome.samples]

    @property
    def value(self) -> float:
        return statistics.median(self.medians)

    @property
    def samples(self) -> list[float]:
        return [sample for outcome in self.rounds for sample in outcome.samples]


def _library(peer: str) -> str:
    """What the peer's host imports beside torch."""
    return "tensordict" if peer in TENSORDICT else "ray" if peer == "ray" else "numpy"


def why_unavailable(peer: str) -> str:
    if importlib.util.find_spec(_library(peer)) is None:
        return f"{_library(peer)} is not installed"
    if peer == "ray":
        try:
            subprocess.run([*_UNSHARE, "true"], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            return "`unshare -n` fails here, and Ray runs only in a network namespace of its own"
    return ""


def _environment() -> dict[str, str]:
    path = [str(_ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    return {**os.environ, **threads, "PYTHONPATH": os.pathsep.join(path)}


class Host:
    def __init__(self, library: str) -> None:
        self.connection, theirs = Pipe()
        command = [sys.executable, "-m", f"{__package__}.host", library, str(theirs.fileno())]
        if library == "ray":
            command = _UNSHARE + command
        with theirs:
            self.process = subprocess.Popen(command, env=_environment(), pass_fds=[theirs.fileno()])

    def run(self, trial: Trial) -> Outcome:
        try:
            self.connection.send(trial)
            return self.connection.recv()
        except (EOFError, OSError):
            return Outcome([], error=f"its host ended with code {self.process.wait()}")

    def close(self) -> None:
        self.connection.close()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def _time_import() -> Outcome:
    # An installed package has its bytecode. A checkout may not, and compiling is most of the time then.
    compileall.compile_dir(_ROOT / "torchshare", quiet=2)
    done = subprocess.run(
        [sys.executable, "-c", _TIME_IMPORT], env=_environment(), capture_output=True, text=True
    )
    return Outcome([], error=done.stderr.strip()) if done.returncode else Outcome([float(done.stdout)])


class Runner:
    def __init__(self) -> None:
        self.hosts: dict[str, Host] = {}

    def run_row(self, row: Row, rounds: int, seconds: float) -> dict[str, Cell]:
        cells = {column: Cell([]) for column in row.cells}
        columns = list(cells)
        for turn in range(rounds):
            first = turn % len(columns)
            for column in columns[first:] + columns[:first]:
                if not cells[column].error:
                    cells[column].rounds.append(self._run(row.cells[column]._replace(seconds=seconds)))
        return cells

    def _run(self, trial: Trial) -> Outcome:
        if trial.measure == "import":
            return _time_import()
        library = _library(trial.peer)
        if library not in self.hosts:
            self.hosts[library] = Host(library)
        return self.hosts[library].run(trial)

    def close(self) -> None:
        for host in self.hosts.values():
            host.close()
