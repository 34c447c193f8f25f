"""How the changes of a feature are checked, made and undone.

A feature is applied whole or not at all. It is left out if a private name that `_compat/names.py` lists
for it is missing, if a feature that it requires is left out, or if a target of its patches is missing or
has other parameters than the replacement. The program then gets stock behaviour, and `doctor` says why.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._compat import probes
from .._system import imports, interrupts

Undo = Callable[[], object]

_ABSENT = object()


class _Mismatch(Exception):
    """The target of a patch is not what the patch was written for."""


class Patch(NamedTuple):
    """Replaces an attribute of a module, or of a class in it.

    The parameters of the replacement are the signature that the target must have. With `*args` and
    `**kwargs` it also serves a target that has gained parameters at the end. The name of a
    positional-only parameter is not compared.
    """

    module: str
    attribute: str
    replace: Callable[
        [Any], Any
    ]  # Takes the stock attribute, and returns the new one, or the same to decline.
    adds: bool = False  # The stock attribute need not exist, and `replace` then gets None.

    def __str__(self) -> str:
        return f"{self.module}.{self.attribute}"

    def start(self) -> Undo:
        path, _, name = self.attribute.rpartition(".")
        owner = probes.find(self.module, path) if path else importlib.import_module(self.module)
        if owner is None or not (self.adds or hasattr(owner, name)):
            raise _Mismatch(f"{self} is missing")
        stock = inspect.getattr_static(owner, name, None)
        new = self.replace(stock)
        if new is stock:
            raise _Mismatch(f"{self} has other code than expected")
        function, model = getattr(new, "__func__", new), getattr(stock, "__func__", stock)
        if inspect.isfunction(function) and not self.adds and not _can_stand_in(function, model):
            raise _Mismatch(f"{self} has another signature than expected")
        if inspect.isfunction(function) and inspect.isroutine(model):
            # Pickle finds a function by its name, and help() and editors show its signature.
            functools.update_wrapper(function, model)
        old = vars(owner).get(name, _ABSENT)
        setattr(owner, name, new)

        def undo() -> None:
            if vars(owner).get(name) is not new:
                # Another library has replaced the attribute since, and its replacement stays.
                return
            if old is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, old)

        return undo


class Action(NamedTuple):
    """Any other change, such as registering a hook."""

    description: str
    start: Callable[[], Undo | None]  # Makes the change, and returns what undoes it.

    def __str__(self) -> str:
        return self.description


class Feature(NamedTuple):
    """Changes that only work together."""

    name: str  # `doctor` shows this name, and it is the feature's key in `_compat/names.py`.
    changes: Sequence[Patch | Action]
    requires: Sequence[str] = ()  # The names of features that come earlier in the table.
    when: str = "torch"  # The feature is applied once this module is imported, by anyone.


class Installation:
    """Features that are in force, or that wait for their module."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self._waiting = list(features)
        self._undo: list[Undo] = []
        for feature in features:
            if feature.when in sys.modules:
                self._apply(feature)
        if self._waiting:
            watcher = imports.Watcher({feature.when for feature in self._waiting}, self._imported)
            sys.meta_path.insert(0, watcher)
            self._undo.append(watcher.remove)

    def undo(self) -> None:
        self._waiting = []
        _unwind(self._undo)

    def _imported(self, module: str) -> None:
        for feature in [feature for feature in self._waiting if feature.when == module]:
            self._apply(feature)

    def _apply(self, feature: Feature) -> None:
        self._waiting.remove(feature)
        probes.report(feature.name, None)
        lacking = [name for name in feature.requires if not probes.works(name)]
        reason = f"it requires the feature {lacking[0]!r}" if lacking else probes.why_not(feature.name)
        probes.report(feature.name, reason or self._start(feature.changes))

    def _start(self, changes: Sequence[Patch | Action]) -> str | None:
        """Makes all of the changes, or makes none and returns the reason."""
        undo: list[Undo] = []
        for change in changes:
            try:
                if (step := change.start()) is not None:
                    undo.append(step)
            except Exception as error:
                _unwind(undo)
                interrupts.reraise(error)
                return str(error) if isinstance(error, _Mismatch) else f"{change} failed with {error!r}"
        self._undo += undo
        return None


def _unwind(undo: list[Undo]) -> None:
    while undo:
        undo.pop()()


def _can_stand_in(new: Any, stock: Any) -> bool:
    """Whether `new` can replace `stock`.

    The parameters that `new` names must match those of `stock`, and `new` must accept all the others too.
    """
    stock = inspect.unwrap(stock)
    if not inspect.isfunction(stock):  # A function written in C does not tell its parameters.
        return callable(stock)
    ours, theirs = new.__code__, stock.__code__
    our_names, their_names = (code.co_varnames[: code.co_argcount] for code in (ours, theirs))
    for place, (our_name, their_name) in enumerate(zip(our_names, their_names, strict=False)):
        by_keyword = place >= max(ours.co_posonlyargcount, theirs.co_posonlyargcount)
        if by_keyword and our_name != their_name and our_name not in ("self", "cls"):
            return False
    if len(our_names) > len(their_names):
        return bool(theirs.co_flags & inspect.CO_VARARGS)
    if len(our_names) < len(their_names) and not ours.co_flags & inspect.CO_VARARGS:
        return False
    keywords = set(theirs.co_varnames[theirs.co_argcount :][: theirs.co_kwonlyargcount])
    keywords -= set(ours.co_varnames[ours.co_argcount :][: ours.co_kwonlyargcount])
    return not keywords or bool(ours.co_flags & inspect.CO_VARKEYWORDS)
