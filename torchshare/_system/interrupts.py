"""Tells an exception that a signal handler has raised from a failure of the code that it interrupted.

A handler may raise any class, such as TimeoutError, at any point. Code that catches an exception and goes
on must let such a one through, since the program is waiting for it.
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
            del error  # Its traceback holds this frame, and the cycle would keep the message's tensors.


def comes_from_handler(error: BaseException) -> bool:
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = set(map(_code_of, map(signal.getsignal, range(1, signal.NSIG))))
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        frame = entry.tb_next.tb_frame
        # A handler may have replaced itself, so the arguments that it was given count too.
        if frame.f_code in handlers or _was_given(frame, entry.tb_frame):
            return True
        entry = entry.tb_next
    return False


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None)


def _was_given(frame: FrameType, interrupted: FrameType) -> bool:
    """Python calls a handler with the frame that it interrupts, which may end up in its `*args`."""
    # Reading the variables of a frame that is handling the error would make a cycle through its traceback.
    if frame.f_globals.get("__name__", "").startswith("torchshare."):
        return False
    for value in frame.f_locals.values():
        if value is interrupted or (type(value) is tuple and any(item is interrupted for item in value[:4])):
            return True
    return False
