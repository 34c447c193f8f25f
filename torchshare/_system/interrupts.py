"""Tells an exception that a signal handler has raised from a failure of the code that it interrupted.

A handler may raise any class, such as TimeoutError, at any point. Code that catches an exception and goes on
must let a handler's exception through, since the program is waiting for it.

Python calls a handler with two arguments: the signal's number, and the frame that it interrupts. An exception
is a handler's if its traceback passes through such a call.
"""

import functools
import gc
import inspect
import itertools
import signal
from _signal import getsignal  # That of `signal` swallows any ValueError.
from types import FrameType, TracebackType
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


class suppress:
    """Like `contextlib.suppress`, but it never swallows what a signal handler has raised."""

    def __init__(self, *classes: type[BaseException]) -> None:
        self._classes = classes

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        return isinstance(error, self._classes) and not comes_from_handler(error)


def comes_from_handler(error: BaseException) -> bool:
    entry = error.__traceback__
    while entry is not None:
        if _is_handler(entry.tb_frame):
            return True
        entry = entry.tb_next
    return False


def in_handler() -> bool:
    """Whether the caller runs inside a signal handler."""
    frame = inspect.currentframe()
    while frame is not None and not _is_handler(frame):
        frame = frame.f_back
    return frame is not None


def _is_handler(frame: FrameType) -> bool:
    # Skip torchshare's own frames. One of them may be handling the error, and reading its variables would
    # make a reference cycle through the traceback.
    if frame.f_back is None or frame.f_globals.get("__name__", "").startswith("torchshare."):
        return False
    code, variables = frame.f_code, frame.f_locals
    names = code.co_varnames[: code.co_argcount]
    arguments: list[Any] = [variables[name] for name in names if name in variables]
    if code.co_flags & inspect.CO_VARARGS:
        rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
    if any(type(number) is int and given is frame.f_back for number, given in itertools.pairwise(arguments)):
        return True
    # The handler may have deleted or reassigned its arguments.
    return any(_runs_in(frame, getsignal(number)) for number in range(1, signal.NSIG))


def _runs_in(frame: FrameType, handler: Any) -> bool:
    while isinstance(handler, functools.partial):
        handler = handler.func
    function = handler if hasattr(handler, "__code__") else type(handler).__call__
    if getattr(function, "__code__", None) is not frame.f_code:
        return False
    # All functions that one decorator wraps have the same code, but they close over different variables.
    cells = zip(frame.f_code.co_freevars, map(gc.get_referents, function.__closure__ or ()), strict=True)
    return all(frame.f_locals.get(name) is value for name, held in cells for value in held)
