"""What carries a torchshare.Queue in a process that has no heap: a standard queue of encoded messages.

The queue's semaphore counts the free slots, and its pipe holds the messages. A call that waits for either has
no lock and no slot, so it may be killed, and a signal handler may use the queue meanwhile. A process that is
killed while it reads or writes the pipe stops the others, as with any standard queue.
"""

import collections
import functools
import math
import multiprocessing.queues
import os
import time
from collections.abc import Iterator, Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from queue import Empty, Full
from typing import Any, NamedTuple

from .._heap import family
from .._pickling.message import Message
from .._system import interrupts
from ..errors import TorchShareError

_LONGEST_SLEEP = 0.05  # A waiting thread notices within this time that another has closed the queue.
_BATCH_SLEEP = 0.005  # A semaphore cannot wait for several slots at once, so a batch looks again this often.
_FEEDER_DELAY = 0.5  # How long past its time-out a get waits for a message that a feeder has yet to write.

_StandardQueue: Any = multiprocessing.queues.Queue


class _Pipe(_StandardQueue):
    """A standard queue whose feeder thread writes a list of messages each time that it has the write lock."""

    def _reset(self, after_fork: bool = False) -> None:
        super()._reset(after_fork)
        self._send_bytes = functools.partial(_write_each, self._writer)

    def has_room(self, count: int) -> bool:
        return self._sem.get_value() >= count

    def wait_for_room(self, count: int, seconds: float) -> None:
        if count > 1:
            time.sleep(min(seconds, _BATCH_SLEEP))
        elif self._sem.acquire(True, seconds):
            self._sem.release()

    def try_put(self, messages: Sequence[Message]) -> bool:
        slots = 0
        try:
            while slots < len(messages):
                if not self._sem.acquire(False):
                    return False
                slots += 1
            for message in messages:
                message.commit()
            batch = [message.data for message in messages]
            with self._notempty:
                if self._thread is None:
                    self._start_thread()
                self._notempty.notify()
                slots = 0
                self._buffer.append(batch)
            return True
        finally:
            for _ in range(slots):
                self._sem.release()

    def try_get(self, seconds: float) -> bytes | None:
        if not (self._reader.poll(seconds) and self._rlock.acquire(True, seconds)):
            return None
        try:
            if not self._reader.poll():  # Another consumer was faster.
                return None
            data = self._reader.recv_bytes()
            self._sem.release()
            return data
        finally:
            self._rlock.release()


def _write_each(writer: Any, batch: bytes) -> None:
    for data in ForkingPickler.loads(batch):
        writer.send_bytes(data)


class _Failure(NamedTuple):
    """Stands for an item that has failed to load, until a get raises the error."""

    error: BaseException


def _deadline(timeout: float | None) -> float:
    return time.monotonic() + (math.inf if timeout is None else max(timeout, 0))


class PipedTransport:
    """See `heap_queue.Transport`."""

    def __init__(self, maxsize: int) -> None:
        # The locks of this context serve the children of every start method.
        self.pipe = _Pipe(maxsize, ctx=multiprocessing.get_context("spawn"))
        self._maxsize = maxsize
        self._closed = False
        # How many messages count in qsize(), but did not come while a get waited. Their producer may have
        # exited, so later gets do not wait past their time-out for them.
        self._overdue = 0
        # By pid: what get_many has taken and has not returned.
        self._kept: dict[int, collections.deque[Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None:
            raise TorchShareError(
                f"This torchshare.Queue cannot be sent in a message, since it has no heap "
                f"({family.why_no_heap()}). Pass it to a process as an argument when that starts."
            )
        return vars(self) | {"_kept": {}}

    def _kept_here(self) -> collections.deque[Any]:
        return self._kept.setdefault(os.getpid(), collections.deque())

    def _chances(self, count: int, deadline: float) -> Iterator[None]:
        """Yields whenever there is room for `count` messages, and raises `Full` at the deadline."""
        while True:
            self.hold()
            if self.pipe.has_room(count):
                yield
            if not (left := deadline - time.monotonic()) > 0:
                raise Full
            self.pipe.wait_for_room(count, min(left, _LONGEST_SLEEP))

    def wait_for_room(self, count: int, timeout: float | None, /) -> float:
        deadline = _deadline(timeout)
        next(self._chances(count, deadline))
        return deadline - time.monotonic()

    def put(self, message: Message, timeout: float | None, /) -> None:
        self.put_many([message], timeout)

    def put_many(self, messages: Sequence[Message], timeout: float | None, /) -> None:
        for _ in self._chances(len(messages), _deadline(timeout)):
            if self.pipe.try_put(messages):
                return

    def _read(self, deadline: float) -> bytes | None:
        while True:
            self.hold()
            counted = self.pipe.qsize()
            self._overdue = min(self._overdue, counted)
            left = deadline - time.monotonic() + (_FEEDER_DELAY if counted > self._overdue else 0)
            try:
                if (data := self.pipe.try_get(max(0, min(left, _LONGEST_SLEEP)))) is not None:
                    return data
            except (OSError, EOFError):
                self.hold()  # Another thread may have closed the pipe.
                raise
            if not left > 0:
                self._overdue = counted
                return None

    def _take(self, timeout: float | None) -> list[Any]:
        """A list of the next item, or an empty one if none comes in time."""
        if not (kept := self._kept_here()):
            data = self._read(_deadline(timeout))
            return [] if data is None else [ForkingPickler.loads(data)]
        if type(kept[0]) is _Failure:
            raise kept.popleft().error
        return [kept.popleft()]

    def get(self, timeout: float | None, /) -> Any:
        if not (items := self._take(timeout)):
            raise Empty
        return items[0]

    def get_many(self, most: int, timeout: float | None, /) -> list[Any]:
        items, kept = [self.get(timeout)], self._kept_here()
        try:
            most = min(most, 1 + len(kept) + self.pipe.qsize())
            while len(items) < most and (more := self._take(0)):
                items += more
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or interrupts.comes_from_handler(error):
                kept.extendleft(reversed(items))
                raise
            kept.appendleft(_Failure(error))
        return items

    def size(self) -> int:
        self.hold()
        return self.pipe.qsize() + len(self._kept_here())

    def is_full(self) -> bool:
        self.hold()
        return not self.pipe.has_room(1)

    def hold(self) -> None:
        if self._closed:
            raise ValueError("this torchshare.Queue is closed")

    def close(self) -> None:
        self._closed = True
        self._kept.clear()
        self.pipe.close()
