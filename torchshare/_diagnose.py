"""Where in an object a send fails: `check()`, and the path that a failed send carries.

The walk follows what the reducers return, as the pickler would, in a dry message. It is iterative, so
depth and cycles do not trouble it.
"""

import gc
import operator
import pickle
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from . import _message
from ._config import options
from ._message import Message
from ._reducers import ATOMS, attributes, hooks, live, rehearsal, remedies
from ._reducers.by_value import ByValue
from ._reducers.table import Table
from ._system import interrupts
from .errors import TorchShareError

_CHILDREN = ("_modules", "_parameters", "_buffers")
_MAX_STEPS_AFTER_FAILURE = 200_000
_STRETCH, _PLAIN_DEPTH = 1000, 6
_PLAIN_DATA = ATOMS | {list, tuple, dict, set, frozenset}
_AT = "It is at "

Step = tuple[str, Any]  # how to get to an object, and the object


class Place(NamedTuple):
    obj: Any
    parent: "Place | None"
    step: str
    optional: bool  # what fails here is left out, and the message goes on
    by_value: bool = False  # functions and classes need no name here

    def child(self, obj: Any, step: str, *, optional: bool = False) -> "Place":
        return Place(obj, self, step, self.optional or optional, self.by_value or type(self.obj) is ByValue)

    def path(self) -> str:
        """Named from the outermost module, where there is one, since that is how users know it."""
        chain = [self]
        while chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        steps = [place.step for place in reversed(chain)]
        whole = "".join(steps)
        for depth, place in enumerate(reversed(chain)):
            if isinstance(place.obj, Module):
                inside = "model" + "".join(steps[depth + 1 :])
                return f"{inside} ({whole})" if any(steps[1 : depth + 1]) else inside
        return whole


class Problem(NamedTuple):
    path: str
    cause: str
    remedy: str
    dropped: bool  # a send would leave it out with a warning, rather than fail

    def __str__(self) -> str:
        verdict = "would be dropped" if self.dropped and not options.strict else "cannot cross"
        return f"{self.path} {verdict}: {_sentence(self.cause)} {self.remedy}".rstrip()


class Report:
    """What `check` found. `ok` is true if everything would arrive; `str(report)` tells the rest."""

    def __init__(self, problems: list[Problem]) -> None:
        self._problems = problems

    @property
    def ok(self) -> bool:
        return not self._problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(map(str, self._problems)) or "ok: everything can cross"


def check(obj: object) -> Report:
    """Find everything in `obj` that cannot go to another process, or would be dropped. Moves nothing."""
    message = Message().part(dry=True)
    problems = [_problem(*finding) for finding in _Walk(message, optional=True).findings(obj)]
    if not any(not problem.dropped for problem in problems):
        error = rehearsal.failure_of(obj, message)  # what only the whole shows, such as its depth
        if error is not None:
            problems.append(_problem(Place(obj, None, "message", False), error))
    return Report(problems)


def add_path(error: Exception, obj: object, message: Message, root: str = "message") -> None:
    """Say in the error's own text where in `obj` it arose."""
    interrupts.reraise(error)
    if isinstance(error, RecursionError | MemoryError) or _AT in str(error):
        return
    walk = _Walk(message.part(dry=True), optional=False, steps=_MAX_STEPS_AFTER_FAILURE)
    text = str(error)
    places = (
        place for place, found in walk.findings(obj, root) if (type(found), str(found)) == (type(error), text)
    )
    place = next(places, None)
    if place is None or place.parent is None:
        return
    addition = f"{_AT}{place.path()}. {_remedy(place, error)}".rstrip()
    if error.args == (text,):
        error.args = (f"{_sentence(text)} {addition}",)
    if addition not in str(error):  # its text is not its one argument
        error.add_note(addition)


def _sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else f"{text}."


def _problem(place: Place, error: Exception, remedy: str | None = None) -> Problem:
    cause = str(error) if isinstance(error, TorchShareError) else f"{type(error).__name__}: {error}"
    return Problem(place.path(), cause, remedy or _remedy(place, error), place.optional)


def _remedy(place: Place, error: Exception) -> str:
    return remedies.remedy_for(place.obj, error, by_value=place.by_value)


class _Walk:
    def __init__(self, message: Message, *, optional: bool, steps: float = float("inf")) -> None:
        self.message, self.optional, self.steps = message, optional, steps
        message.table = Table()
        self.seen: dict[int, Any] = {}  # keeps them alive, so that no id comes twice
        self.failed: dict[int, Any] = {}
        self.hooks: list[tuple[Place, Any]] = []

    def findings(self, root: object, name: str = "message") -> Iterator[Any]:
        """Yields each place that fails with its error, and with a remedy where the place does not tell."""
        # What may be left out comes last, since an object that is also essential counts as that.
        stack, later = [Place(root, None, name, False)], list[Place]()
        while (stack or later) and self.steps > 0:
            place = (stack or later).pop()
            obj = place.obj
            if id(obj) in self.seen or id(obj) in self.failed:
                continue
            self.seen[id(obj)] = obj
            self.steps -= 1
            try:
                with _message.during(self.message):
                    steps = self._children(obj, by_value=place.by_value)
            except Exception as error:
                interrupts.reraise(error)
                self.failed[id(obj)] = self.seen.pop(id(obj), obj)
                yield place, error.with_traceback(None)
                continue
            stack += [place.child(v, step) for step, v in reversed(steps) if type(v) not in ATOMS]
            self._collect_hooks(place)
            if self.optional and isinstance(obj, Tensor):
                named = attributes.optional(obj).items()
                later += [place.child(v, f".{n}", optional=True) for n, v in named if type(v) not in ATOMS]
        yield from self._hook_findings()

    def _children(self, obj: Any, *, by_value: bool = False) -> list[Step]:
        cls = type(obj)
        if cls in ATOMS:
            return []
        if cls in (list, tuple):
            return [(f"[{index}]", obj[index]) for index in _worth_a_look(obj)]
        if cls in (set, frozenset):
            items = list(obj)
            return [("{...}", items[index]) for index in _worth_a_look(items)]
        if cls is dict:
            keys, values = list(obj), list(obj.values())
            return _entries((keys[index], values[index]) for index in _worth_a_look(keys, values))
        if cls is live.WithThreadValues:
            obj.__reduce__()
            return [("", obj.obj)]
        if cls is ByValue:
            return [("", obj.obj)]
        if by_value and isinstance(obj, type | types.FunctionType | types.ModuleType):
            if (error := self._failure_by_value(obj)) is not None:
                raise error
            return []
        reduced = "" if isinstance(obj, type | types.FunctionType) else self.message.table[cls](obj)
        if isinstance(reduced, str):  # it goes by name
            pickle.dumps(obj)
            return []
        make, arguments, state, items, entries = (*reduced, None, None, None)[:5]
        steps = [("", make), *_arguments(obj, arguments), *_state(obj, state)]
        return steps + self._children(list(items or ())) + _entries(entries or ())

    def _collect_hooks(self, place: Place) -> None:
        if self.message.hooks is not None:
            pending, self.message.hooks.pending = self.message.hooks.pending, []
            self.hooks += [(place, entry) for entry in pending]

    def _hook_findings(self) -> Iterator[Any]:
        for place, (noted, key, hook, _) in self.hooks:
            error = self._failure_by_value(hook) if noted.required or self.optional else None
            if error is not None and noted.required:
                yield place.child(hook, f".{key}")._replace(by_value=True), error
            elif error is not None:
                step = f"[{key}] (the hook {hooks.name_of(hook)})"
                yield place.child(hook, step, optional=True), error, hooks.REMEDY

    def _failure_by_value(self, obj: object) -> Exception | None:
        from ._reducers.code import ValuePickler

        self.seen.pop(id(obj), None)  # what has been seen is not tried again
        with _message.during(self.message):
            error = ValuePickler(rehearsal.Sink(), pickle.DEFAULT_PROTOCOL, self.seen).rehearse(obj)
        if error is None:
            self.seen[id(obj)] = obj
        return error


def _worth_a_look(*columns: Any) -> Iterator[int]:
    """The positions in long sequences, but for stretches that hold only plain data."""
    for start in range(0, len(columns[0]), _STRETCH):
        if not all(_is_plain_data(column[start : start + _STRETCH]) for column in columns):
            yield from range(start, min(start + _STRETCH, len(columns[0])))


def _is_plain_data(level: Any) -> bool:
    """Whether these are atoms, or shallow containers of them. It takes about as long as pickling them."""
    for _ in range(_PLAIN_DEPTH):
        classes = set(map(type, level))
        if classes <= ATOMS:
            return True
        if not classes <= _PLAIN_DATA or sum(map(operator.length_hint, level)) > _STRETCH * _STRETCH:
            return False
        level = gc.get_referents(*level)
    return False


def _entries(entries: Any) -> list[Step]:
    steps: list[Step] = []
    for key, value in entries:
        label = repr(key) if type(key) in ATOMS or type(key) is tuple else f"<{type(key).__name__}>"
        steps += [(".keys()", key), (f"[{label}]", value)]
    return steps


def _arguments(obj: Any, arguments: Any) -> list[Step]:
    if isinstance(obj, tuple):  # a named one is made from its items
        names = getattr(obj, "_fields", None)
        return [(f".{names[i]}" if names else f"[{i}]", item) for i, item in enumerate(obj)] + [
            ("", arguments)
        ]
    if isinstance(obj, Module):  # torch.fx passes the state here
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
