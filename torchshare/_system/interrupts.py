"""Tells an exception that a signal handler has raised from a failure of the code that it interrupted.

A handler may raise any class, such as TimeoutError, at any point. Code that catches an exception and goes on
must let a handler's exception through, since the program is waiting for it.
"""

import functools
import signal
import threading
from types import CodeType, FrameType
from typing import Any


def reraise(error: BaseException) -> None:
    """Raise `error` again if it comes from a signal handler."""
    if comes_from_handler(error):
        try:
            raise error
        finally:
            # The traceback refers to this frame, so `error` would form a cycle that keeps the message's
            # tensors alive.
            del error


def comes_from_handler(error: BaseException) -> bool:
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = set(map(_code_of, map(signal.getsignal, range(1, signal.NSIG))))
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        frame = entry.tb_next.tb_frame
        # A handler may have replaced itself, and is then missing from `handlers`. It can still be recognised
        # by its arguments.
        if frame.f_code in handlers or _was_given(frame, entry.tb_frame):
            return True
        entry = entry.tb_next
    return False


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None)


def _was_given(frame: FrameType, interrupted: FrameType) -> bool:
    """Whether `frame` was called with `interrupted` as an argument, perhaps within its `*args`.

    Python passes a signal handler the frame that it has interrupted.
    """
    # Skip torchshare's own frames. One of them may be handling the error, and reading its variables would
    # make a reference cycle through the traceback.
    if frame.f_globals.get("__name__", "").startswith("torchshare."):
        return False
    for value in frame.f_locals.values():
        if value is interrupted or (type(value) is tuple and any(item is interrupted for item in value[:4])):
            return True
    return False
