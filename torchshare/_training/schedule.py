"""Makes the copies of an optimizer's settings, and of its schedulers, behave as one.

Every process has its own copy of the parameter groups and the schedulers. Shared memory holds how many steps
each worker has taken, and a record: the number of steps that the schedulers have followed so far, and every
value that they or the monitor have changed.

Before an optimizer step, a worker locks the record and loads it. It steps its schedulers once for each step
that nobody has accounted for yet, and stores the record again. So the schedulers take one step for each
optimizer step, however many workers there are.

Loading and storing cost several times as much as a scheduler's step. So when there are several workers, each
skips this while its settings are only a few steps old, and for a few more steps if the record is locked.
"""

import copy
import functools
import pickle
import random
import types
from collections import deque
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._system.shared_memory import SharedBytes, SharedValue
from ..errors import TorchShareError
from .reach import Item, walk

# The positions in ScheduleMemory.integers. Each worker's number of steps follows them.
_WRITES, _EDITS, _STEPS = range(3)
# A worker's settings may be this many steps of each other worker behind. The allowance starts at 0 and grows
# by one in each _STEPS_TO_EARN_LAG steps, since schedules change fastest at their start.
_MOST_LAG, _STEPS_TO_EARN_LAG = 16, 128
# A worker waits for the record's lock only once it is this many more steps of each other worker behind.
_LAG_WHILE_LOCKED = 4
_LARGEST_CONTAINER = 1000  # a larger container is not passed on, and must not change
_CONTAINERS = (list, tuple, set, deque, dict)
_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)
_NOT_SETTINGS = ("params", "param_names")
_MISSING = object()
_KEEP_IT_SMALL = "Keep what changes during the run in numbers, strings, or small lists and dicts of them."

Key = tuple[int, str]  # a position in Schedule._namespaces(), and a name there


class ScheduleMemory(NamedTuple):
    integers: SharedBytes
    record: SharedValue

    @classmethod
    def create(cls, workers: int) -> "ScheduleMemory":
        return cls(SharedBytes(8 * (_STEPS + workers)), SharedValue())


class Settings:
    """The values in an optimizer's parameter groups, and in its schedulers."""

    def __init__(self, optimizer: Optimizer, schedulers: list[Any]) -> None:
        self.optimizer: Any = optimizer
        self.schedulers = schedulers
        self.parts = _parts_of(schedulers)
        self._attributes = [vars(part) for part in self.parts]

    def _namespaces(self) -> list[dict[str, Any]]:
        return self._attributes + self.optimizer.param_groups

    def _entries(self) -> Iterator[tuple[Key, Any]]:
        for index, namespace in enumerate(self._namespaces()):
            yield from (((index, n), value) for n, value in namespace.items() if n not in _NOT_SETTINGS)

    def read(self) -> dict[Key, Any]:
        return {key: value for key, value in self._entries() if _is_setting(value)}

    def assign(self, values: dict[Key, Any]) -> None:
        namespaces = self._namespaces()
        for (index, name), value in values.items():
            if name == "lr" and type(value) is Tensor and type(namespaces[index].get(name)) is Tensor:
                namespaces[index][name].copy_(value)  # a compiled step holds on to this tensor
            else:
                namespaces[index][name] = value

    def make_private(self) -> None:
        """In a worker: copy the tensors among the settings, or else all workers would decay one rate."""
        namespaces = self._namespaces()
        for (index, name), value in self.read().items():
            if any(isinstance(each, Tensor) for _, each in walk([("", value)], _items_of)):
                namespaces[index][name] = copy.deepcopy(value)


class Schedule(Settings):
    """One process's copy of the settings, which follows the record."""

    def __init__(self, optimizer: Optimizer, schedulers: list[Any], memory: ScheduleMemory) -> None:
        super().__init__(optimizer, schedulers)
        self.memory = memory
        self._integers = memory.integers.words
        self._steps = self._integers[_STEPS:]
        self._position = 0  # how many optimizer steps this copy has followed
        self._writes_seen = 0
        # The keys of the values that the record holds. A value that a step rebinds is added when that
        # happens. A change in place cannot be noticed, so every mutable value is here from the start.
        self._recorded = {
            key for key, value in self._entries() if schedulers and self._is_mutable(key, value)
        }

    def _is_mutable(self, key: Key, value: Any) -> bool:
        if key[0] >= len(self._attributes):
            return key[1] == "lr" and isinstance(value, Tensor)
        return not (value is None or isinstance(value, Number | str | tuple)) and _is_setting(value)

    def _load(self) -> None:
        writes = self._integers[_WRITES]
        self._position, values = self.memory.record.read() or (0, {})
        self.assign(values)
        self._recorded.update(values)
        self._writes_seen = writes

    def _store(self) -> None:
        namespaces = self._namespaces()
        values = {key: namespaces[key[0]][key[1]] for key in self._recorded if key[1] in namespaces[key[0]]}
        self.memory.record.write((self._position, values))
        self._writes_seen = self._integers[_WRITES] = self._integers[_WRITES] + 1

    def _catch_up(self) -> bool:
        """Step the schedulers up to the workers' total. Return whether they took any step."""
        total = sum(self._steps)
        if total:
            self.optimizer._opt_called = True  # or else torch warns that a scheduler is stepped too early
        if not self.schedulers or total == self._position:
            return False
        namespaces = self._namespaces()
        before = list(map(dict.copy, namespaces))
        while self._position < total:
            for scheduler in self.schedulers:
                scheduler.step()
            self._position += 1
        for index, namespace in enumerate(namespaces):
            old = before[index]
            for name, value in namespace.items():
                if old.get(name, _MISSING) is not value and (index, name) not in self._recorded:
                    _require_setting("A step of the scheduler", name, value)
                    self._recorded.add((index, name))
        return True


class WorkerSchedule(Schedule):
    """A worker's copy, which follows the record at each `optimizer.step()`."""

    def attach(self, rank: int) -> None:
        self._edits_seen = 0
        self._epochs = self._read_epochs()
        self._unrecorded = self._read_unrecorded()
        self._others = len(self._steps) - 1
        self._current_until = 0  # the total of steps up to which this copy needs no refresh
        inner, steps, alone = self.optimizer.step, self._steps, self._others == 0

        # This wraps step(), since a step hook would run twice if a subclass's step() calls its base's.
        @functools.wraps(type(self.optimizer).step)
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            self._refresh()
            result = inner(*args, **kwargs)
            steps[rank] += 1
            if alone:  # the worker then reads the same rates between its steps as a plain loop does
                self._refresh()
            return result

        if hasattr(inner, "_wrapped_by_lr_sched"):
            vars(step)["_wrapped_by_lr_sched"] = True
        self.optimizer.step = types.MethodType(step, self.optimizer)

    def refuse_own_steps(self) -> None:
        if self._read_epochs() != self._epochs:
            raise TorchShareError(
                "This worker has stepped a scheduler that hogwild() steps for all workers, since it was "
                "given as scheduler=. Remove scheduler.step() from the training function."
            )

    def refuse_unrecorded_changes(self) -> None:
        """Raise if the schedulers' steps have changed something that the other workers did not get."""
        for key, value in self._read_unrecorded().items():
            if value != self._unrecorded.get(key):
                raise TorchShareError(
                    f"A step of the scheduler has changed {key[1]!r}, which cannot be passed to every "
                    f"worker. {_KEEP_IT_SMALL}"
                )

    def _read_unrecorded(self) -> dict[Key, Any]:
        entries = ((key, value) for key, value in self._entries() if key[0] < len(self._attributes))
        return {key: _contents(value) for key, value in entries if key not in self._recorded}

    def _read_epochs(self) -> list[Any]:
        return [getattr(scheduler, "last_epoch", None) for scheduler in self.schedulers]

    def _refresh(self) -> None:
        overdue = sum(self._steps) - self._current_until if self.schedulers else 0
        edited = self._integers[_EDITS] != self._edits_seen
        if overdue > 0 or edited:
            self.memory.record.locked(self._follow, wait=edited or overdue > _LAG_WHILE_LOCKED * self._others)

    def _follow(self) -> None:
        self.refuse_own_steps()
        try:
            edits = self._integers[_EDITS]
            if self._integers[_WRITES] != self._writes_seen:
                self._load()
            self._edits_seen = edits
            if self._catch_up():
                self._store()
            lag = min(self._position // _STEPS_TO_EARN_LAG, _MOST_LAG)
            self._current_until = self._position + lag * self._others
        finally:
            self._epochs = self._read_epochs()


class ParentSchedule(Schedule):
    """The parent's copy, which is the user's own optimizer and schedulers."""

    def __init__(self, optimizer: Optimizer, schedulers: list[Any], memory: ScheduleMemory) -> None:
        super().__init__(optimizer, schedulers, memory)
        self._groups = len(optimizer.param_groups)
        self.take_snapshot()

    def exchange(self, meanwhile: Callable[[], None]) -> None:
        """Bring this copy up to the workers' total, and pass on what has changed in it since the snapshot.

        `meanwhile` is called again and again while a worker has the lock.
        """
        if edits := self._edits():
            # The monitor has changed this copy, which stood at an earlier step than the record may by now.
            # The steps since then are taken again on top of the change, so that neither undoes the other.
            self._recorded.update(edits)
            self._catch_up()
        while not self.memory.record.locked(self._overwrite if edits else self._follow, wait=False):
            meanwhile()

    def _follow(self) -> None:
        self._load()
        if self._catch_up():
            self._store()

    def _overwrite(self) -> None:
        self._recorded.update((self.memory.record.read() or (0, {}))[1])
        self._catch_up()
        self._store()
        self._integers[_EDITS] += 1

    def take_snapshot(self) -> None:
        self._snapshot = {key: _comparable(value) for key, value in self._entries()}

    def _edits(self) -> dict[Key, Any]:
        if len(self.optimizer.param_groups) != self._groups:
            raise TorchShareError(
                "The monitor has added or removed a parameter group, which running workers cannot follow. "
                "Call run.stop(), change the optimizer, and call hogwild() again."
            )
        edits = {k: v for k, v in self._entries() if _comparable(v) != self._snapshot.get(k, _MISSING)}
        for (_, name), value in edits.items():
            _require_setting("The monitor", name, value)
        return edits


def _parts_of(schedulers: list[Any]) -> list[Any]:
    """The objects that hold a schedule's state: schedulers, inner schedulers and callable objects."""

    def is_part(obj: Any) -> bool:
        if isinstance(obj, type | types.FunctionType | types.MethodType | nn.Module | Optimizer):
            return False
        is_scheduler = hasattr(obj, "optimizer") and hasattr(obj, "step")
        return hasattr(obj, "__dict__") and (is_scheduler or callable(obj))

    def within(path: str, obj: Any) -> list[Item]:
        if is_part(obj):
            return list(vars(obj).items())
        return _items_of(path, obj) if type(obj) in (list, tuple) else []

    return [obj for _, obj in walk([("", each) for each in schedulers], within) if is_part(obj)]


def _items_of(path: str, obj: Any) -> list[Item]:
    if not isinstance(obj, _CONTAINERS) or len(obj) > _LARGEST_CONTAINER:
        return []
    return [(path, item) for item in (obj.values() if isinstance(obj, dict) else obj)]


def _is_setting(value: Any) -> bool:
    """Whether `value` is a number, a string, None, a random generator, or a small container of them."""
    if isinstance(value, _CONTAINERS):
        return len(value) <= _LARGEST_CONTAINER and all(_is_setting(item) for _, item in _items_of("", value))
    if isinstance(value, Tensor):
        return value.numel() <= _LARGEST_CONTAINER and not value.requires_grad
    if isinstance(value, numpy.ndarray):
        return value.size <= _LARGEST_CONTAINER and not value.dtype.hasobject
    return value is None or isinstance(value, (Number, str, numpy.bool_, *_GENERATORS))


def _comparable(value: Any) -> Any:
    """Return a copy of a setting that `==` can compare, or the identity of a value that is no setting."""
    return _contents(value, depth=100) if _is_setting(value) else (object, id(value))


def _contents(value: Any, depth: int = 2) -> Any:
    """Return what `==` can compare of any value, down to `depth` levels of containers."""
    if value is None or isinstance(value, Number | str | numpy.bool_):
        return repr(value)  # unlike NaN, its text equals itself
    if isinstance(value, Tensor | numpy.ndarray) and _is_setting(value):
        return repr(value.tolist())
    if isinstance(value, _GENERATORS):
        return value.get_state().tolist() if isinstance(value, torch.Generator) else pickle.dumps(value)
    if depth and isinstance(value, dict):
        return {key: _contents(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, _CONTAINERS):
        return [_contents(item, depth - 1) for item in value]
    return id(value)


def _require_setting(who: str, name: str, value: Any) -> None:
    if not _is_setting(value):
        raise TorchShareError(
            f"{who} has set {name!r} to a {type(value).__name__}, which cannot be passed to every worker. "
            f"{_KEEP_IT_SMALL}"
        )
