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
import types
from collections.abc import Iterator
from numbers import Number
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ...errors import TorchShareError
from ..sharing.contents import Item, items_of, walk
from ..sharing.optimizer_extras import is_scalar_tensor
from .memory import SharedArray, SharedValue

# The positions in ScheduleMemory.integers. Each worker's number of steps follows them.
_WRITES, _EDITS, _STEPS = range(3)
# A worker's settings may be this many steps of each other worker behind. The allowance starts at 0 and grows
# by one in each _STEPS_TO_EARN_LAG steps, since schedules change fastest at their start.
_MOST_LAG, _STEPS_TO_EARN_LAG = 16, 128
# A worker waits for the record's lock only once it is this many more steps of each other worker behind.
_LAG_WHILE_LOCKED = 4
_LARGEST_CONTAINER = 1000  # a larger container is assumed never to change
_NOT_SETTINGS = ("params", "param_names")
_MISSING = object()

Key = tuple[int, str]  # a position in Schedule._namespaces(), and a name there


class ScheduleMemory(NamedTuple):
    integers: SharedArray
    record: SharedValue

    @classmethod
    def create(cls, workers: int) -> "ScheduleMemory":
        return cls(SharedArray.create(_STEPS + workers), SharedValue.create())


class Schedule:
    """One process's copy of an optimizer's settings and schedulers."""

    def __init__(self, optimizer: Optimizer, schedulers: list[Any], memory: ScheduleMemory) -> None:
        self.optimizer: Any = optimizer
        self.schedulers = schedulers
        self.memory = memory
        self._integers = memory.integers.view("q")
        self._steps = self._integers[_STEPS:]
        self._position = 0  # how many optimizer steps this copy has followed
        self._writes_seen = 0
        self.parts = _parts_of(schedulers)
        self._attributes = [vars(part) for part in self.parts]
        # The keys of the values that the record holds. A value that a step rebinds is added when that
        # happens. A change in place cannot be noticed, so every mutable value is here from the start.
        self._recorded = {
            key for key, value in self._entries() if schedulers and self._is_mutable(key, value)
        }

    def _namespaces(self) -> list[dict[str, Any]]:
        return self._attributes + self.optimizer.param_groups

    def _entries(self) -> Iterator[tuple[Key, Any]]:
        for index, namespace in enumerate(self._namespaces()):
            yield from (((index, n), value) for n, value in namespace.items() if n not in _NOT_SETTINGS)

    def _is_mutable(self, key: Key, value: Any) -> bool:
        if key[0] >= len(self._attributes):
            return key[1] == "lr" and isinstance(value, Tensor)
        return isinstance(value, list | dict | set | Tensor) and _is_setting(value)

    def _load(self) -> None:
        self._writes_seen = self._integers[_WRITES]
        self._position, values = self.memory.record.read() or (0, {})
        self._assign(values)

    def _assign(self, values: dict[Key, Any]) -> None:
        namespaces = self._namespaces()
        for (index, name), value in values.items():
            if name == "lr" and type(value) is Tensor and type(namespaces[index].get(name)) is Tensor:
                namespaces[index][name].copy_(value)  # a compiled step holds on to this tensor
            else:
                namespaces[index][name] = value
        self._recorded.update(values)

    def _store(self) -> None:
        namespaces = self._namespaces()
        self.memory.record.write(
            (self._position, {key: namespaces[key[0]][key[1]] for key in self._recorded})
        )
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
        for _ in range(total - self._position):
            for scheduler in self.schedulers:
                scheduler.step()
        self._position = total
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

    def followed_settings(self) -> set[tuple[int, str]]:
        """The group's number and the name of each setting that a scheduler or the monitor has changed."""
        first_group = len(self._attributes)
        return {(index - first_group, name) for index, name in self._recorded if index >= first_group}

    def _read_epochs(self) -> list[Any]:
        return [getattr(scheduler, "last_epoch", None) for scheduler in self.schedulers]

    def _refresh(self) -> None:
        integers, record = self._integers, self.memory.record
        overdue = sum(self._steps) - self._current_until if self.schedulers else 0
        edited = integers[_EDITS] != self._edits_seen
        if overdue <= 0 and not edited:
            return
        if not record.acquire(wait=edited or overdue > _LAG_WHILE_LOCKED * self._others):
            return
        try:
            self.refuse_own_steps()
            self._edits_seen = integers[_EDITS]
            if integers[_WRITES] != self._writes_seen:
                self._load()
            if self._catch_up():
                self._store()
            lag = min(self._position // _STEPS_TO_EARN_LAG, _MOST_LAG)
            self._current_until = self._position + lag * self._others
        finally:
            self._epochs = self._read_epochs()
            record.release()


class ParentSchedule(Schedule):
    """The parent's copy, which is the user's own optimizer and schedulers."""

    def __init__(self, optimizer: Optimizer, schedulers: list[Any], memory: ScheduleMemory) -> None:
        super().__init__(optimizer, schedulers, memory)
        self._groups = len(optimizer.param_groups)
        self._snapshot = self._take_snapshot()

    def exchange(self) -> None:
        """Bring this copy up to the workers' total, and pass on what the monitor has changed in it."""
        edits = self._edits()
        with self.memory.record:
            self._load()
            stepped = self._catch_up()
            if edits:
                self._assign(edits)
                self._integers[_EDITS] += 1
            if stepped or edits:
                self._store()
        self._snapshot = self._take_snapshot()

    def _take_snapshot(self) -> dict[Key, Any]:
        return {key: _comparable(value) for key, value in self._entries()}

    def _edits(self) -> dict[Key, Any]:
        if len(self.optimizer.param_groups) != self._groups:
            raise TorchShareError(
                "The monitor has added or removed a parameter group, which running workers cannot follow. "
                "Call run.stop(), change the optimizer, and call hogwild() again."
            )
        edits = {k: v for k, v in self._entries() if _comparable(v) != self._snapshot.get(k, _MISSING)}
        for (_, name), value in edits.items():
            _require_setting("The monitor", name, value)
        return copy.deepcopy(edits)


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
        return (
            list(items_of(obj) or ()) if type(obj) in (list, tuple) and len(obj) <= _LARGEST_CONTAINER else []
        )

    return [obj for _, obj in walk([("", each) for each in schedulers], within) if is_part(obj)]


def _is_setting(value: Any) -> bool:
    """Whether `value` is a number, a string, None, a tensor of one element, or a small container of them."""
    if isinstance(value, list | tuple | set | dict):
        items = value.values() if isinstance(value, dict) else value
        return len(value) <= _LARGEST_CONTAINER and all(map(_is_setting, items))
    return value is None or isinstance(value, Number | str) or is_scalar_tensor(value)


def _comparable(value: Any) -> Any:
    """Return a copy of a setting that `==` can compare, or the identity of a value that is no setting."""
    if not _is_setting(value):
        return object, id(value)
    if isinstance(value, Tensor):
        return value.item()
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    return list(map(_comparable, value)) if isinstance(value, list | tuple | set) else value


def _require_setting(who: str, name: str, value: Any) -> None:
    if not _is_setting(value):
        raise TorchShareError(
            f"{who} has set {name!r} to a {type(value).__name__}, which cannot be passed to every worker. "
            "Keep what changes during the run in numbers, strings, or small lists and dicts of them."
        )
