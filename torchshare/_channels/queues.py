"""Queue and JoinableQueue, whose feeder thread pickles what `put` has accepted."""

import threading
from collections.abc import Callable
from multiprocessing.queues import JoinableQueue, Queue
from queue import Full
from typing import Any, NoReturn

from .. import _diagnose
from .._message import Message, thread
from .._reducers import Reduced
from ..errors import TorchShareError
from . import connections, express, loader, pickling
from .scan import BUDGET, Found, actions, prepare, scan

_STOCK_ON_ERROR = Queue._on_queue_feeder_error  # type: ignore[attr-defined]
_stock_task_done = JoinableQueue.task_done


def put(stock: Callable[..., None]) -> Callable[..., None]:
    def put(self: Any, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        found = scan(obj, actions, BUDGET)
        # A queue with a way of its own to fail, such as an executor's or loky's, is left to it.
        if found is None or self._on_queue_feeder_error is not _STOCK_ON_ERROR or self._closed:
            stock(self, obj, block, timeout)
        elif found[2] and express.serves(self):
            _put_simple(self, obj, found, block, timeout)
        else:
            stock(self, _prepared(self, obj, found), block, timeout)

    return put


def _put_simple(queue: Any, obj: Any, found: Found, block: bool, timeout: float | None) -> None:
    # The place in the queue comes first: while this waits for one, the feeder catches up.
    if not queue._sem.acquire(False):
        _prepared(queue, obj, found)  # the copy uses the wait, and a refusal does not wait
        if not queue._sem.acquire(block, timeout):
            raise Full
    rest = express.write(queue, obj)
    if rest is None:
        return
    try:
        obj = _prepared(queue, obj, found) if rest is obj else rest
    except BaseException:
        queue._sem.release()
        raise
    with queue._notempty:
        if queue._thread is None:
            queue._start_thread()
        queue._buffer.append(obj)
        queue._notempty.notify()


def _prepared(queue: Any, obj: Any, found: Found) -> Any:
    """What the feeder is to pickle, with its storages moved."""
    waits = bool(queue._buffer)
    if loader.carries_batches(queue._writer):
        return obj[0], prepare(found, obj[1], refuse=False, waits=waits)
    try:
        return prepare(found, obj, refuse=True, waits=waits)
    except TorchShareError as error:
        _diagnose.add_path(error, obj, Message())
        raise


def feed(stock: Any) -> Any:
    def _feed(buffer: Any, notempty: Any, send_bytes: Any, *rest: Any) -> None:
        writer = getattr(send_bytes, "__self__", None)
        if hasattr(writer, "fileno"):
            recover = _deliver_refusal if _STOCK_ON_ERROR in rest else None
            if loader.carries_batches(writer):
                recover = loader.deliver_failure
            thread.route = connections.route_of(writer)._replace(recover=recover)
        stock.__func__(buffer, notempty, lambda data: pickling.write_or_cancel(send_bytes, data), *rest)

    return staticmethod(_feed)


def _deliver_refusal(error: Exception, item: Any) -> object:
    return _Refusal(error) if isinstance(error, TorchShareError) else None


class _Refusal:
    """A message that raises from `get()`."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __reduce__(self) -> Reduced:
        return raise_refusal, (self.error,)


def raise_refusal(error: Exception) -> NoReturn:
    raise error


# A get() that raises has used up an item, and join() would wait for it for ever. So get() marks it done
# itself, and forgives the thread a task_done() for it.
_forgiven = threading.local()


def joinable_get(_: object) -> Callable[..., Any]:
    def get(self: Any, block: bool = True, timeout: float | None = None) -> Any:
        vars(_forgiven).pop(id(self), None)  # type: ignore[call-overload]
        try:
            return Queue.get(self, block, timeout)
        except TorchShareError:
            _stock_task_done(self)
            vars(_forgiven)[id(self)] = self._unfinished_tasks  # type: ignore[index]
            raise

    return get


def task_done(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    def task_done(self: Any) -> None:
        if vars(_forgiven).pop(id(self), None) is not self._unfinished_tasks:  # type: ignore[call-overload]
            stock(self)

    return task_done
