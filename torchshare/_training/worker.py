"""The life of a worker's process, and the `Worker` that its training function is given.

job.py describes what the worker tells the parent.
"""

import inspect
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._reducers import repeated_hooks
from .._system import interrupts, lifeline, signals
from . import context, inheritance, optimizers, shards
from .changes import WorkerSide
from .job import (
    ENDING,
    STOP,
    STOPPING_WAS_READ,
    Failed,
    Finished,
    Job,
    Links,
    Started,
    Training,
    receive_job,
    send_result,
    tell,
)
from .reports import Reporter
from .schedule import Settings, WorkerSchedule
from .sharing import contents_of, keep_sparse_shared, parts_of

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Worker:
    """One of the processes of a `hogwild` call.

    Attributes:
        rank: From 0 to `count - 1`.
        count: The number of workers on this host.
        optimizer: What `hogwild` was given as `optimizer`: a shared optimizer, a list of them, or None.
    """

    def __init__(self, rank: int, job: Job, links: Links, reporter: Reporter, shared: WorkerSide) -> None:
        self.rank = rank
        self.count = job.workers
        self.optimizer = job.optimizer
        self._model = job.model
        self._reporter = reporter
        self._shared = shared
        self._passes = shards.Passes(job.seed, job.host or 0)
        self._flags = links.flags.words

    def __repr__(self) -> str:
        return f"<worker {self.rank} of {self.count}>"

    @property
    def model(self) -> Any:
        """The shared model. Only one with the same parameters, such as a compiled one, may replace it."""
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        if model is not self._model:
            self._shared.require_shared(model, "worker.model")
            self._model = model

    @property
    def stopping(self) -> bool:
        """Whether a monitor has called `run.stop()`. The training function should then return."""
        if not self._flags[STOPPING_WAS_READ]:  # a write at each step would slow the other workers' reads
            self._flags[STOPPING_WAS_READ] = 1
        return bool(self._flags[STOP])

    def shard(self, data: Any) -> Any:
        """Return every `count`-th row of `data`, from row `rank` on: each goes to exactly one worker.

        A list, tuple, range, array, tensor, sparse matrix, frame or table gives another of its kind. Anything
        else with a length and an index gives a `Subset`. An `IterableDataset` gives another, which every
        worker reads with the same state of the global random generators.
        """
        return shards.shard(data, self.rank, self.count, self._passes)

    def report(self, n: float = 1, **metrics: Any) -> None:
        """Add `n` to the run's count, and pass `metrics` to the progress bar and the monitor.

        It is cheap enough for every step. The worker waits here while the monitor has paused the run, so
        call it between steps.
        """
        if type(n) is not int:
            if not isinstance(n, Real):
                raise TypeError(
                    f"report() takes a count, then metrics by name, as in report(1, loss=loss), not {n!r}."
                )
            n = int(n) if isinstance(n, Integral) else float(n)
        self._reporter.report(n, metrics)


def main(rank: int, job: Job | None, links: Links) -> None:
    """`job` is None unless this process was forked."""
    connection = links.connection
    lifeline.tie_to(links.lifeline)
    lifeline.keep_from_forks(connection)
    _leave_signals_to_parent(links)
    what = "could not load its job. Loading it raised"
    try:
        forked, job = job is not None, job or receive_job(connection)
        tell(connection, Started())
        what = "raised"
        job.settings.adopt(forked)
        finished = _work(rank, job, links)
        what = "returned a result that cannot be sent to the parent. Sending it raised"
        send_result(finished, connection)
    except BaseException as error:
        _flush_output()
        summary = "".join(traceback.format_exception_only(error)).strip()
        tell(connection, Failed(f"{what} {summary}", traceback.format_exc()))
    _flush_output()
    with interrupts.suppress(EOFError, OSError):
        connection.recv_bytes()


def _leave_signals_to_parent(links: Links) -> None:
    """Ctrl-C, Slurm and systemd signal every process. If the parent handles the signal, it decides.

    A handler does the ignoring, because programs that the worker starts would inherit SIG_IGN.
    """
    pid, flags = os.getpid(), links.flags.words

    def ignore(number: int, _: object) -> None:
        # SIGTERM still ends the worker if the parent sends it, and a process that the worker has forked.
        if number != signal.SIGINT and (flags[ENDING] or os.getpid() != pid):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number in {signal.SIGINT, *links.handled_signals}:
        signal.signal(number, ignore)
    signals.announce_handled(links.handled_signals)


def _work(rank: int, job: Job, links: Links) -> Finished:
    context.forget_fork_server()
    _limit_threads(job.threads)
    private = inheritance.adopt_tensors(job.left_out, job.roots, job.watched.tensors)
    contents = contents_of(job.model, "model")
    _prepare(job, list(contents.tensors.values()))
    schedules = [
        WorkerSchedule(*own, memory) for own, memory in zip(job.schedules, links.schedules, strict=True)
    ]
    for schedule in schedules:
        schedule.attach(rank)
    followed = [part for schedule in schedules for part in schedule.parts]
    shared = WorkerSide(job.roots, job.watched, followed, rank, links.claims, private)
    step_hook = register_optimizer_step_post_hook(shared.after_step)

    def before_pause() -> None:
        shared.publish_buffers()
        contents.wait_for_gpus()

    reporter = Reporter(rank, links, before_pause)
    worker = Worker(rank, job, links, reporter, shared)
    _seed_generators(job.seed, job.host or 0, rank)
    if job.initializer is not None:
        job.initializer(*([] if accepts(job.initializer) else [worker]))
    tell(links.connection, Training())
    try:
        result = job.fn(worker, *job.args)
    finally:
        reporter.close()
        step_hook.remove()
    for schedule in schedules:
        schedule.refuse_own_steps()
        schedule.refuse_unrecorded_changes()
    shared.require_shared(worker.model, "model")
    changes = shared.finish(across_hosts=job.host is not None)
    contents.wait_for_gpus()
    return Finished(result, changes)


def _prepare(job: Job, model: list[torch.Tensor]) -> None:
    """Make private what must be, and hook what this process needs to step shared tensors correctly."""
    watched = job.watched
    for tensor in (*model, *watched.tensors):
        if tensor is not None and tensor.is_leaf and parts_of(tensor):
            tensor.grad = None
            repeated_hooks.count_as_arrived(tensor)
    keep_sparse_shared(model)
    for optimizer, state in zip(watched.optimizers, watched.states, strict=True):
        if state is not None:
            optimizers.attach(optimizer, state)
            Settings(optimizer, []).make_private()
    for scheduler in filter(None, watched.schedulers):
        Settings(scheduler.optimizer, [scheduler]).make_private()


def _limit_threads(threads: int) -> None:
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
    torch.set_num_threads(threads)
    try:
        import threadpoolctl
    except ImportError:
        return
    # NumPy's BLAS read the variables when it was loaded, so setting them now does not limit it.
    threadpoolctl.threadpool_limits(threads, user_api="blas")


def _seed_generators(seed: int, host: int, rank: int) -> None:
    for_torch, for_numpy, for_random = shards.seeds_of(seed, host, rank)
    torch.manual_seed(for_torch)
    numpy.random.seed(for_numpy)
    random.seed(for_random)


def accepts(function: Callable[..., object], *arguments: object) -> bool:
    """Whether `function` can be called with `arguments`, as far as its signature tells."""
    with interrupts.suppress(TypeError):
        with interrupts.suppress(ValueError):  # a builtin has no signature
            inspect.signature(function).bind(*arguments)
        return True
    return False


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with interrupts.suppress(AttributeError, OSError, ValueError):
            stream.flush()
