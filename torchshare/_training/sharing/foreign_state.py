"""Learns the initial state of an optimizer from outside torch.optim, by stepping copies of it.

One copy shows the value that each piece of state has when it is first stored. Those values are trusted under
two conditions: other gradients give the same values, and a copy that is given them in advance (`early`) ends
with the same parameters as a copy that makes its own state (`lazy`).
"""

import copy
from collections import OrderedDict, defaultdict
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from . import loose_state
from .contents import parameters_of

State = dict[str, Any]

_TEST_SEEDS = [1, 2]


class InitialState(NamedTuple):
    states: dict[torch.Tensor, State]
    private: set[str] | None  # the names that cannot be shared, or None if no copy could be stepped


def initial_state(optimizer: Optimizer, parameters: list[torch.Tensor]) -> InitialState:
    for sparse_gradients in (False, True):
        try:
            with torch.random.fork_rng(devices=[]):
                return _learn_from_copies(optimizer, parameters, sparse_gradients)
        except Exception:  # the step may need a closure, or the other kind of gradient
            continue
    return InitialState({}, None)


def _learn_from_copies(
    optimizer: Optimizer, parameters: list[torch.Tensor], sparse_gradients: bool
) -> InitialState:
    initial = _TrialCopy(optimizer, parameters, sparse_gradients).record(seeds=[0])
    lazy = _TrialCopy(optimizer, parameters, sparse_gradients)
    on_other_gradients = lazy.record(_TEST_SEEDS)
    beside = set(map(str, loose_state.changed(lazy.optimizer, loose_state.read(optimizer))))
    if _same_states(initial, on_other_gradients):
        # A Python number may have been stored only after its first increment, so also try without numbers.
        tensors = [{name: v for name, v in state.items() if isinstance(v, torch.Tensor)} for state in initial]
        for states in (initial, tensors):
            replaced = _try_from(states, _TrialCopy(optimizer, parameters, sparse_gradients), lazy)
            if replaced is not None:
                return InitialState(dict(zip(parameters, states, strict=True)), beside | replaced)
    return InitialState({}, beside | {name for state in lazy.states() for name in state})


def _try_from(states: list[State], early: "_TrialCopy", lazy: "_TrialCopy") -> set[str] | None:
    """Step `early` from `states`. If it ends as `lazy` did, return the names not updated in place."""
    given = copy.deepcopy(states)
    for state, values in zip(early.states(), given, strict=True):
        state.update(values)
    try:
        for seed in _TEST_SEEDS:
            early.step(seed)
    except KeyError:
        return None
    if not (
        all(map(_equal, lazy.parameters, early.parameters)) and _same_states(lazy.states(), early.states())
    ):
        return None
    pairs = zip(early.states(), given, strict=True)
    return {name for state, values in pairs for name, value in state.items() if value is not values.get(name)}


def _same_states(a: list[State], b: list[State]) -> bool:
    pairs = zip(a, b, strict=True)
    return all(_equal(value, theirs.get(name)) for ours, theirs in pairs for name, value in ours.items())


class _TrialCopy:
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

    def record(self, seeds: list[int]) -> list[State]:
        """Take a step for each seed, and return each parameter's state as it was first stored."""
        self.optimizer.state = recorder = _StateRecorder(self.optimizer.state)
        for seed in seeds:
            self.step(seed)
        return [recorder.first.get(parameter, {}) for parameter in self.parameters]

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
        super().__init__(_Recorder, {key: value for key, value in state.items() if not _is_empty(value)})
        self.first: dict[Any, State] = {}

    def __missing__(self, parameter: Any) -> Any:
        self[parameter] = state = _Recorder()  # newer Pythons' own __missing__ skips __setitem__
        return state

    def __setitem__(self, parameter: Any, state: Any) -> None:
        self.first[parameter] = state.first if isinstance(state, _Recorder) else copy.deepcopy(state)
        super().__setitem__(parameter, state)


def _is_empty(state: Any) -> bool:
    return isinstance(state, dict) and not state


def _equal(a: Any, b: Any) -> bool:
    """Whether two tensors hold the same values. Other state is judged by its effect on the tensors."""
    if not isinstance(a, torch.Tensor):
        return True
    return isinstance(b, torch.Tensor) and torch.equal(a.to_dense(), b.to_dense())
