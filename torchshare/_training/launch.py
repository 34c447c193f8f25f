"""hogwild(): checks its arguments, shares the model and runs the workers to their end."""

import contextlib
import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..errors import TorchShareError, TorchShareWarning
from . import arguments
from .hosts.rounds import Hosts
from .sharing.audit import ParentAudit
from .sharing.move import require_supported_torch, share_contents
from .sharing.optimizer_extras import extras_of
from .sharing.reach import Reach
from .workers import cpus
from .workers.context import context_for
from .workers.crew import Crew
from .workers.environment import Environment
from .workers.monitor import Monitor, Run
from .workers.progress import Bar
from .workers.protocol import Job
from .workers.schedule import ParentSchedule, ScheduleMemory

R = TypeVar("R")

_MONITOR_EVERY_S = 1.0


def hogwild(
    fn: Callable[..., R],
    model: Any,
    *,
    workers: int | None = None,
    args: Sequence[Any] = (),
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
    monitor: Callable[[Run], Any] | None = None,
    monitor_every: float | None = None,
    threads: int | None = None,
    seed: int | None = None,
    start_method: str | None = None,
    initializer: Callable[..., Any] | None = None,
    timeout: float | None = None,
    progress: bool | int | None = True,
    sync_every: float | None = None,
    group: Any = None,
) -> list[R]:
    """Run `fn(worker, *args)` in several processes that train `model` together, without locks.

    Parameters, buffers and the optimizer's state are shared. Gradients and random numbers are private.

    Args:
        fn: Gets a `Worker`. It may be a closure, or come from a notebook.
        model: A module, a tensor, or a container of them. It is trained in place.
        workers: How many processes. By default as many as fit the CPUs that this process may use.
        args: Further arguments of `fn`.
        optimizer: An optimizer of the model's parameters, or a list of them, to become `worker.optimizer`.
        scheduler: A scheduler, or a list of them. Each takes one step for each step that any worker takes
            with its optimizer. The workers do not step it themselves.
        monitor: Gets a `Run`. It is called in this process, on this thread, and once more at the end.
        monitor_every: Seconds from the end of one call of the monitor to the next. By default 1.
        threads: Torch's threads in each worker. By default an equal part of the CPUs.
        seed: Each worker's seeds derive from it. By default it is drawn from torch's generator.
        start_method: "fork", "forkserver" or "spawn". By default that of `get_context()`.
        initializer: Runs in each worker before `fn`. It gets the `Worker` if it needs an argument.
        timeout: Seconds after which the workers are stopped and `WorkerError` is raised.
        progress: Whether `worker.report()` draws a bar on a terminal, or the count at which it is full.
        sync_every: Seconds between averagings with other hosts. One rank on each host makes this call.
        group: The process group of those ranks. By default all ranks.

    Returns:
        What `fn` returned, by rank.

    Raises:
        WorkerError: A worker raised or was killed, the time ran out, or another host failed. No worker is
            left, and the model keeps what was learnt.
    """
    require_supported_torch()
    arguments.check_functions(fn, args, initializer, monitor)
    arguments.check_numbers(
        workers=workers,
        threads=threads,
        seed=seed,
        progress=progress,
        timeout=timeout,
        sync_every=sync_every,
        monitor_every=monitor_every,
    )
    contents = arguments.check_model(model, optimizer)
    reach = Reach(fn, args, contents)
    for other in reach.optimizers():
        contents.add_optimizer(other)
    schedulers = arguments.check_schedulers(scheduler, contents.optimizers)
    on_gpu = any(tensor.is_cuda for tensor in contents.tensors.values())
    _refuse_conflicts(on_gpu, start_method, group, sync_every, monitor, monitor_every)
    context = context_for(start_method)
    hosts = None if sync_every is None else Hosts(group, float(sync_every))
    workers, threads = cpus.divide(workers, threads, on_gpu)

    audit = ParentAudit(model, contents, known_private=share_contents(contents))
    schedules = _schedules(contents.optimizers, schedulers, workers, monitored=monitor is not None)
    job = Job(
        model=model,
        optimizer=optimizer,
        optimizers=[(shared, extras_of(shared)) for shared in contents.optimizers],
        schedules=[(schedule.optimizer, schedule.schedulers) for schedule in schedules],
        args=tuple(args),
        script_names={} if context.get_start_method() == "fork" else reach.script_names(model),
        fn=fn,
        initializer=initializer,
        workers=workers,
        threads=threads,
        seed=int(torch.randint(1 << 62, (), device="cpu") if seed is None else seed),
        host=hosts.rank if hosts else 0,
        environment=Environment.of_this_process(on_gpu),
    )
    crew = Crew(
        context, job, [each.memory for each in schedules], Bar(progress), timeout, monitor is not None
    )
    watcher = Monitor(monitor, float(monitor_every or _MONITOR_EVERY_S), crew, schedules, audit)
    _train(watcher, hosts, contents.tensors)
    for note in watcher.finish():
        warnings.warn(note, TorchShareWarning, stacklevel=2)
    return [finished.result for finished in crew.finished]


def _refuse_conflicts(
    on_gpu: bool, start_method: str | None, group: Any, sync_every: Any, monitor: Any, monitor_every: Any
) -> None:
    if on_gpu and start_method == "fork":
        raise ValueError("A forked worker cannot use the model's GPU: leave start_method=None.")
    if group is not None and sync_every is None:
        raise ValueError("group= has no effect without sync_every=, the seconds between averagings.")
    if monitor_every is not None and monitor is None:
        raise ValueError("monitor_every= has no effect without monitor=, the function to call.")
    if multiprocessing.current_process().daemon:
        raise TorchShareError(
            "hogwild() cannot start workers from a daemonic process, such as a worker of a Pool or of a "
            "DataLoader. Call it from the main process, or from a ProcessPoolExecutor."
        )


def _schedules(
    optimizers: list[Optimizer], schedulers: list[Any], workers: int, monitored: bool
) -> list[ParentSchedule]:
    """Return a schedule for each optimizer whose settings a scheduler or the monitor may change."""
    pairs = [(each, [s for s in schedulers if s.optimizer is each]) for each in optimizers]
    return [
        ParentSchedule(each, own, ScheduleMemory.create(workers)) for each, own in pairs if own or monitored
    ]


def _train(monitor: Monitor, hosts: Hosts | None, tensors: dict[str, torch.Tensor]) -> None:
    try:
        with monitor.crew as crew:
            if hosts is not None:
                hosts.train(tensors, monitor)
            else:
                crew.start()
                while not crew.done:
                    monitor.poll()
    except BaseException:
        # The model keeps what was learnt, so the schedulers should stand at the same step.
        with contextlib.suppress(Exception):
            monitor.exchange()
        raise
