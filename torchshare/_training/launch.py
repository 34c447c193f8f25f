"""hogwild(): checks its arguments, shares the model and sees the workers through."""

import math
import multiprocessing
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from ..errors import TorchShareError
from .hosts.rounds import Hosts
from .sharing import reach
from .sharing.audit import act_on
from .sharing.contents import Contents, contents_of, parameters_of
from .sharing.move import share_contents
from .sharing.optimizer_extras import extras_of
from .workers import cpus
from .workers.child import Job
from .workers.context import context_for
from .workers.crew import Crew
from .workers.environment import Settings
from .workers.progress import Bar

R = TypeVar("R")

_GPU_WORKERS = 2  # each takes a CUDA context of some hundred MiB, and they share one device's time


def hogwild(
    fn: Callable[..., R],
    model: Any,
    *,
    workers: int | None = None,
    args: Sequence[Any] = (),
    optimizer: Optimizer | None = None,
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
        optimizer: An optimizer of the model's parameters, to become `worker.optimizer`.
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
    _check_callables(fn, initializer, args)
    _check_numbers(workers, threads, seed, timeout, progress, sync_every)
    contents = _check_model(model, optimizer)
    others = reach.optimizers_of(contents, reach.reachable(fn, args, contents))
    contents.optimizers[:] = dict.fromkeys([*contents.optimizers, *others])
    on_gpu = any(tensor.is_cuda for tensor in contents.tensors.values())
    if on_gpu and start_method == "fork":
        raise ValueError("A forked worker cannot use the model's GPU: leave start_method=None.")
    if group is not None and sync_every is None:
        raise ValueError("group= has no effect without sync_every=, the seconds between averagings.")
    if multiprocessing.current_process().daemon:
        raise TorchShareError(
            "hogwild() cannot start workers from a daemonic process, such as a worker of a Pool or of a "
            "DataLoader. Call it from the main process, or from a ProcessPoolExecutor."
        )
    context = context_for(start_method)
    hosts = None if sync_every is None else Hosts(group, float(sync_every))
    workers, threads = _divide_cpus(workers, threads, on_gpu)

    known_private = share_contents(contents)
    job = Job(
        model=model,
        optimizer=optimizer,
        optimizers=[(shared, extras_of(shared)) for shared in contents.optimizers],
        args=tuple(args),
        script_names={} if context.get_start_method() == "fork" else reach.script_names(fn, model, contents),
        fn=fn,
        initializer=initializer,
        workers=workers,
        threads=threads,
        seed=int(torch.randint(1 << 62, (), device="cpu") if seed is None else seed),
        host=hosts.rank if hosts else 0,
        settings=Settings.of_this_process(on_gpu),
    )
    with Crew(Bar(progress), None if timeout is None else float(timeout)) as crew:
        if hosts is not None:
            hosts.train(contents.tensors, crew, lambda: crew.start(context, job))
        else:
            crew.start(context, job)
            while not crew.done:
                crew.poll()
    act_on([outcome.findings for outcome in crew.outcomes], contents.optimizers, known_private)
    return [outcome.result for outcome in crew.outcomes]


def _check_callables(fn: Any, initializer: Any, args: Any) -> None:
    if not callable(fn) or isinstance(fn, torch.nn.Module):
        raise TypeError(f"hogwild(fn, model) takes the training function first, not {type(fn).__name__}.")
    if initializer is not None and not callable(initializer):
        raise TypeError(f"initializer must be a function, not {type(initializer).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}: write args=(value,).")


def _check_numbers(
    workers: Any, threads: Any, seed: Any, timeout: Any, progress: Any, sync_every: Any
) -> None:
    _check_positive("workers", workers, Integral, "a whole number of processes")
    _check_positive("threads", threads, Integral, "a whole number of threads")
    _check_positive("timeout", timeout, Real, "a number of seconds")
    _check_positive("sync_every", sync_every, Real, "a number of seconds")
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
    contents = contents_of(model, "model")
    if not contents.modules and not contents.parameters:
        raise TypeError(
            f"model must be a module, a tensor or a container of them, not {type(model).__name__}."
        )
    if optimizer is None:
        return contents
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be an instance, such as torch.optim.Adam(model.parameters()), not {optimizer!r}."
        )
    own = {id(tensor) for tensor in contents.tensors.values()}
    stepped = parameters_of(optimizer)
    if foreign := [parameter for parameter in stepped if id(parameter) not in own]:
        raise ValueError(
            f"The optimizer belongs to another model: {len(foreign)} of its {len(stepped)} parameters are "
            "not in this one. Build it from model.parameters(), or give a list of all it trains as the model."
        )
    if optimizer not in contents.optimizers:
        contents.optimizers.append(optimizer)
    return contents


def _divide_cpus(workers: int | None, threads: int | None, on_gpu: bool) -> tuple[int, int]:
    usable = cpus.usable()
    if workers is None:
        workers = max(1, usable // (threads or 1))
        if on_gpu:
            workers = min(workers, _GPU_WORKERS)
    if threads is None:
        threads = max(1, min(usable // workers, torch.get_num_threads()))
    return int(workers), int(threads)
