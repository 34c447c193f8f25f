"""Pool and ProcessPoolExecutor, which pickle a task on a thread of their own."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ..errors import TorchShareError
from .scan import BUDGET, actions, prepare, scan


def submitting(stock: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that takes a function and then its arguments."""

    def submit(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        found = scan((args, kwargs), actions, BUDGET)
        if found is not None and not _runs_on_threads(self):
            # The function comes first in the task, so it can bring what its arguments need.
            function = prepare(found, args[0] if args else None, refuse=False)
            args = (function, *args[1:]) if args else args
        return stock(self, *args, **kwargs)

    return submit


def _runs_on_threads(pool: object) -> bool:
    pools = sys.modules.get("multiprocessing.pool")
    return pools is not None and isinstance(pool, pools.ThreadPool)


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
