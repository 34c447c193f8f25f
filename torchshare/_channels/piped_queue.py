"""What carries a torchshare.Queue in a process that has no heap: a standard queue of encoded messages.

A process that is killed while it has one of the locks here stops the others, as with any standard queue.
"""

import collections
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from queue import Empty, Full
from typing import Any

from .._heap import family
from .._message import Message
from ..errors import TorchShareError

_LONGEST_SLEEP = 0.05


class PipedTransport:
    """See `heap_queue.Transport`."""

    def __init__(self, maxsize: int) -> None:
        context = multiprocessing.get_context("spawn")  # Its locks serve the children of every start method.
        self.pipe = context.Queue()
        self._maxsize = maxsize
        self._changed = context.Condition(context.Lock())
        # The messages that nobody has claimed. It counts those too that a feeder thread has yet to write.
        self._size = context.Semaphore(0)
        self._closed = False
        self._kept: dict[int, collections.deque[Any]] = {}  # By pid: the items of a get_many that has raised.

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None:
            raise TorchShareError(
                f"This torchshare.Queue cannot be sent in a message, since it has no heap "
                f"({family.why_no_heap()}). Pass it to a process as an argument when that starts."
            )
        return vars(self) | {"_kept": {}}

    def _wait(self, ready: Callable[[], bool], timeout: float | None, error: type[Exception]) -> float:
        """Returns what is left of the time-out. The caller has the condition's lock."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self.hold() is None and not ready():
            if not (left := deadline - time.monotonic()) > 0:
                raise error
            self._changed.wait(min(left, _LONGEST_SLEEP))
        return deadline - time.monotonic()

    def _has_room(self, count: int) -> bool:
        return not self._maxsize or self._size.get_value() + count <= self._maxsize

    def _kept_here(self) -> collections.deque[Any]:
        return self._kept.setdefault(os.getpid(), collections.deque())

    def wait_for_room(self, count: int, timeout: float | None, /) -> float:
        with self._changed:
            return self._wait(lambda: self._has_room(count), timeout, Full)

    def put(self, message: Message, timeout: float | None, /) -> None:
        self.put_many([message], timeout)

    def put_many(self, messages: Sequence[Message], timeout: float | None, /) -> None:
        with self._changed:
            self._wait(lambda: self._has_room(len(messages)), timeout, Full)
            for message in messages:
                message.commit()
                self.pipe.put(message.data)
                self._size.release()
            self._changed.notify_all()

    def get(self, timeout: float | None, /) -> Any:
        if kept := self._kept_here():
            return kept.popleft()
        with self._changed:
            self._wait(lambda: self._size.acquire(False), timeout, Empty)
            self._changed.notify_all()
        return ForkingPickler.loads(self.pipe.get())

    def get_many(self, most: int, timeout: float | None, /) -> list[Any]:
        items = [self.get(timeout)]
        try:
            for _ in range(min(most - 1, self.size())):
                items.append(self.get(0))
        except Empty:
            pass
        except BaseException:
            self._kept_here().extendleft(reversed(items))
            raise
        return items

    def size(self) -> int:
        self.hold()
        return self._size.get_value() + len(self._kept_here())

    def is_full(self) -> bool:
        self.hold()
        return not self._has_room(1)

    def hold(self) -> None:
        if self._closed:
            raise ValueError("this torchshare.Queue is closed")

    def close(self) -> None:
        self._closed = True
        self._kept.clear()
        self.pipe.close()
