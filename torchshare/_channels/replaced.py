"""Whether the program has replaced a part of multiprocessing. If it has, its replacement is called."""

import functools
import operator
import pickle
from multiprocessing import connection as _connection
from multiprocessing import queues as _queues
from multiprocessing import reduction as _reduction
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

from .._system.extension import native

_WAYS = "send_bytes", "_send_bytes", "_send", "recv_bytes", "_recv_bytes", "_recv"
_ways_of = operator.attrgetter(*_WAYS)
_methods_of = operator.itemgetter("loads", "__init__", "dump", "dumps")
_PICKLER, _CONNECTION, _QUEUES, _REDUCTION = map(vars, (ForkingPickler, _connection, _queues, _reduction))
_loads = pickle.loads
_approved: tuple[Any, ...] = ()  # The pickler's methods, if pickling() last found them unchanged.


def pickling() -> bool:
    """Whether the program has put another class in ForkingPickler's place, or has changed how it works.

    The standard library's channels then pickle and load in the program's way, which may still call
    torchshare's reducers. It is also true after `uninstall()`.
    """
    global _approved
    in_place = (
        ForkingPickler
        is _QUEUES.get("_ForkingPickler")
        is _CONNECTION.get("_ForkingPickler")
        is _REDUCTION["ForkingPickler"]
    )
    if not in_place or "dump" not in _PICKLER or "reducer_override" in _PICKLER:
        return True
    if (methods := _methods_of(_PICKLER)) == _approved:
        return False
    changed = methods[0] is not _loads or any(map(method, methods[1:]))
    _approved = () if changed else methods
    return changed


def method(function: Any) -> bool:
    """Whether a method is neither the standard library's nor torchshare's.

    Its globals tell, since a wrapper may copy the name and the module of the function that it wraps.
    """
    function = getattr(function, "__func__", function)
    home = function.__globals__.get("__name__", "") if type(function) is FunctionType else ""
    return not home.startswith(("multiprocessing.", "torchshare."))


def connection(conn: Any) -> bool:
    """Whether the extension must leave the connection's descriptor alone, and its methods be called."""
    plain = native is not None and type(conn) is Connection and vars(conn).keys().isdisjoint(_WAYS)
    return not plain or _any_method(_ways_of(Connection))


@functools.cache
def _any_method(methods: tuple[Any, ...]) -> bool:
    return any(map(method, methods))
