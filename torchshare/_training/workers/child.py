"""The life of a worker's process. protocol.py describes what it tells the parent."""

import contextlib
import inspect
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

from ..._cuda.results import make_sends_outlive_this_process
from ..._reducers.callables.by_value import ByValue
from ..sharing import optimizer_extras, reach
from ..sharing.audit import WorkerAudit
from ..sharing.contents import Contents, contents_of
from ..sharing.move import prepare_steps
from . import lifeline
from .environment import limit_threads, seed_generators
from .protocol import Failed, Finished, Job, Links, Started, Training
from .reporter import Reporter
from .schedule import WorkerSchedule
from .worker import Worker


def main(rank: int, job: Job, links: Links) -> None:
    connection = links.connection
    lifeline.tie_to(links.lifeline)
    lifeline.keep_from_forks(connection)
    # Ctrl-C reaches the parent too, which stops every worker, so the worker ignores it. It does so with a
    # handler, because programs that the worker starts would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    connection.send(Started())
    what = "raised"
    try:
        finished = _work(rank, job, links)
        what = "returned a result that cannot be sent to the parent. Sending it raised"
        _send_result(finished, connection)
    except BaseException as error:
        _flush_output()
        summary = "".join(traceback.format_exception_only(error)).strip()
        connection.send(Failed(f"{what} {summary}", traceback.format_exc()))
    _flush_output()
    with contextlib.suppress(EOFError, OSError):
        connection.recv_bytes()


def _work(rank: int, job: Job, links: Links) -> Finished:
    job.environment.adopt()
    limit_threads(job.threads)
    contents = _prepare_model(job)
    reach.bind(job.script_names)
    schedules = [
        WorkerSchedule(*own, memory) for own, memory in zip(job.schedules, links.schedules, strict=True)
    ]
    for schedule in schedules:
        schedule.attach(rank)
    followed = [part for schedule in schedules for part in schedule.parts]
    audit = WorkerAudit(job.model, contents, reach.Reach(job.fn, job.args, contents), followed)
    reporter = Reporter(links, contents.wait_for_gpus)
    worker = Worker(rank, job.workers, job.model, job.optimizer, reporter, links.flags)
    seed_generators(job.seed, job.host, rank)
    if job.initializer is not None:
        job.initializer(*([] if accepts(job.initializer) else [worker]))
    links.connection.send(Training())
    try:
        result = job.fn(worker, *job.args)
    finally:
        reporter.close()
    for schedule in schedules:
        schedule.refuse_own_steps()
    settings = {schedule.optimizer: schedule.followed_settings() for schedule in schedules}
    findings = audit.finish(with_values=rank == 0, settings=settings)
    contents.wait_for_gpus()
    return Finished(result, findings)


def _send_result(finished: Finished, connection: Connection) -> None:
    make_sends_outlive_this_process()
    try:
        connection.send(finished)
    except pickle.PicklingError as error:
        if "__main__" not in str(error):
            raise
        # The result holds a function or class of the parent's __main__, which has no name in this process.
        connection.send(ByValue(finished))


def _prepare_model(job: Job) -> Contents:
    contents = contents_of(job.model, "model")._replace(optimizers=[each for each, _ in job.optimizers])
    for tensor in contents.tensors.values():
        tensor.grad = None
    for optimizer, extras in job.optimizers:
        optimizer_extras.restore(optimizer, extras)
    prepare_steps(contents.tensors.values(), contents.optimizers)
    return contents


def accepts(function: Callable[..., object], *arguments: object) -> bool:
    """Whether `function` can be called with `arguments`, as far as its signature tells."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # a builtin with no signature
        pass
    return True


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
