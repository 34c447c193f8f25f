"""The life of a worker's process.

Unless it is forked, it first sends the parent `Ready`, and gets its job in reply. It sends `Started`, any
number of `Report`s, and then `Finished` or `Failed`. After `Finished` it waits for the parent to close the
channel, since some tensors can be received only from a live sender.
"""

import contextlib
import inspect
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ..._channels.connections import read_to_load
from ..._reducers import cuda
from ..._reducers.by_value import ByValue
from ..sharing import optimizer_extras, reach
from ..sharing.audit import Audit, Findings
from ..sharing.contents import contents_of
from ..sharing.move import keep_shared
from . import lifeline
from .environment import Settings, limit_threads, seed_generators
from .progress import Report
from .worker import Worker


class Job(NamedTuple):
    """The data comes before the functions, so that it is shared even if it is also a global of theirs."""

    model: Any
    optimizer: Optimizer | None
    optimizers: list[tuple[Optimizer, optimizer_extras.Extras]]  # that one, and any other that is shared
    args: tuple[Any, ...]
    script_names: dict[str, Any]
    fn: Callable[..., Any]
    initializer: Callable[..., Any] | None
    workers: int
    threads: int
    seed: int
    host: int
    settings: Settings


class Ready(NamedTuple):
    pass


class Started(NamedTuple):
    pass


class Finished(NamedTuple):
    result: Any
    findings: Findings


class Failed(NamedTuple):
    what: str  # completes "worker 1 ..."
    traceback: str


def receive_job(channel: Connection) -> Job:
    channel.send(Ready())
    return pickle.loads(read_to_load(channel))


def main(rank: int, job: Job, channel: Connection, line: Connection) -> None:
    lifeline.hold(line)
    lifeline.keep_from_forks(channel)
    # Ctrl-C reaches the parent too, which stops every worker. SIG_IGN would pass on to programs run here.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    channel.send(Started())
    what = "raised"
    try:
        finished = _work(rank, job, channel)
        what = "returned a result that cannot be sent to the parent. Sending it raised"
        _send_result(finished, channel)
    except BaseException as error:
        _flush_output()
        summary = "".join(traceback.format_exception_only(error)).strip()
        channel.send(Failed(f"{what} {summary}", traceback.format_exc()))
    _flush_output()
    with contextlib.suppress(EOFError, OSError):
        channel.recv_bytes()


def _work(rank: int, job: Job, channel: Connection) -> Finished:
    def send(report: Report) -> None:
        if not channel.closed:  # as it is in a process that the worker has forked
            channel.send(report)

    job.settings.adopt()
    limit_threads(job.threads)
    _prepare_model(job)
    reach.bind(job.script_names)
    audit = Audit(job.model, [optimizer for optimizer, _ in job.optimizers], job.fn, job.args)
    worker = Worker(rank, job.workers, job.model, job.optimizer, send)
    seed_generators(job.seed, job.host, rank)
    if job.initializer is not None:
        _initialize(job.initializer, worker)
    result = job.fn(worker, *job.args)
    worker._flush()
    for device in {tensor.device for tensor in contents_of(job.model, "model").tensors.values()}:
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # its last step may still be queued
    return Finished(result, audit.finish(with_values=rank == 0))


def _send_result(finished: Finished, channel: Connection) -> None:
    cuda.make_sends_outlive_this_process()
    try:
        channel.send(finished)
    except pickle.PicklingError as error:
        if "__main__" not in str(error):
            raise
        channel.send(ByValue(finished))  # it holds something of the parent's __main__ that came by value


def _prepare_model(job: Job) -> None:
    tensors = contents_of(job.model, "model").tensors.values()
    for tensor in tensors:
        tensor.grad = None
    for optimizer, extras in job.optimizers:
        optimizer_extras.restore(optimizer, extras)
    keep_shared(tensors, [optimizer for optimizer, _ in job.optimizers])


def _initialize(initializer: Callable[..., Any], worker: Worker) -> None:
    try:
        inspect.signature(initializer).bind()
        wants_worker = False
    except TypeError:
        wants_worker = True
    except ValueError:  # a builtin with no signature
        wants_worker = False
    initializer(*([worker] if wants_worker else []))


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
