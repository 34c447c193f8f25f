"""A process that pays for its imports once, then runs each trial that the runner sends it."""

import gc
import importlib
import os
import signal
import sys
import traceback
import warnings
from multiprocessing.connection import Connection, wait

import torch

from . import measures, memory, peers
from .links import FORK, die_with_parent
from .trial import Outcome, Trial

TIME_OUT = 120  # seconds, beyond ten times those that the trial asks for

MEASURES = {
    "throughput": measures.throughput,
    "latency": measures.latency,
    "send": measures.send_cost,
    "memory": memory.peak_memory,
    "residency": memory.residency,
}


def run_here(trial: Trial) -> Outcome:
    try:
        peers.set_up(trial)
        return Outcome(MEASURES[trial.measure](trial), transport=peers.transport_used(trial))
    except Exception as error:
        traceback.print_exc()
        return Outcome([], error=f"{type(error).__name__}: {error}")


def run_forked(trial: Trial) -> Outcome:
    reader, writer = FORK.Pipe(duplex=False)
    process = FORK.Process(target=_report, args=(trial, writer))
    process.start()
    limit = TIME_OUT + 10 * trial.seconds
    ready = wait([reader, process.sentinel], limit)
    outcome = reader.recv() if reader in ready else None
    process.join(5 if ready else 0)
    process.kill()
    process.join()
    problem = f"its processes ended with code {process.exitcode}" if ready else f"no result in {limit:.0f} s"
    return outcome or Outcome([], error=problem)


def _producer_failed(*_: object) -> None:
    raise RuntimeError("a process of the trial failed")


def _report(trial: Trial, results: Connection) -> None:
    die_with_parent()
    signal.signal(signal.SIGUSR1, _producer_failed)
    if trial.one_core:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    results.send(run_here(trial))


def serve(library: str, runner: Connection) -> None:
    warnings.filterwarnings("ignore", "Sparse |This DataLoader will create", UserWarning)
    torch.set_num_threads(1)
    importlib.import_module(library)
    gc.freeze()  # or a trial's first full collection copies the host's pages, inside the timing
    run = run_here if library == "ray" else run_forked
    try:
        for trial in iter(runner.recv, None):
            runner.send(run(trial))
    except (EOFError, BrokenPipeError, KeyboardInterrupt):
        pass  # the runner was interrupted
    finally:
        if library == "ray":
            importlib.import_module(".ray_link", __package__).cluster.stop()


if __name__ == "__main__":
    serve(sys.argv[1], Connection(int(sys.argv[2])))
