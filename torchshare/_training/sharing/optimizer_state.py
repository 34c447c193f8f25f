"""Makes the state that an optimizer would make at its first step, so that it can be shared."""

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.optim import LBFGS, SGD, Optimizer, SparseAdam

from ...errors import TorchShareError
from . import first_step, foreign_state

Group = dict[str, Any]

# Stands for the names of state that could not even be made.
_EVERYTHING = "all of it"


def refuse_unfit(optimizer: Optimizer) -> None:
    if isinstance(optimizer, LBFGS):
        raise TorchShareError(
            f"{type(optimizer).__name__} cannot be shared: LBFGS takes every change of the parameters for "
            "its own, so other workers' steps would corrupt its history. Use a first-order optimizer."
        )


def make(optimizer: Optimizer) -> set[str]:
    """Make the missing state, and return the names of the state that cannot be shared."""
    private = set()
    if first_step.steps_as_in_torch(optimizer):
        with torch.no_grad():
            for group, parameter in _stateless(optimizer):
                _make_known(optimizer, group, parameter)
        if isinstance(optimizer, SparseAdam):
            _count_steps_in_tensors(optimizer)
    elif missing := [parameter for _, parameter in _stateless(optimizer)]:
        found = foreign_state.initial_state(optimizer, missing)
        for parameter, state in found.states.items():
            optimizer.state[parameter].update(state)
        private = {_EVERYTHING} if found.private is None else found.private
    return private | {name for _, name, value in entries(optimizer) if not isinstance(value, torch.Tensor)}


def entries(optimizer: Optimizer) -> Iterator[tuple[Any, str, Any]]:
    """The parameter, name and value of each piece of state."""
    for parameter, state in optimizer.state.items():
        if isinstance(state, dict):
            yield from ((parameter, name, value) for name, value in state.items() if value is not None)


def tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    return [value for _, _, value in entries(optimizer) if isinstance(value, torch.Tensor)]


def describe_private(optimizer: Optimizer, names: Collection[str]) -> str:
    return (
        f"State of {type(optimizer).__name__} cannot be shared ({', '.join(sorted(map(str, names)))}), so "
        "each process keeps its own. To be shared, it must be a tensor in optimizer.state that is updated in "
        "place, and whose first value does not depend on the gradient."
    )


def covers(private: Collection[str], name: str) -> bool:
    """Whether `private`, which `make` has returned, includes `name`."""
    return name in private or _EVERYTHING in private


def _stateless(optimizer: Optimizer) -> Iterator[tuple[Group, torch.Tensor]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            if parameter.requires_grad and all(value is None for value in state.values()):
                yield group, parameter


def _make_known(optimizer: Optimizer, group: Group, parameter: torch.Tensor) -> None:
    if isinstance(optimizer, SGD):
        if group["momentum"] != 0:
            optimizer.state[parameter]["momentum_buffer"] = first_step.unset_momentum(parameter)
    elif parameter.layout != torch.strided:
        raise TorchShareError(
            f"{type(optimizer).__name__} cannot step a sparse Parameter (shape {tuple(parameter.shape)}): "
            "in torch.optim only SGD can."
        )
    elif isinstance(optimizer, SparseAdam):
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter].update(step=0, **moments)
    else:
        _init_group(optimizer, group, parameter)


def _init_group(optimizer: Any, group: Group, parameter: torch.Tensor) -> None:
    """Run the first half of a step: it makes state for what has a gradient, and fills some lists."""
    lists: list[list[Any]] = [[] for _ in inspect.signature(optimizer._init_group).parameters][1:]
    gradient, parameter.grad = parameter.grad, torch.empty_like(parameter)
    try:
        optimizer._init_group(group | {"params": [parameter]}, *lists)
    finally:
        parameter.grad = gradient


def _count_steps_in_tensors(optimizer: SparseAdam) -> None:
    # In double precision the bias correction comes out as it does from a Python int.
    for state in optimizer.state.values():
        if isinstance(state.get("step"), int):
            state["step"] = torch.tensor(state["step"], dtype=torch.float64, device="cpu")
