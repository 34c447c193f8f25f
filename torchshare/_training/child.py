"""The life of a worker's process.

It sends the parent `Started`, any number of `Report`s, and then `Finished` or `Failed`. After `Finished`
it waits for the parent to close the channel, since some tensors can be received only from a live sender.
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

from .._reducers.by_value import ByValue
from . import lifeline, optimizer_extras
from .audit import Audit, Findings
from .contents import contents_of, optimizers_among
from .progress import Report
from .settings import Settings, limit_threads, seed_generators
from .sharing import keep_shared
from .worker import Worker


class Job(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    initializer: Callable[..., Any] | None
    model: Any
    optimizer: Optimizer | None
    extras: optimizer_extras.Extras | None
    workers: int
    threads: int
    seed: int
    host: int
    settings: Settings


class Started(NamedTuple):
    pass


class Finished(NamedTuple):
    result: Any
    findings: Findings


class Failed(NamedTuple):
    what: str  # completes "worker 1 ..."
    traceback: str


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
    audit = Audit(job.model, job.optimizer, job.args)
    worker = Worker(rank, job.workers, job.model, job.optimizer, send)
    seed_generators(job.seed, job.host, rank)
    if job.initializer is not None:
        _initialize(job.initializer, worker)
    result = job.fn(worker, *job.args)
    worker._flush()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # its last step may still be queued
    findings = audit.finish()
    if rank != 0:  # the parent takes over the private state of one worker
        findings.private_state[:] = [entry._replace(value=None) for entry in findings.private_state]
    return Finished(result, findings)


def _send_result(finished: Finished, channel: Connection) -> None:
    try:
        channel.send(finished)
    except pickle.PicklingError as error:
        if "__main__" not in str(error):
            raise
        channel.send(ByValue(finished))  # it holds something of the parent's __main__ that came by value


def _prepare_model(job: Job) -> None:
    contents = contents_of([job.model, job.optimizer, *optimizers_among(job.args)], "job")
    tensors = contents.tensors.values()
    for tensor in tensors:
        tensor.grad = None
    if job.optimizer is not None and job.extras is not None:
        optimizer_extras.restore(job.optimizer, job.extras)
    keep_shared(tensors, contents.optimizers)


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
