"""The dispatch table of one pickler, filled as the types come up.

A pickler looks a type up exactly, so subclasses of Tensor or Module would pass it by. `__missing__`
settles each type once a message, which is cheaper than a `reducer_override` for each object, and than
the copy of all registered reducers that ForkingPickler makes for each message.
"""

import copyreg
import pickle
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter, methodcaller

from .._extension import native
from . import Reducer, kinds

registered: dict[type, Reducer] = getattr(ForkingPickler, "_extra_reducers", {})

_BY_NAME = attrgetter("__qualname__")
_DEFAULTS = [methodcaller("__reduce_ex__", protocol) for protocol in range(pickle.HIGHEST_PROTOCOL + 1)]


class Table(dict[type, Reducer]):
    protocol = pickle.DEFAULT_PROTOCOL
    by_value = False  # its pickler sends classes and functions that have no name

    def find(self, cls: type) -> Reducer:
        reducer = registered.get(cls) or copyreg.dispatch_table.get(cls) or kinds.inherited(cls)
        if reducer is None:
            reducer = _BY_NAME if issubclass(cls, type) else _DEFAULTS[self.protocol]
        self[cls] = reducer
        return reducer

    # A pickler takes a KeyError to mean that there is no reducer, even if a signal handler has raised it.
    __missing__ = find if native is None else native.find_or_defer


def table_for(protocol: int | None) -> Table:
    table = Table()
    if protocol is not None:
        table.protocol = pickle.HIGHEST_PROTOCOL if protocol < 0 else protocol
    return table
