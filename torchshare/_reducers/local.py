"""`Local`: a resource that each process builds for itself."""

from __future__ import annotations

import functools
import os
import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Generic, TypeVar, final

from .._pickling import Reduced
from .._pickling.message import current
from .._pickling.trailer import Slot, put_off
from .._system import forks
from .._system.weak import WeakValues
from ..errors import TorchShareError
from . import hooks

T = TypeVar("T")

_lock = forks.lock()
_known: WeakValues[Local[Any]] = WeakValues()
# This keeps a Local that has arrived and was then built, so that the next message with it finds its value.
# In a forked child it also keeps the parent's values: dropping one would flush or close the parent's file.
_kept: list[object] = []


@final
class Local(Generic[T]):
    """Stands for a file, lock or connection in an object that is sent to other processes.

    Only `factory` travels, by value if it is a lambda or a closure. `get()` calls it once in each process.
    """

    def __init__(self, factory: Callable[[], T]) -> None:
        if not callable(factory):
            raise TorchShareError(
                f"Local takes a function that builds the resource, not a {type(factory).__name__}: "
                "for example Local(lambda: open('log.txt', 'a'))."
            )
        self._set_up(os.urandom(16), OrderedDict(factory=factory), arrived=False)

    def __init_subclass__(cls) -> None:
        raise TypeError("Only a Local's factory travels, so it has no subclasses: keep one in an attribute.")

    def _set_up(self, identity: bytes, recipe: OrderedDict[str, Any], *, arrived: bool) -> None:
        self._identity, self._recipe, self._arrived = identity, recipe, arrived
        self._built: list[T] = []
        self._building = threading.RLock()
        with _lock:
            _known[identity] = self

    def get(self) -> T:
        """This process's resource, built on the first call."""
        with self._building:
            if not self._built:
                self._built.append(self._recipe["factory"]())
                if self._arrived:
                    _kept.append(self)
            return self._built[0]

    def __repr__(self) -> str:
        return f"torchshare.Local({self._recipe.get('factory')!r})"

    def __deepcopy__(self, memo: Any) -> Local[T]:
        return self

    def __copy__(self) -> Local[T]:
        return self

    def __reduce__(self) -> Reduced:
        import cloudpickle

        return load_local, (self._identity, cloudpickle.dumps(self._recipe))


def reduce_local(local: Local[Any]) -> Reduced:
    # The factory follows as a hook does, since it may close over the object that holds this Local.
    hooks.note(local._recipe, current(), functools.partial(put_off, what=None, remedy=""))
    return make_local, (local._identity, local._recipe)


def make_local(identity: bytes, recipe: OrderedDict[str, Any]) -> Local[Any]:
    with _lock:
        local = _known.get(identity)
        if local is None:
            local = Local.__new__(Local)
            local._set_up(identity, recipe, arrived=True)
        elif isinstance(local._recipe["factory"], Slot):
            # An earlier message with this Local failed to load, so the factory never arrived.
            local._recipe = recipe
        return local


def load_local(identity: bytes, recipe: bytes) -> Local[Any]:
    """Saved pickles refer to this function by name, so its name and its arguments must not change."""
    return make_local(identity, pickle.loads(recipe))


def _forget_values() -> None:
    for local in _known.values():
        _kept.extend(local._built)
        local._built, local._building = [], threading.RLock()


forks.in_child(_forget_values)
