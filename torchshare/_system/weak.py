"""A table of weak references whose entries are dropped without running Python code.

Those of `weakref` use a callback in Python. A signal handler can run inside that, and Python then prints the
handler's exception in place of raising it.
"""

import functools
import weakref
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakValues(Generic[T]):
    def __init__(self) -> None:
        self._references: dict[Hashable, weakref.ref[T]] = {}

    def __setitem__(self, key: Hashable, value: T) -> None:
        self._references[key] = weakref.ref(value, functools.partial(self._references.pop, key))

    def get(self, key: Hashable) -> T | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def setdefault(self, key: Hashable, value: T) -> T:
        if (known := self.get(key)) is not None:
            return known
        self[key] = value
        return value

    def pop(self, key: Hashable) -> T | None:
        reference = self._references.pop(key, None)
        return None if reference is None else reference()

    def values(self) -> list[T]:
        return [value for each in self._references.copy().values() if (value := each()) is not None]
