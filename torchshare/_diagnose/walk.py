"""Finds the parts of an object that cannot be pickled, each with its path.

The walk follows what the reducers return, as the pickler would, but as a trial run that moves nothing. It
uses no recursion and visits each object once, so deep and cyclic objects are no trouble.
"""

import itertools
import pickle
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from .._pickling import ATOMS
from .._pickling.by_value import ByValue, is_definition
from .._pickling.message import Message, Rules, during
from .._pickling.trial import Trial
from .._reducers import attributes, hooks, live
from .._system import interrupts

_CHILDREN = ("_modules", "_parameters", "_buffers")
_STRETCH = 1000  # The items of a long container are tried this many at a time.
_MOST_FAILED_TRIALS = 3

Step = tuple[str, Any]  # How to get to an object, and the object.


class Location(NamedTuple):
    obj: Any
    parent: "Location | None"
    step: str
    optional: bool  # If this object fails, a send leaves it out and the message still goes.
    by_value: bool = False  # Functions and classes go by value here, so they need not be importable.

    def child(self, obj: Any, step: str, *, optional: bool = False) -> "Location":
        return Location(obj, self, step, self.optional or optional, self.by_value)

    def path(self) -> str:
        """Returns the path to this object, starting at the outermost Module if there is one.

        Users know the parts of a model by their path within that model.
        """
        chain = [self]
        while chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        steps = [location.step for location in reversed(chain)]
        whole = "".join(steps)
        for depth, location in enumerate(reversed(chain)):
            if isinstance(location.obj, Module):
                inside = "model" + "".join(steps[depth + 1 :])
                return f"{inside} ({whole})" if any(steps[1 : depth + 1]) else inside
        return whole


class Walk:
    def __init__(self, message: Message, *, optional: bool, steps: float = float("inf")) -> None:
        self.message, self.optional, self.steps = Trial(message, message.rules), optional, steps
        # The objects visited so far, by id. Keeping them alive prevents their ids from being reused.
        self.seen: dict[int, Any] = {}
        self.failed: dict[int, Any] = {}
        self.failed_trials = 0
        self.hooks: list[tuple[Location, Any]] = []

    def findings(self, root: object, name: str = "message") -> Iterator[Any]:
        """Yields each location that fails, with its error. For a hook it yields the remedy too."""
        # Optional parts come last, so that an object which is also essential is reported as essential.
        stack, later = (
            [Location(root, None, name, False, isinstance(self.message.rules, ByValue))],
            list[Location](),
        )
        while (stack or later) and self.steps > 0:
            location = (stack or later).pop()
            obj = location.obj
            if id(obj) in self.seen or id(obj) in self.failed:
                continue
            self.seen[id(obj)] = obj
            self.steps -= 1
            try:
                with during(self.message):
                    steps = self._children(obj)
            except Exception as error:
                interrupts.reraise(error)
                self.failed[id(obj)] = self.seen.pop(id(obj), obj)
                yield location, error.with_traceback(None)
                continue
            stack += [location.child(v, step) for step, v in reversed(steps) if type(v) not in ATOMS]
            self._collect_hooks(location)
            if self.optional and isinstance(obj, Tensor):
                named = attributes.optional(obj).items()
                later += [location.child(v, f".{n}", optional=True) for n, v in named if type(v) not in ATOMS]
        yield from self._hook_findings()

    def _children(self, obj: Any) -> list[Step]:
        cls = type(obj)
        if cls in ATOMS:
            return []
        if cls in (list, tuple):
            return [(f"[{index}]", item) for index, item in self._worth_a_look(obj)]
        if cls in (set, frozenset):
            return [("{...}", item) for _, item in self._worth_a_look(obj)]
        if cls is dict:
            return _entries((key, value) for _, key, value in self._worth_a_look(obj, obj.values()))
        if cls is live.WithThreadValues:
            obj.__reduce__()
            return [("", obj.obj)]
        rules = self.message.rules
        if is_definition(obj):
            if (error := self._failure_of(obj, rules)) is not None:
                raise error
            return []
        reduced = NotImplemented if rules.override is None else rules.override(obj)
        if reduced is NotImplemented:
            reduced = self.message.table[cls](obj)
        if isinstance(reduced, str):  # it goes by name
            pickle.dumps(obj)
            return []
        make, arguments, state, items, entries = (*reduced, None, None, None)[:5]
        steps = [("", make), *_arguments(obj, arguments), *_state(obj, state)]
        return steps + self._children(list(items or ())) + _entries(entries or ())

    def _worth_a_look(self, *columns: Any) -> Iterator[tuple[Any, ...]]:
        """Yields `(position, *items)` for the columns, skipping the stretches that are known to pickle."""
        length, rests = len(columns[0]), [iter(column) for column in columns]
        for start in range(0, length, _STRETCH):
            stretch = [list(itertools.islice(rest, _STRETCH)) for rest in rests]
            if length <= _STRETCH or not self._passes(stretch):
                yield from zip(itertools.count(start), *stretch)

    def _passes(self, stretch: list[list[Any]]) -> bool:
        if all(ATOMS.issuperset(map(type, items)) for items in stretch):
            return True
        # Trying a stretch with the pickler is much faster than walking it. But the pickler does not report
        # parts that would only be left out, so it is of no use when those are wanted. Also, through a cycle
        # every stretch may contain the whole message and fail, so the trials stop after a few failures.
        if self.optional or self.failed_trials == _MOST_FAILED_TRIALS:
            return False
        failed = self.message.failure_of(stretch) is not None
        self.failed_trials += failed
        return not failed

    def _collect_hooks(self, location: Location) -> None:
        if (trailer := self.message.trailer) is not None:
            self.hooks += [(location, part) for part in trailer.parts]
            trailer.parts = []

    def _hook_findings(self) -> Iterator[Any]:
        for location, part in self.hooks:
            error = self._failure_of(part.value, ByValue()) if part.what is None or self.optional else None
            if error is not None and part.what is None:
                yield location.child(part.value, f".{part.key}")._replace(by_value=True), error
            elif error is not None:
                step = f"[{part.key}] (the hook {hooks.name_of(part.value)})"
                yield location.child(part.value, step, optional=True), error, part.remedy

    def _failure_of(self, obj: object, rules: Rules) -> Exception | None:
        # The trial skips every object in `seen`, so `obj` itself has to be taken out first.
        self.seen.pop(id(obj), None)
        error = Trial(self.message, rules, self.seen).failure_of(obj)
        if error is None:
            self.seen[id(obj)] = obj
        return error


def _entries(entries: Any) -> list[Step]:
    steps: list[Step] = []
    for key, value in entries:
        label = repr(key) if type(key) in ATOMS or type(key) is tuple else f"<{type(key).__name__}>"
        steps += [(".keys()", key), (f"[{label}]", value)]
    return steps


def _arguments(obj: Any, arguments: Any) -> list[Step]:
    if isinstance(obj, tuple):  # A named tuple is rebuilt from its items, so label them by field or index.
        names = getattr(obj, "_fields", None)
        return [(f".{names[i]}" if names else f"[{i}]", item) for i, item in enumerate(obj)] + [
            ("", arguments)
        ]
    if isinstance(obj, Module):  # A torch.fx module passes its state among the arguments.
        return _state(obj, arguments)
    if isinstance(obj, types.MethodType):
        return [(".__self__", argument) for argument in arguments]
    return [("", argument) for argument in arguments]


def _state(obj: Any, state: Any) -> list[Step]:
    steps: list[Step] = []
    for part in state if type(state) is tuple else (state,):
        if not (isinstance(part, dict) and all(type(name) is str for name in part)):
            steps.append(("", part))
            continue
        for name, value in part.items():
            if isinstance(obj, Module) and name in _CHILDREN and isinstance(value, dict):
                steps += [(_member(obj, key), child) for key, child in value.items()]
            else:
                steps.append((f".{name}", value))
    return steps


def _member(module: Module, name: str) -> str:
    if re.fullmatch(r"\d+", name):
        return f"[{name}]"
    return f".{name}" if name.isidentifier() and not hasattr(type(module), "keys") else f"[{name!r}]"
