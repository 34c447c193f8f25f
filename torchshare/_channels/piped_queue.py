"""What carries a torchshare.Queue in a process that has no heap: a standard queue of encoded messages.

The standard queue's pipe holds the messages, and a few shared numbers say how many there are and whose turn
it is. A semaphore could not do that: on macOS its value cannot be read, and is at most 32,767. A call that
waits has no lock and no slot, so it may be killed, and a signal handler may use the queue meanwhile. A
process that is killed while it puts or takes an item can stop the others, as with any standard queue.
"""

import collections
import functools
import math
import multiprocessing.heap
import multiprocessing.queues
import os
import pickle
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from queue import Empty, Full
from typing import Any

from .._heap import family
from .._pickling.message import Message
from .._system import interrupts
from ..errors import TorchShareError
from . import loading

# All of these are in seconds.
_LONGEST_SLEEP = 0.02  # A waiter notices within this time a lost wake-up, or that the queue was closed.
_FEEDER_DELAY = 0.5  # How long past its time-out a get waits for a message that a feeder has yet to write.
_WAIT_BEFORE_TURN, _LIFE_OF_TURN = 0.02, 0.25  # TURN in csrc/queue/queue.h explains turns.

# The places of the shared numbers. The pickled errors of items that get_many has put back follow them.
_PUTS, _GETS, _SLEEPERS, _OWNER, _SINCE, _RENEWED, _WANTED, _FROM, _FAILURES, _ERROR_BYTES = range(10)
_ERRORS_AT, _SHARED_BYTES, _LONGEST_ERROR = 128, 256 << 10, 4 << 10

# The locks of this context serve the children of every start method.
_CONTEXT = multiprocessing.get_context("spawn")
_StandardQueue: Any = multiprocessing.queues.Queue


class _Pipe(_StandardQueue):
    """A standard queue whose feeder thread writes a list of messages at a time. It ignores its semaphore."""

    def __init__(self) -> None:
        # The standard queue has no lock for writers on Windows.
        self._batch_lock = _CONTEXT.Lock()
        super().__init__(ctx=_CONTEXT)

    def __getstate__(self) -> Any:
        return self._batch_lock, super().__getstate__()

    def __setstate__(self, state: Any) -> None:
        self._batch_lock = state[0]
        super().__setstate__(state[1])

    def _reset(self, after_fork: bool = False) -> None:
        super()._reset(after_fork)
        self._send_bytes = functools.partial(_write_each, self._writer, self._batch_lock)

    def try_put(self, messages: Sequence[Message], counts: "_Counts") -> bool:
        batch = [message.data for message in messages]
        with self._notempty:
            if self._thread is None:
                self._start_thread()
            self._notempty.notify()
            with counts.lock:
                if not counts.has_room(len(batch)):
                    return False
                for message in messages:
                    message.commit()
                counts.numbers[_PUTS] += len(batch)
                self._buffer.append(batch)  # No signal handler runs between the count and this.
        return True

    def try_get(self, seconds: float, counts: "_Counts") -> bytes | None:
        if not (self._reader.poll(seconds) and self._rlock.acquire(True, seconds)):
            return None
        try:
            if not self._reader.poll():  # Another consumer was faster.
                return None
            data = self._reader.recv_bytes()
            counts.numbers[_GETS] += 1
            return data
        finally:
            self._rlock.release()


def _write_each(writer: Any, lock: Any, batch: bytes) -> None:
    with lock:
        for data in ForkingPickler.loads(batch):
            writer.send_bytes(data)


class _Counts:
    """The numbers that all processes share. `lock` guards the puts and errors, and the pipe's the gets."""

    def __init__(self, maxsize: int) -> None:
        self.__setstate__(
            (maxsize, multiprocessing.heap.Arena(_SHARED_BYTES), _CONTEXT.RLock(), _CONTEXT.Semaphore(0))
        )

    def __getstate__(self) -> tuple[Any, ...]:
        return self._state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._state = self._maxsize, arena, lock, self._bell = state
        self.lock = lock._semlock  # Its wrapper is Python code, where a signal handler could leave it locked.
        self._bytes = arena.buffer
        self._thread = threading.local()
        self.numbers: Any = memoryview(arena.buffer)[:_ERRORS_AT].cast("d")

    def in_pipe(self) -> int:
        gets = self.numbers[_GETS]
        return int(self.numbers[_PUTS] - gets)

    def size(self) -> int:
        return self.in_pipe() + int(self.numbers[_FAILURES])

    def has_room(self, count: int) -> bool:
        numbers, kept = self.numbers, 0
        if self._has_turn() and numbers[_OWNER] != _this_thread() and count > self.count_freed(0):
            kept = min(numbers[_GETS] - numbers[_FROM], numbers[_WANTED])
        return not self._maxsize or self.size() + count + kept <= self._maxsize

    def count_freed(self, change: int) -> int:
        """How many more items the calling thread has taken than it has put in, after `change`."""
        self._thread.freed = min(max(0, getattr(self._thread, "freed", 0) + change), self._maxsize)
        return self._thread.freed

    def _has_turn(self) -> bool:
        return self.numbers[_OWNER] != 0 and time.monotonic() - self.numbers[_RENEWED] < _LIFE_OF_TURN

    def wait_for_room(self, count: int, seconds: float, since: float) -> None:
        numbers = self.numbers
        if time.monotonic() - since >= _WAIT_BEFORE_TURN:
            # This takes no lock, so that a waiter may be killed. A race only mixes up whose turn it is.
            if not self._has_turn() or (since < numbers[_SINCE] and numbers[_OWNER] != _this_thread()):
                numbers[_OWNER], numbers[_SINCE], numbers[_FROM] = _this_thread(), since, numbers[_GETS]
            if numbers[_OWNER] == _this_thread():
                numbers[_WANTED], numbers[_RENEWED] = count, time.monotonic()
        numbers[_SLEEPERS] = 1
        if not self.has_room(count):
            self._bell.acquire(True, seconds)

    def end_turn(self) -> None:
        if self.numbers[_OWNER] == _this_thread():
            self.numbers[_OWNER] = 0

    def ring(self) -> None:
        if self.numbers[_SLEEPERS]:
            self.numbers[_SLEEPERS] = 0
            self._bell.release()

    def put_back(self, error: BaseException) -> bool:
        """Leave an item's error for the next get of any process. False if there is no room for it."""
        pickled = _portable(error)
        with self.lock:
            return self._store_errors([*self._errors(), pickled])

    def take_error(self) -> BaseException | None:
        if not self.numbers[_FAILURES]:
            return None
        with self.lock:
            errors = self._errors()
            self._store_errors(errors[1:])
        return pickle.loads(errors[0]) if errors else None

    def _errors(self) -> list[bytes]:
        end = _ERRORS_AT + int(self.numbers[_ERROR_BYTES])
        return pickle.loads(self._bytes[_ERRORS_AT:end]) if self.numbers[_FAILURES] else []

    def _store_errors(self, errors: list[bytes]) -> bool:
        data = pickle.dumps(errors)
        count, length = len(errors), len(data)
        if _ERRORS_AT + length > _SHARED_BYTES:
            return False
        self._bytes[_ERRORS_AT : _ERRORS_AT + length] = data
        self.numbers[_ERROR_BYTES], self.numbers[_FAILURES] = length, count
        return True


def _this_thread() -> int:
    return hash((os.getpid(), threading.get_ident())) % 2**52 + 1  # A float holds this exactly.


def _portable(error: BaseException) -> bytes:
    """A small pickle of the error, or else of one that quotes it."""
    with interrupts.suppress(Exception):
        if len(data := pickle.dumps(error)) <= _LONGEST_ERROR and type(pickle.loads(data)) is type(error):
            return data
    text = "".join(traceback.format_exception_only(error))[: _LONGEST_ERROR // 4]
    return pickle.dumps(TorchShareError(f"An item of this torchshare.Queue has failed to load: {text}"))


def _deadline(timeout: float | None) -> float:
    if timeout is not None and math.isnan(timeout):
        raise ValueError("the timeout must be a number of seconds, not NaN")
    return time.monotonic() + (math.inf if timeout is None else max(timeout, 0))


_Outcome = tuple[Any, BaseException | None]  # An item, or the error of its load.


class PipedTransport:
    """See `heap_queue.Transport`."""

    def __init__(self, maxsize: int) -> None:
        self.pipe, self._counts = _Pipe(), _Counts(maxsize)
        self._closed = False
        # How many messages count in qsize(), but did not come while a get waited. Their producer may have
        # exited, so later gets do not wait past their time-out for them.
        self._overdue = 0
        # By pid: what an interrupted get has taken, each as its outcome or as a `Reload` that gives it.
        self._kept: dict[int, collections.deque[_Outcome | loading.Reload]] = {}

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() is None:
            raise TorchShareError(
                f"This torchshare.Queue cannot be sent in a message, since it has no heap "
                f"({family.why_no_heap()}). Pass it to a process as an argument when that starts."
            )
        return vars(self) | {"_kept": {}}

    def _kept_here(self) -> collections.deque[_Outcome | loading.Reload]:
        return self._kept.setdefault(os.getpid(), collections.deque())

    def _retry_for_room(self, count: int, deadline: float, attempt: Callable[[], bool]) -> None:
        since = time.monotonic()
        try:
            while True:
                self.hold()
                if self._counts.has_room(count) and attempt():
                    return
                if not (left := deadline - time.monotonic()) > 0:
                    raise Full
                self._counts.wait_for_room(count, min(left, _LONGEST_SLEEP), since)
        except BaseException:
            self._counts.end_turn()
            raise

    def wait_for_room(self, count: int, timeout: float | None, /) -> float:
        deadline = _deadline(timeout)
        self._retry_for_room(count, deadline, lambda: True)
        return deadline - time.monotonic()

    def put(self, message: Message, timeout: float | None, /) -> None:
        self.put_many([message], timeout)

    def put_many(self, messages: Sequence[Message], timeout: float | None, /) -> None:
        self._retry_for_room(
            len(messages), _deadline(timeout), lambda: self.pipe.try_put(messages, self._counts)
        )
        self._counts.count_freed(-len(messages))
        self._counts.end_turn()

    def _take(self, timeout: float | None, taken: list[_Outcome | loading.Reload]) -> bool:
        """Adds the next item to `taken`. False if none comes in time."""
        deadline = _deadline(timeout)
        while True:
            self.hold()
            if kept := self._kept_here():
                taken.append(kept.popleft())
            elif (error := self._counts.take_error()) is not None:
                taken.append((None, error))
            elif (data := self._read(deadline)) is not None:
                taken.append(loading.Reload(data))
                taken[-1] = loading.load(data)
            elif self._seconds_left(deadline) > 0:
                continue
            else:
                self._overdue = self._counts.in_pipe()
                return False
            if isinstance(taken[-1], loading.Reload):
                taken[-1] = taken[-1]()
            return True

    def _seconds_left(self, deadline: float) -> float:
        counted = self._counts.in_pipe()
        self._overdue = min(self._overdue, counted)
        return deadline - time.monotonic() + (_FEEDER_DELAY if counted > self._overdue else 0)

    def _read(self, deadline: float) -> bytes | None:
        try:
            return self.pipe.try_get(max(0, min(self._seconds_left(deadline), _LONGEST_SLEEP)), self._counts)
        except (OSError, EOFError) as error:
            interrupts.reraise(error)
            self.hold()  # Another thread may have closed the pipe.
            raise

    def get(self, timeout: float | None, /) -> Any:
        return self.get_many(1, timeout)[0]

    def get_many(self, most: int, timeout: float | None, /) -> list[Any]:
        taken: list[Any] = []
        try:
            if not self._take(timeout, taken):
                raise Empty
            most = min(most, 1 + self.size()) if most > 1 else 1
            while taken[-1][1] is None and len(taken) < most and self._take(0, taken):
                pass
            if len(taken) > 1 and taken[-1][1] is not None:
                if self._kept_here() or not self._counts.put_back(taken[-1][1]):
                    self._kept_here().appendleft(taken[-1])
                del taken[-1]
            self._counts.count_freed(len(taken))
            self._counts.ring()
        except BaseException:
            self._kept_here().extendleft(reversed(taken))
            raise
        if taken[0][1] is not None:
            raise taken.pop()[1]
        return [item for item, _ in taken]

    def size(self) -> int:
        self.hold()
        return self._counts.size() + len(self._kept_here())

    def is_full(self) -> bool:
        self.hold()
        return not self._counts.has_room(1)

    def hold(self) -> None:
        if self._closed:
            raise ValueError("this torchshare.Queue is closed")

    def close(self) -> None:
        self._closed = True
        self._kept.clear()
        self.pipe.close()
