"""hogwild(): checks its arguments, shares the job and runs the workers to their end."""

import math
import multiprocessing
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._system import interrupts
from ..errors import TorchShareError
from . import context
from .changes import ParentSide, Watched
from .crew import Crew
from .foreign_optimizers import parameters_of
from .hosts import Hosts
from .job import Job
from .monitor import Monitor, Run
from .reach import Reach, path_to
from .schedule import ParentSchedule, ScheduleMemory
from .settings import GlobalHooks, TorchSettings
from .sharing import (
    Contents,
    can_share,
    contents_of,
    require_supported_torch,
    share_before_fork,
    share_contents,
)
from .worker import accepts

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

    Every tensor and optimizer that the job reaches is shared. Gradients and all else are each worker's own.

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
    _check_functions(fn, args, initializer, monitor)
    _check_numbers(
        workers=workers,
        threads=threads,
        seed=seed,
        progress=progress,
        timeout=timeout,
        sync_every=sync_every,
        monitor_every=monitor_every,
    )
    context.check_start_method(start_method)
    contents = _check_model(model, optimizer)
    on_gpu = any(tensor.is_cuda for tensor in contents.tensors.values())
    _refuse_conflicts(group, sync_every, monitor, monitor_every)
    hosts = None if sync_every is None else Hosts(group, float(sync_every))
    workers, threads = context.divide_cpus(workers, threads, on_gpu)
    job = Job(
        hooks=GlobalHooks.of_this_process(),
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        args=tuple(args),
        fn=fn,
        initializer=initializer,
    )
    reach = Reach(job.roots | {"scheduler": None})  # a scheduler must not bring an optimizer that fn lacks
    given = contents.optimizers
    given += [each for each in reach.of_kind(Optimizer) if each not in given and can_share(each)]
    schedulers = _check_schedulers(scheduler, contents.optimizers)
    reach.add(*schedulers, job.hooks)
    if start_method == "fork" and (found := [each for each in reach.of_kind(torch.Tensor) if each.is_cuda]):
        path = path_to(found[0], job.roots)
        raise ValueError(f"A forked worker cannot use the GPU that holds {path}: leave start_method=None.")

    states = share_contents(contents, whole=False)
    starter = context.context_for(start_method)
    borrowed = share_before_fork(reach) if starter.get_start_method() == "fork" else []
    schedules = _schedules(contents.optimizers, schedulers, workers, monitored=monitor is not None)
    watched = Watched.of(reach, dict(zip(contents.optimizers, states, strict=True)), borrowed)
    job = job._replace(
        schedules=[(schedule.optimizer, schedule.schedulers) for schedule in schedules],
        workers=workers,
        threads=threads,
        seed=int(torch.randint(1 << 62, (), device="cpu") if seed is None else seed),
        host=hosts.rank if hosts else None,
        settings=TorchSettings.of_this_process(on_gpu),
        watched=watched,
    )
    memories = [schedule.memory for schedule in schedules]
    crew = Crew(starter, job, reach, memories, progress, timeout, monitored=monitor is not None)
    shared = ParentSide(job.roots, watched)
    watcher = Monitor(monitor, float(monitor_every or _MONITOR_EVERY_S), crew, schedules, shared)
    _train(watcher, hosts, contents.tensors)
    watcher.finish()
    return [finished.result for finished in crew.finished]


def _refuse_conflicts(group: Any, sync_every: Any, monitor: Any, monitor_every: Any) -> None:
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
        with interrupts.suppress(Exception):
            monitor.catch_up()
        raise


def _check_functions(fn: Any, args: Any, initializer: Any, monitor: Any) -> None:
    if not callable(fn) or isinstance(fn, torch.nn.Module):
        raise TypeError(f"hogwild(fn, model) takes the training function first, not {type(fn).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}: write args=(value,).")
    if initializer is not None and not callable(initializer):
        raise TypeError(f"initializer must be a function, not {type(initializer).__name__}.")
    if monitor is not None and not (callable(monitor) and accepts(monitor, None)):
        raise TypeError(f"monitor must be a function of one argument, as in def watch(run), not {monitor!r}.")


def _check_numbers(*, workers: Any, threads: Any, seed: Any, progress: Any, **seconds: Any) -> None:
    _check_positive("workers", workers, Integral, "a whole number of processes")
    _check_positive("threads", threads, Integral, "a whole number of threads")
    for name, value in seconds.items():
        _check_positive(name, value, Real, "a number of seconds")
    if not isinstance(progress, bool):
        _check_positive("progress", progress, Integral, "True, False or a total count")
    if seed is not None and not isinstance(seed, Integral):
        raise TypeError(f"seed={seed!r} is not valid: give a whole number or None.")


def _check_positive(name: str, value: Any, kind: type, expected: str) -> None:
    if value is None:
        return
    text = f"{name}={value!r} is not valid: give {expected} above 0."
    if not isinstance(value, kind) or isinstance(value, bool):
        raise TypeError(text)
    if not 0 < float(value) <= math.inf:  # type: ignore[arg-type]
        raise ValueError(text)


def _check_model(model: Any, optimizer: Any) -> Contents:
    """Return the contents of the model, with the optimizers that were given among them."""
    contents = contents_of(model, "model")
    if not contents.modules and not contents.parameters:
        raise TypeError(
            f"model must be a module, a tensor or a container of them, not {type(model).__name__}."
        )
    own = {id(tensor) for tensor in contents.tensors.values()}
    for each in _as_list(optimizer):
        if not isinstance(each, Optimizer):
            raise TypeError(
                "optimizer must be an instance, such as torch.optim.Adam(model.parameters()), or a list of "
                f"them, not {each!r}."
            )
        stepped = parameters_of(each)
        if foreign := [parameter for parameter in stepped if id(parameter) not in own]:
            raise ValueError(
                f"The optimizer belongs to another model: {len(foreign)} of its {len(stepped)} parameters "
                "are not in this one. Build it from model.parameters(), or give a list of all it trains as "
                "the model."
            )
        if each not in contents.optimizers:
            contents.optimizers.append(each)
    return contents


def _check_schedulers(scheduler: Any, optimizers: list[Optimizer]) -> list[Any]:
    """Return the schedulers as a list. `optimizers` are those that will be shared."""
    schedulers = _as_list(scheduler)
    for each in schedulers:
        name = type(each).__name__
        if not (hasattr(each, "optimizer") and callable(getattr(each, "step", None))):
            raise TypeError(
                "scheduler must be an instance, such as CosineAnnealingLR(optimizer, steps), or a list of "
                f"them, not {each!r}."
            )
        if not accepts(each.step):
            raise TypeError(
                f"{name} cannot follow the workers' steps, since its step() needs an argument. Leave "
                "scheduler= out, and step it in a monitor: what it changes there reaches every worker."
            )
        if each.optimizer not in optimizers:
            raise ValueError(
                f"The {name} belongs to an optimizer that the workers lack. Pass that one as optimizer=."
            )
    if len(set(map(id, schedulers))) < len(schedulers):
        raise ValueError("scheduler= lists a scheduler twice, which would step it twice. List each once.")
    return schedulers


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
