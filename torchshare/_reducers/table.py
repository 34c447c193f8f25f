"""The dispatch table of one pickler, filled as the types come up.

A pickler looks up an object's exact class, so a fixed table would miss subclasses of Tensor or Module. This
table finds the reducer for a class when the pickler first asks for it. That is cheaper than calling
`reducer_override` for each object. It is also cheaper than copying all registered reducers for each message,
as ForkingPickler does.
"""

import copyreg
import pickle
from operator import attrgetter, methodcaller

from .._system.extension import native
from . import Reducer, kinds
from . import registered as registered

_BY_NAME = attrgetter("__qualname__")
_DEFAULTS = [methodcaller("__reduce_ex__", protocol) for protocol in range(pickle.HIGHEST_PROTOCOL + 1)]


class Table(dict[type, Reducer]):
    protocol = pickle.DEFAULT_PROTOCOL
    by_value = False  # Whether its pickler can send classes and functions that have no importable name.

    def find(self, cls: type) -> Reducer:
        reducer = registered.get(cls) or copyreg.dispatch_table.get(cls) or kinds.inherited(cls)
        if reducer is None:
            reducer = _BY_NAME if issubclass(cls, type) else _DEFAULTS[self.protocol]
        self[cls] = reducer
        return reducer

    # A pickler takes a KeyError from this look-up to mean that there is no reducer, and so would swallow one
    # that a signal handler raises. `find_or_defer` calls `find`, and turns such an error into a reducer that
    # raises it.
    __missing__ = find if native is None else native.find_or_defer


def table_for(protocol: int | None) -> Table:
    table = Table()
    if protocol is not None:
        table.protocol = pickle.HIGHEST_PROTOCOL if protocol < 0 else protocol
    return table
