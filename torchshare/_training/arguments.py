"""Checks the arguments of hogwild(), before anything is changed."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch.optim import Optimizer

from .sharing.contents import Contents, contents_of, parameters_of
from .workers.child import accepts


def check_functions(fn: Any, args: Any, initializer: Any, monitor: Any) -> None:
    if not callable(fn) or isinstance(fn, torch.nn.Module):
        raise TypeError(f"hogwild(fn, model) takes the training function first, not {type(fn).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}: write args=(value,).")
    if initializer is not None and not callable(initializer):
        raise TypeError(f"initializer must be a function, not {type(initializer).__name__}.")
    if monitor is not None and not (callable(monitor) and accepts(monitor, None)):
        raise TypeError(f"monitor must be a function of one argument, as in def watch(run), not {monitor!r}.")


def check_numbers(*, workers: Any, threads: Any, seed: Any, progress: Any, **seconds: Any) -> None:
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


def check_model(model: Any, optimizer: Any) -> Contents:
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
        contents.add_optimizer(each)
    return contents


def check_schedulers(scheduler: Any, optimizers: list[Optimizer]) -> list[Any]:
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
