"""`put` and `get` of multiprocessing's queues.

As on stock Python, `Queue.put` runs none of the program's pickling code, and never waits for the pipe. But
handing the GIL to the feeder and back costs more than all the rest of a small send. So `put` encodes a
message itself if that is small and runs no code of the program. It also writes the message, if the feeder is
idle and the pipe has room.

A method that another library wrapped before the import is still called. Its messages then take the standard
library's way to the pipe, and are pickled by torchshare's reducers all the same.
"""

import select
import threading
import types
from collections.abc import Callable
from multiprocessing.queues import JoinableQueue, Queue
from queue import Empty, Full
from typing import Any

from .. import _diagnose
from .._pickling.message import Message, Route
from .._reducers import arrays
from .._system import interrupts
from .._system.extension import native
from ..errors import TorchShareError
from . import connections, replaced, routes, sending
from .feeder import REPORTS_BY_PRINTING
from .scan import BUDGET, actions, prepare, scan

Method = Callable[..., Any]

# Once this many items wait for the feeder, `put` stops encoding and queues the objects themselves, as stock
# Python does. Their pickles could take far more memory.
_MOST_ENCODED_AHEAD = 16
_ROUTE = "_torchshare_route"

_stock_task_done = JoinableQueue.task_done


def put(stock: Method) -> Method:
    wrapped = replaced.method(stock)
    counts_tasks = not wrapped and stock.__qualname__.startswith("JoinableQueue")

    def put(self: Any, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        # A queue that handles pickling errors in its own way, such as an executor's or loky's, keeps the
        # stock `put`.
        if wrapped or self._closed or self._on_queue_feeder_error is not REPORTS_BY_PRINTING:
            return stock(self, obj, block, timeout)
        if native is None:
            may_wait = block and timeout is None
            return stock(self, _prepared(self, obj) if may_wait or not self.full() else obj, block, timeout)
        reservation = native.new_reservation(self, self._unfinished_tasks if counts_tasks else None)
        try:
            if not reservation.take(block, timeout):
                raise Full
            message = _encoded_early(self, obj)
            if message is None or not reservation.write(
                arrays.padded(message) if message.copied else message.data, message.pins
            ):
                item = message or _prepared(self, obj)
                if self._thread is None:
                    with self._notempty:
                        if self._thread is None:
                            self._start_thread()
                reservation.hand_over(item)
        finally:
            reservation.cancel()
        return None

    return put


def _encoded_early(queue: Any, obj: Any) -> Message | None:
    """The message for `obj`, or None if the feeder is to encode it."""
    route = queue.__dict__.get(_ROUTE) or _route_if_standard(queue)
    if not route or len(queue._buffer) >= _MOST_ENCODED_AHEAD or replaced.pickling():
        return None
    # An array is still in the processor's cache now, and once it is copied the next one can
    # reuse its memory. But if the feeder is busy, the pipe may be full and copies would fill the heap.
    copy_arrays = queue._thread is None or bool(queue._notempty._waiters)
    return sending.encode_plain(obj, route, copy_arrays)


def _route_if_standard(queue: Any) -> Route | None:
    """The queue's route, or None if the program has changed how the queue writes.

    The answer is remembered once the feeder runs, since that reads the queue's attributes only at its start.
    """
    writer = queue._writer
    if type(queue) not in (Queue, JoinableQueue) or replaced.connection(writer):
        return None
    route = routes.of_queue(writer, "items") if queue._send_bytes == writer.send_bytes else None
    if queue._thread is not None:
        setattr(queue, _ROUTE, route)
    return route


def _prepared(queue: Any, obj: Any) -> Any:
    """What the feeder is to pickle, with its storages moved."""
    found = scan(obj, actions, BUDGET)
    if not any(found):
        return obj
    waits = bool(queue._buffer)
    if routes.of(queue._writer).cargo == "batches":  # A DataLoader's worker must not raise.
        return obj[0], prepare(found, obj[1], refuse=False, waits=waits)
    try:
        return prepare(found, obj, refuse=True, waits=waits)
    except TorchShareError as error:
        _diagnose.add_path(error, obj, Message())
        raise


def get(stock: Method) -> Method:
    wrapped = replaced.method(stock)

    def get(self: Any, block: bool = True, timeout: float | None = None) -> Any:
        reader = self._reader
        end = connections.about_to_load(reader)
        # Gevent and eventlet replace select.poll, so that other greenlets run during the wait.
        waits_as_usual = type(getattr(select, "poll", None)) is types.BuiltinFunctionType
        if (
            wrapped
            or self._closed
            or not waits_as_usual
            or replaced.pickling()
            or replaced.connection(reader)
            or self._recv_bytes != reader.recv_bytes
        ):
            return stock(self, block, timeout)
        data = native.read_message(
            reader, self._rlock, self._sem, timeout if block else 0, end.hold if end else None
        )
        if data is None:
            raise Empty
        return sending.load(data)

    return get


def simple_put(stock: Method) -> Method:
    wrapped = replaced.method(stock)

    def put(self: Any, obj: object) -> None:
        route = routes.of_queue(self._writer, "objects")
        if wrapped or replaced.pickling():
            return sending.in_the_programs_way(route, stock, self, obj)
        return sending.write(sending.encode(obj, route), self._writer, self._wlock)

    return put


def simple_get(stock: Method) -> Method:
    wrapped = replaced.method(stock)

    def get(self: Any) -> Any:
        end = connections.about_to_load(self._reader)
        if wrapped or replaced.pickling() or replaced.connection(self._reader):
            return stock(self)
        return sending.load(
            native.read_message(self._reader, self._rlock, None, None, end.hold if end else None)
        )

    return get


# A get() that raises has used up an item, and join() would wait for it for ever. So get() marks the item
# done itself. The program may still call task_done() for it, so that thread's next such call is ignored.
_forgiven = threading.local()


def joinable_get(stock: Method) -> Method:
    inherits = "get" not in vars(JoinableQueue)  # Otherwise another library has put a wrapper there.

    def get(self: Any, block: bool = True, timeout: float | None = None) -> Any:
        vars(_forgiven).pop(id(self), None)  # type: ignore[call-overload]
        try:
            return (Queue.get if inherits else stock)(self, block, timeout)
        except TorchShareError as error:
            interrupts.reraise(error)
            _stock_task_done(self)
            vars(_forgiven)[id(self)] = self._unfinished_tasks  # type: ignore[index]
            raise

    return get


def task_done(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    def task_done(self: Any) -> None:
        if vars(_forgiven).pop(id(self), None) is not self._unfinished_tasks:  # type: ignore[call-overload]
            stock(self)

    return task_done
