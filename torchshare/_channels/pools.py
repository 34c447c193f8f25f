"""Pool and ProcessPoolExecutor, which pickle a task on a thread of their own."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from multiprocessing.queues import SimpleQueue
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import Tensor

from ..errors import TorchShareError
from . import connections
from .queues import raise_refusal
from .scan import BUDGET, actions, prepare, scan

Method = Callable[..., Any]

_INTEGERS = ("BININT", "BININT1", "BININT2", "LONG1")


def _ready(pool: object, function: Any, arguments: object) -> Any:
    """Move what the task will send. Its function comes first, so that can bring what the arguments need."""
    found = scan((function, arguments), actions, BUDGET)
    if found is None or _runs_on_threads(pool):
        return function
    return prepare(found, function, refuse=False, waits=True)


def submit(stock: Method) -> Method:
    def submit(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return stock(self, _ready(self, fn, (args, kwargs)), *args, **kwargs)

    return submit


def applying(stock: Method) -> Method:
    def apply(self: Any, func: Any, args: Any = (), kwds: Any = {}, *rest: Any, **named: Any) -> Any:  # noqa: B006
        return stock(self, _ready(self, func, (args, kwds)), args, kwds, *rest, **named)

    return apply


def mapping(stock: Method) -> Method:
    def map_(self: Any, func: Any, iterable: Any, *rest: Any, **named: Any) -> Any:
        # Only these are sure to yield all that they hold. A dict yields keys, and a DataLoader batches.
        items = iterable if type(iterable) in (list, tuple, Tensor) else None
        return stock(self, _ready(self, func, items), iterable, *rest, **named)

    return map_


def _runs_on_threads(pool: object) -> bool:
    pools = sys.modules.get("multiprocessing.pool")
    return pools is not None and isinstance(pool, pools.ThreadPool)


def set_up_queues(stock: Method) -> Method:
    """A task or result that the heap cannot deliver would end the worker or the pool's thread: a hang."""

    def _setup_queues(self: Any) -> None:
        stock(self)
        if type(self._inqueue) is SimpleQueue:
            self._inqueue.__class__ = _Tasks
            self._quick_get = functools.partial(_get_result, self._outqueue._reader)

    return _setup_queues


class _Tasks(SimpleQueue):
    def get(self: Any) -> Any:
        with self._rlock:
            data = connections.read_to_load(self._reader)
        try:
            return ForkingPickler.loads(data)
        except TorchShareError as error:
            return *_job_and_index(data), raise_refusal, (error,), {}


def _get_result(reader: Any) -> Any:
    data = connections.read_to_load(reader)
    try:
        return ForkingPickler.loads(data)
    except TorchShareError as error:
        return *_job_and_index(data), (False, error)


def _job_and_index(data: bytes) -> Iterator[int]:
    """A task and a result both start with these two numbers."""
    import pickletools

    opcodes = pickletools.genops(data)
    return itertools.islice((value for code, value, _ in opcodes if code.name in _INTEGERS), 2)  # type: ignore[misc]


def encoding_error(_: object) -> Any:
    """Pool reports a result that cannot be sent as MaybeEncodingError. A refusal is both kinds of error."""

    def __new__(cls: type[Exception], *args: Any) -> Exception:
        refused = args and isinstance(args[0], TorchShareError)
        return Exception.__new__(_refused_result() if refused else cls, *args)

    return staticmethod(__new__)


@functools.cache
def _refused_result() -> type[Exception]:
    from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]

    class RefusedResult(MaybeEncodingError, TorchShareError):
        def __reduce__(self) -> Any:
            return make_refused_result, (self.exc, self.value)

    RefusedResult.__qualname__ = RefusedResult.__name__
    return RefusedResult


def make_refused_result(cause: str, value: str) -> Exception:
    error: Any = _refused_result()(None, None)
    error.args = error.exc, error.value = cause, value
    return error
