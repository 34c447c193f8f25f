"""Pool, ProcessPoolExecutor, DataLoader and managers. The first two pickle a task on their own thread."""

import functools
import gc
import inspect
import os
import queue
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._heap import family
from .._pickling.message import Rules
from .._system import allocator, imports, interrupts, signals
from ..errors import TorchShareError
from . import routes
from .scan import BUDGET, actions, prepare, scan

Method = Callable[..., Any]

_IDLE_SECONDS = 0.01


def _ready(pool: object, function: Any, arguments: object) -> Any:
    """Moves the task's storages. Returns its function, which may be wrapped to bring thread-local data."""
    found = scan((function, arguments), actions, BUDGET)
    if not any(found) or _runs_on_threads(pool):
        return function
    return prepare(found, function, refuse=False, waits=True)


def submit(stock: Method) -> Method:
    def submit(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._call_queue, "_thread", True) is None:  # The feeder reads the route when it starts.
            _assign(self._call_queue, "objects", rules=_rules_for(self._mp_context))
        return stock(self, _ready(self, fn, (args, kwargs)), *args, **kwargs)

    return submit


def applying(stock: Method) -> Method:
    def apply(self: Any, func: Any, args: Any = (), kwds: Any = {}, *rest: Any, **named: Any) -> Any:  # noqa: B006
        return stock(self, _ready(self, func, (args, kwds)), args, kwds, *rest, **named)

    return apply


def mapping(stock: Method) -> Method:
    def map_(self: Any, func: Any, iterable: Any, *rest: Any, **named: Any) -> Any:
        # Only these classes are scanned, since iterating them yields all that they hold. A dict yields only
        # its keys, and a DataLoader yields batches in place of its data set.
        items = iterable if type(iterable) in (list, tuple, Tensor) else None
        return stock(self, _ready(self, func, items), iterable, *rest, **named)

    return map_


def _runs_on_threads(pool: object) -> bool:
    pools = sys.modules.get("multiprocessing.pool")
    return pools is not None and isinstance(pool, pools.ThreadPool)


def set_up_queues(stock: Method) -> Method:
    def _setup_queues(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        _assign(self._inqueue, "tasks", rules=_rules_for(self._ctx))
        _assign(self._outqueue, "results")

    return _setup_queues


def worker_loop(stock: Method) -> Method:
    def _worker_loop(
        kind: Any, dataset: Any, indices: Any, batches: Any, /, *rest: Any, **named: Any
    ) -> None:
        # A full collection would write to every object that a fork has inherited, and so copy their pages.
        gc.freeze()
        _assign(batches, "batches")
        indices.get = functools.partial(_get_or_rest, indices.get)
        call = inspect.signature(stock).bind(kind, dataset, indices, batches, *rest, **named)
        if "init_fn" in call.arguments and signals.handled():
            call.arguments["init_fn"] = functools.partial(_survive_signals, call.arguments["init_fn"])
        stock(*call.args, **call.kwargs)

    return _worker_loop


def _get_or_rest(get: Method, *args: Any, **kwargs: Any) -> Any:
    """A loader's worker that is ahead has time to return the memory of the samples that it has stacked."""
    with interrupts.suppress(queue.Empty):
        return get(timeout=_IDLE_SECONDS)
    allocator.return_freed_memory_if_rested()
    return get(*args, **kwargs)


def _survive_signals(init: Method | None, worker: int) -> None:
    """This takes the place of `worker_init_fn`, since torch sets its own handlers just before that."""
    signals.obey_only_parent(signals.handled())
    if init is not None:
        init(worker)


def serve_client(stock: Method) -> Method:
    """A manager's replies end with the connection, since it ends only once the client has gone."""

    def serve_client(self: Any, conn: Any) -> None:
        _hold = None
        with interrupts.suppress(TorchShareError):
            if (heap := family.home()) is not None:
                _hold = heap.open_channel(os.fstat(conn.fileno()).st_ino)
                routes.assign(conn, channel=_hold.name())
        stock(self, conn)

    return serve_client


def _rules_for(context: Any) -> type[Rules] | None:
    """The rules for tasks. Workers that are not forked lack what a notebook has defined."""
    if context.get_start_method() == "fork":
        return None
    with imports.lock:
        from .._pickling import by_value, script
    return by_value.ForChild if script.child_lacks_definitions() else None


def _assign(channel: Any, cargo: str, **fields: Any) -> None:
    if hasattr(channel, "_writer"):
        routes.assign(channel._writer, cargo=cargo, **fields)
