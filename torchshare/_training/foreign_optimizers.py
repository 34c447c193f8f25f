"""Shares the state of any optimizer, also of one from outside torch.optim, of which nothing is known.

A tensor that is there from the start and is updated in place needs nothing but shared memory. But a step may
also count in a Python number, replace a tensor, or start one from the first gradient. `SharedState` gives
each such value a home in shared memory, which is loaded before every step and stored after it.

The initial state is learnt by stepping copies of the optimizer. One copy shows the value that each piece of
state has when it is first stored. Those values are trusted under two conditions: other gradients give the
same values, and a copy that is given them in advance (`early`) ends with the same parameters as a copy that
makes its own state (`lazy`).
"""

import copy
import inspect
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._system import interrupts

Values = dict[str, Any]
# Where a value is kept: a position in `_owners`, and a name there.
Key = tuple[int, str]

_TEST_SEEDS = [1, 2]
_GRAPH_CHECKS = ("_cuda_graph_capture_health_check", "_accelerator_graph_capture_health_check")
_SET_BY_SCHEDULERS = frozenset(
    {"lr", "momentum", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr"}
)
_NUMBERS = (bool, int, float)
_CONTAINERS = (list, tuple, deque, dict)
_ABSENT = 0  # in `SharedState._table`. Any other kind is a tensor, or the position in _NUMBERS plus 1.
_TENSOR = -1


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def steps_as_in_torch(optimizer: Optimizer) -> bool:
    """Whether this is one of torch's optimizers, or a subclass that keeps its step()."""
    return type(optimizer).step.__module__.startswith("torch.optim.") and any(
        getattr(torch.optim, kind.__name__, None) is kind for kind in type(optimizer).__mro__[:-2]
    )


class State:
    """An optimizer's state, by key. Parameters and groups that are added later are no part of it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._sizes = [len(group["params"]) for group in optimizer.param_groups]
        self._parameter_count = sum(self._sizes)
        self._is_foreign = not steps_as_in_torch(optimizer)

    def _is_per_parameter(self, key: Key) -> bool:
        return key[0] < self._parameter_count

    def _parameters(self, optimizer: Optimizer) -> list[Tensor]:
        groups = zip(optimizer.param_groups, self._sizes, strict=False)
        return [parameter for group, size in groups for parameter in group["params"][:size]]

    def _owners(self, optimizer: Optimizer) -> list[Any]:
        """The dicts that hold state. That of a parameter may be a stand-in, if it has no state yet."""
        states = [optimizer.state.get(parameter, {}) for parameter in self._parameters(optimizer)]
        return states + (_other_owners(optimizer)[: 2 + len(self._sizes)] if self._is_foreign else [])

    def _entries(self, optimizer: Optimizer) -> Iterator[tuple[Key, Any]]:
        return _entries(self._owners(optimizer), self._parameter_count)

    def assign(self, optimizer: Optimizer, values: dict[Key, Any]) -> None:
        parameters, owners = self._parameters(optimizer), self._owners(optimizer)
        for (index, name), value in values.items():
            owner = optimizer.state[parameters[index]] if index < len(parameters) else owners[index]
            if value is None:
                owner.pop(name, None)
            else:
                owner[name] = value

    def outside(self, optimizer: Optimizer) -> dict[Key, Any]:
        """The state that this process has, and that has no home in shared memory."""
        return {key: value for key, value in self._entries(optimizer) if self._is_per_parameter(key)}


class SharedState(State):
    """The homes of an optimizer's state in shared memory. Each process has a copy, which refers to the same.

    `later` has examples of the values that only a step will make.
    """

    def __init__(self, optimizer: Optimizer, later: dict[Key, Any]) -> None:
        super().__init__(optimizer)
        now = dict(self._entries(optimizer))
        values = {key: value for key, value in (later | now).items() if _can_have_home(value)}
        self._keys = list(values)
        self._homes = {
            key: value if key in now else torch.zeros_like(value)
            for key, value in values.items()
            if isinstance(value, Tensor)
        }
        # A count that starts at the first step is 2 after the two steps of the trial.
        self._counts = {key for key, value in later.items() if type(value) is int and value == 2}
        self._from_start = {key for key in self._keys if key in now and self._is_per_parameter(key)}
        # A row for each key: the kind of its value, and the value if it is a number. Then a row for each
        # owner, which says whether a store has been completed for it. A setting stays absent until a step
        # changes it.
        with torch.inference_mode(False):
            rows = len(self._keys) + len(self._owners(optimizer))
            self._table = torch.zeros(rows, 2, dtype=torch.float64, device="cpu")
        self._known: dict[Key, Any] = {key: v for key, v in now.items() if key not in self._from_start}
        self._in_step = False
        self._lengths: list[int] = []
        self.homeless: set[Key] = set()  # what this process's steps have added beside the parameters' state
        self.store(optimizer)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._homes.values(), self._table]

    def serves(self, optimizer: Optimizer, stateless: list[Tensor]) -> bool:
        """Whether every piece of the optimizer's state has a home here."""
        if self._sizes != [len(group["params"]) for group in optimizer.param_groups]:
            return False
        parameters = self._parameters(optimizer)
        prepared = {id(parameters[key[0]]) for key in self._keys if self._is_per_parameter(key)}
        in_place = all(
            self._homes.get(key) is value
            for key, value in self._entries(optimizer)
            if self._is_per_parameter(key) and isinstance(value, Tensor)
        )
        return in_place and all(id(parameter) in prepared for parameter in stateless)

    def has_lost_all_of_a_parameter(self, optimizer: Optimizer) -> bool:
        owners = self._owners(optimizer)
        return any(not owners[index] for index, _ in self._from_start)

    def outside(self, optimizer: Optimizer) -> dict[Key, Any]:
        numbers = set(self._keys) - self._homes.keys()
        return {
            key: value
            for key, value in self._entries(optimizer)
            if (self._is_per_parameter(key) or key in self.homeless)
            and not (value is self._homes.get(key) or (key in numbers and type(value) in _NUMBERS))
        }

    def before_step(self, optimizer: Optimizer) -> None:
        if not self._in_step:  # the hooks run twice if a subclass's step() calls its base's
            self.load(optimizer)
            owners = self._owners(optimizer)
            self._known = {key: owners[key[0]].get(key[1]) for key in self._keys}
            self._lengths = list(map(len, owners))
            self._in_step = True

    def after_step(self, optimizer: Optimizer) -> None:
        self._in_step = False
        self.store(optimizer)
        owners = self._owners(optimizer)
        for index in range(self._parameter_count, len(self._lengths)):
            added = [(index, name) for name in list(owners[index])[self._lengths[index] :]]
            self.homeless.update(key for key in added if key not in self._known)

    def load(self, optimizer: Optimizer) -> None:
        """Give this process's optimizer what any process has stored."""
        if not self._is_foreign:
            return
        first_owner = len(self._keys)
        # The owners are read first. A step may take an owner with any state for one that has all of it.
        is_complete = self._table[first_owner:, 0].tolist()
        values: dict[Key, Any] = {}
        for key, (kind, number) in zip(self._keys, self._table[:first_owner].tolist(), strict=True):
            if kind != _ABSENT and is_complete[key[0]]:
                values[key] = self._homes[key] if kind == _TENSOR else _NUMBERS[int(kind) - 1](number)
            elif kind == _ABSENT and self._is_per_parameter(key) and self._known.get(key) is not None:
                values[key] = None
        self.assign(optimizer, values)
        self._known.update(values)

    def store(self, optimizer: Optimizer, loaded: bool = False) -> list[str]:
        """Store what has changed since `load`. Returns the names of the values that do not fit their homes.

        With `loaded`, the numbers come from a checkpoint, and are stored whether or not they have changed.
        """
        owners, unfit, changed = self._owners(optimizer), [], []
        for row, key in enumerate(self._keys):
            value, known = owners[key[0]].get(key[1]), self._known.get(key)
            if value is not known or (loaded and not isinstance(value, Tensor)):
                # A new value may be the home of another, which is overwritten below.
                is_home = (
                    isinstance(value, Tensor) and value is not self._homes.get(key) and value.is_shared()
                )
                changed.append((row, key, value.clone() if is_home else value, value if loaded else known))
        table = self._table.numpy()
        for row, key, value, known in changed:
            if self._store_one(table[row], key, value, known):
                self._known[key] = value if value is None else self._homes.get(key, value)
                if value is not None:
                    owners[key[0]][key[1]] = self._known[key]
            elif self._is_per_parameter(key):
                unfit.append(key[1])
        for _, (index, _), *_ in changed:
            table[len(self._keys) + index, 0] = True
        return list(dict.fromkeys(unfit))

    def _store_one(self, row: Any, key: Key, value: Any, known: Any) -> bool:
        home = self._homes.get(key)
        if value is None:
            if key in self._from_start:
                return False
            row[:] = _ABSENT, 0
        elif home is not None:
            if value is not home and not copy_into(home, _as_tensor(value, home)):
                return False
            row[0] = _TENSOR
        elif type(value) not in _NUMBERS:
            return False
        else:
            known = 0 if known is None and key in self._counts else known
            # A count is added to, so that steps that other processes have taken meanwhile stay in it.
            is_count = type(value) is type(known) is int and value == known + 1 and (row[0] or not known)
            row[1] = row[1] + 1 if is_count else value
            row[0] = _NUMBERS.index(type(value)) + 1
        return True


def _as_tensor(value: Any, like: Tensor) -> Any:
    """A checkpoint may have a number, or another dtype, where the shared state has a tensor."""
    return torch.as_tensor(value, dtype=like.dtype) if _can_have_home(value) else value


def fits(shared: Tensor | None, value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and shared is not None
        and value.layout == shared.layout == torch.strided
        and (value.shape, value.dtype) == (shared.shape, shared.dtype)
    )


def copy_into(shared: Tensor, value: Any) -> bool:
    """Copy `value` into the shared tensor if it fits, and return whether it did."""
    if does_fit := fits(shared, value):
        shared.detach().copy_(value.detach())
    return does_fit


def _can_have_home(value: Any) -> bool:
    return type(value) in _NUMBERS or isinstance(value, Tensor)


def _other_owners(optimizer: Optimizer) -> list[Any]:
    """The places beside a parameter's own state in which an optimizer may count its steps."""
    return [vars(optimizer), optimizer.state, *optimizer.param_groups]


def _entries(owners: list[Any], parameters: int) -> Iterator[tuple[Key, Any]]:
    for index, owner in enumerate(owners):
        for name, value in owner.items() if isinstance(owner, dict) else ():
            if index < parameters:
                if value is not None:
                    yield (index, name), value
            elif isinstance(name, str) and name not in _SET_BY_SCHEDULERS and _can_have_home(value):
                yield (index, name), value


def containers_among(values: dict[Key, Any]) -> list[str]:
    """The names of the values that are containers, and that a step can therefore change in secret."""
    return sorted({name for (_, name), value in values.items() if isinstance(value, list | deque | dict)})


def fingerprint(value: Any) -> Any:
    """Something that `==` can compare, and that differs once a container or what it holds is replaced."""
    if isinstance(value, _CONTAINERS):
        return [fingerprint(item) for item in (value.values() if isinstance(value, dict) else value)]
    return repr(value) if isinstance(value, int | float | str) else id(value)


def make_initial_state(optimizer: Optimizer, parameters: list[Tensor]) -> dict[Key, Any] | None:
    """Give `parameters` the state that can be made ahead.

    Returns examples of all the state that steps will make, or None if no copy could be stepped.
    """
    for sparse_gradients in (False, True):
        # The step may need a real closure, or the other kind of gradient.
        with interrupts.suppress(Exception), torch.random.fork_rng(devices=[]):
            initial, stepped = _learn_from_copies(optimizer, parameters, sparse_gradients)
            for parameter, state in zip(parameters, initial, strict=False):
                optimizer.state[parameter].update(state)
            states = [stepped.state.get(parameter, {}) for parameter in parameters_of(stepped)]
            return dict(_entries(states + _other_owners(stepped), len(states)))
    return None


def _learn_from_copies(
    optimizer: Optimizer, parameters: list[Tensor], sparse_gradients: bool
) -> tuple[list[Values], Optimizer]:
    initial = _TrialCopy(optimizer, parameters, sparse_gradients).record(seeds=[0])
    lazy = _TrialCopy(optimizer, parameters, sparse_gradients)
    if _same_states(initial, lazy.record(_TEST_SEEDS)):
        # A Python number may have been stored only after its first increment, so also try without numbers.
        tensors = [{name: v for name, v in state.items() if isinstance(v, Tensor)} for state in initial]
        for states in (initial, tensors):
            if _ends_alike(states, _TrialCopy(optimizer, parameters, sparse_gradients), lazy):
                return states, lazy.optimizer
    return [], lazy.optimizer


def _ends_alike(states: list[Values], early: "_TrialCopy", lazy: "_TrialCopy") -> bool:
    """Whether `early`, stepped from `states`, ends as `lazy` did."""
    for state, values in zip(early.states(), copy.deepcopy(states), strict=True):
        state.update(values)
    with interrupts.suppress(KeyError):
        for seed in _TEST_SEEDS:
            early.step(seed)
        same_parameters = all(map(_equal, lazy.parameters, early.parameters))
        return same_parameters and _same_states(lazy.states(), early.states())
    return False


def _same_states(a: list[Values], b: list[Values]) -> bool:
    pairs = zip(a, b, strict=True)
    return all(_equal(value, theirs.get(name)) for ours, theirs in pairs for name, value in ours.items())


class _TrialCopy:
    """A copy of an optimizer and its parameters, without its hooks or a scheduler's wrapper."""

    def __init__(self, optimizer: Optimizer, parameters: list[Tensor], sparse_gradients: bool) -> None:
        self.optimizer: Any = object.__new__(type(optimizer))
        memo = {id(optimizer): self.optimizer}
        for name, value in vars(optimizer).items():
            if name.startswith("_optimizer_") and name.endswith("_hooks"):
                vars(self.optimizer)[name] = OrderedDict()
            elif name != "step":
                vars(self.optimizer)[name] = copy.deepcopy(value, memo)
        # This check of torch's starts CUDA, after which a forked worker could not use it.
        vars(self.optimizer).update(dict.fromkeys(_GRAPH_CHECKS, lambda: None))
        self.parameters = [memo[id(parameter)] for parameter in parameters]
        self.sparse_gradients = sparse_gradients

    def states(self) -> list[Values]:
        return [self.optimizer.state[parameter] for parameter in self.parameters]

    def record(self, seeds: list[int]) -> list[Values]:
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
        step = step.__wrapped__ if getattr(step, "hooked", False) else step
        closure = inspect.signature(step).parameters.get("closure")
        step(
            self.optimizer,
            *([lambda: torch.ones(())] if closure and closure.default is closure.empty else []),
        )


class _Recorder(dict[str, Any]):
    """The state of one parameter, which keeps a copy of the first value stored under each name."""

    def __init__(self) -> None:
        self.first: Values = {}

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
        self.first: dict[Any, Values] = {}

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
    if not isinstance(a, Tensor):
        return True
    return isinstance(b, Tensor) and torch.equal(a.to_dense(), b.to_dense())
