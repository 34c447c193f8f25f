"""The registry of kinds, and the dispatch table that a pickler looks them up in.

A pickler looks up an object's exact class, so a fixed table would miss subclasses of Tensor or Module. This
table finds the reducer for a class when the pickler first asks for it. That is cheaper than calling
`reducer_override` for each object. It is also cheaper than copying all registered reducers for each message,
as ForkingPickler does.
"""

import copyreg
import pickle
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter, methodcaller

from .._system.extension import native
from . import Reducer

# ForkingPickler's reducers. Programs change this dict directly, so it is read anew for each message.
registered: dict[type, Reducer] = getattr(ForkingPickler, "_extra_reducers", {})
# The reducer for each class and its subclasses, unless the program has registered one. The first fit wins.
KINDS: dict[type, Reducer] = {}

_BY_NAME = attrgetter("__qualname__")
_DEFAULTS = [methodcaller("__reduce_ex__", protocol) for protocol in range(pickle.HIGHEST_PROTOCOL + 1)]


def reducer_of_kind(cls: type) -> Reducer | None:
    for base, reducer in KINDS.items():
        if issubclass(cls, base):
            return reducer
    return None


class Table(dict[type, Reducer]):
    protocol = pickle.DEFAULT_PROTOCOL

    def find(self, cls: type) -> Reducer:
        reducer = registered.get(cls) or copyreg.dispatch_table.get(cls) or reducer_of_kind(cls)
        if reducer is None:
            reducer = _BY_NAME if issubclass(cls, type) else _DEFAULTS[self.protocol]
        self[cls] = reducer
        return reducer

    # A pickler takes a KeyError from this look-up to mean that there is no reducer, and so would swallow one
    # that a signal handler raises. `find_or_defer` calls `find`, and turns such an error into a reducer that
    # raises it.
    __missing__ = find if native is None else native.find_or_defer
