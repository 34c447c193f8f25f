"""Learns the initial state of an optimizer from outside torch.optim, by stepping copies of it.

One copy shows what each piece of state is when it is first stored. That is trusted only if, on other
gradients, a copy that starts from it ends with the same parameters as a copy that makes its own.
"""

import contextlib
import copy
from collections import OrderedDict, defaultdict
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from .contents import parameters_of

State = dict[str, Any]


class Findings(NamedTuple):
    states: dict[torch.Tensor, State]
    private: set[str] | None  # the names that cannot be shared, or None if no copy could be stepped


def initial_state(optimizer: Optimizer, parameters: list[torch.Tensor]) -> Findings:
    for sparse_gradients in (False, True):
        try:
            with torch.random.fork_rng(devices=[]):
                return _rehearse(optimizer, parameters, sparse_gradients)
        except Exception:  # its step is anybody's code, and may need a closure or the other kind of gradient
            continue
    return Findings({}, None)


def _rehearse(optimizer: Optimizer, parameters: list[torch.Tensor], sparse_gradients: bool) -> Findings:
    recorded = _Twin(optimizer, parameters, sparse_gradients)
    recorded.optimizer.state = recorder = _StateRecorder(recorded.optimizer.state)
    recorded.step(seed=0)
    initial = [recorder.first.get(parameter, {}) for parameter in recorded.parameters]
    names = {name for state in recorded.states() for name in state}
    del recorded, recorder

    lazy = _Twin(optimizer, parameters, sparse_gradients)
    lazy.take_test_steps()
    # A counter may have been stored only after its first increment.
    tensors = [{name: v for name, v in state.items() if isinstance(v, torch.Tensor)} for state in initial]
    for states in (initial, tensors):
        early = _Twin(optimizer, parameters, sparse_gradients)
        given = copy.deepcopy(states)
        for state, values in zip(early.states(), given, strict=True):
            state.update(values)
        with contextlib.suppress(KeyError):
            early.take_test_steps()
            if _agree(lazy, early):
                return Findings(dict(zip(parameters, states, strict=True)), _replaced(early.states(), given))
    return Findings({}, names)


def _agree(a: "_Twin", b: "_Twin") -> bool:
    return all(map(_equal, a.parameters, b.parameters)) and all(
        _equal(value, theirs.get(name))
        for ours, theirs in zip(a.states(), b.states(), strict=True)
        for name, value in ours.items()
    )


def _replaced(states: list[State], given: list[State]) -> set[str]:
    pairs = zip(states, given, strict=True)
    return {name for state, values in pairs for name, value in state.items() if value is not values.get(name)}


class _Twin:
    """A copy of an optimizer and its parameters, without its hooks or a scheduler's wrapper."""

    def __init__(self, optimizer: Optimizer, parameters: list[torch.Tensor], sparse_gradients: bool) -> None:
        self.optimizer: Any = object.__new__(type(optimizer))
        memo = {id(optimizer): self.optimizer}
        for name, value in vars(optimizer).items():
            if name.startswith("_optimizer_") and name.endswith("_hooks"):
                vars(self.optimizer)[name] = OrderedDict()
            elif name != "step":
                vars(self.optimizer)[name] = copy.deepcopy(value, memo)
        self.parameters = [memo[id(parameter)] for parameter in parameters]
        self.sparse_gradients = sparse_gradients

    def states(self) -> list[State]:
        return [self.optimizer.state[parameter] for parameter in self.parameters]

    def take_test_steps(self) -> None:
        self.step(seed=1)
        self.step(seed=2)

    def step(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        for parameter in parameters_of(self.optimizer):
            if parameter.requires_grad:
                gradient = torch.randn(parameter.shape, dtype=parameter.dtype, device="cpu").to(
                    parameter.device
                )
                parameter.grad = gradient.to_sparse(1) if self.sparse_gradients else gradient
        step = type(self.optimizer).step
        # The outermost wrapper runs the global step hooks, which must not count this step.
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(self.optimizer)


class _Recorder(dict[str, Any]):
    """The state of one parameter, which keeps a copy of the first value stored under each name."""

    def __init__(self) -> None:
        self.first: State = {}

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self.first:
            self.first[name] = copy.deepcopy(value)
        super().__setitem__(name, value)

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value


class _StateRecorder(defaultdict[Any, Any]):
    def __init__(self, state: dict[Any, Any]) -> None:
        super().__init__(_Recorder, {key: value for key, value in state.items() if value != {}})
        self.first: dict[Any, State] = {}

    def __setitem__(self, parameter: Any, state: Any) -> None:
        self.first[parameter] = state.first if isinstance(state, _Recorder) else copy.deepcopy(state)
        super().__setitem__(parameter, state)


def _equal(a: Any, b: Any) -> bool:
    """Whether two tensors hold the same values. Other state is judged by its effect on the tensors."""
    if not isinstance(a, torch.Tensor):
        return True
    return isinstance(b, torch.Tensor) and torch.equal(a.to_dense(), b.to_dense())
