"""What a torchshare.Queue does when the load of an item raises.

The error may be the item's own, and then the item is gone. Or a signal handler has raised it, and then the
item must come with a later get. Only a guess tells the two apart. So the second load runs in a thread of its
own, where no handler runs: what it raises is the item's, and however often handlers raise, it goes on.
"""

import _thread
import dis
import sys
import time
from multiprocessing.reduction import ForkingPickler
from types import TracebackType
from typing import Any

from .._heap import family
from .._system import interrupts
from ..errors import TorchShareError

# An item fails if its second load has run for this many seconds when a handler ends the wait for it, so that
# it cannot hold up the others for ever. Without such a handler, a get waits for as long as the load takes.
_PATIENCE = 5


def is_interrupt(error: BaseException) -> bool:
    """Whether a signal seems to have ended the load of an item. The frame of `get` must be the caller's."""
    # The extension has caught the error, so the traceback lacks the frame of `get`. A handler that ran inside
    # a C function was given that frame, and is recognised by it.
    entry = TracebackType(error.__traceback__, sys._getframe(1), 0, 0)
    if interrupts.comes_from_handler(BaseException().with_traceback(entry)):
        return True
    if not isinstance(error, KeyboardInterrupt):
        return False
    # Python's own handler of Ctrl-C leaves no frame. But its KeyboardInterrupt does not begin at a `raise`
    # statement, as one from the item's code would. If the item caught it and raised another, it is the
    # context of that one.
    while entry.tb_next is not None:
        entry = entry.tb_next
    began_at_raise = entry.tb_frame.f_code.co_code[entry.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return not began_at_raise or isinstance(error.__context__, KeyboardInterrupt)


def load(data: bytes) -> tuple[Any, BaseException | None]:
    """The first load of an item: returns the item and its error, and raises if it is interrupted."""
    try:
        return ForkingPickler.loads(data), None
    except BaseException as error:
        if is_interrupt(error):
            raise
        return None, error


def give_up(data: Any) -> None:
    """Frees what a failed item has in the heaps of other programs."""
    family.cancel_unread(data)


class Reload:
    """The second load of an item. A call waits for it, and returns the item and the error."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._loading, self._done = _thread.allocate_lock(), _thread.allocate_lock()
        self._done.acquire()
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._started: float | None = None

    def __call__(self) -> tuple[Any, BaseException | None]:
        if self._started is None:
            _thread.start_new_thread(self._load, ())
        elif self._outcome is None and time.monotonic() - self._started > _PATIENCE:
            return None, TorchShareError(
                f"An item of this torchshare.Queue is dropped: it had not loaded after {_PATIENCE} s, and "
                "signal handlers keep interrupting get(). Give get() more time, or send a simpler item."
            )
        while self._outcome is None:
            self._done.acquire()
        return self._outcome

    def _load(self) -> None:
        if not self._loading.acquire(False):  # An interrupted call had started a thread already.
            return
        self._started = time.monotonic()
        try:
            self._outcome = ForkingPickler.loads(self._data), None
        except BaseException as error:
            self._outcome = None, error
        self._done.release()
