"""torchshare.Queue. csrc/queue/queue.h states the rules that make it safe against a kill.

`put` first waits for room, so that it copies nothing for a full queue. It encodes in the caller, on the one
send path, and a single native call then commits the bytes together with their tickets. `get` is a single
native call too, which takes a message and loads it.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from queue import Full
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar

from .._heap import family
from .._pickling import Reduced
from .._pickling import message as _message
from .._pickling.message import Message, Route
from .._system.extension import native
from ..errors import TorchShareError
from . import loading
from .piped_queue import PipedTransport
from .sending import encode

if TYPE_CHECKING:
    from .._native import Hold

_T = TypeVar("_T")

_LARGEST = 2**31 - 1  # A cap for counts that go to the extension. No heap can hold this many messages.


class Transport(Protocol):
    """What carries a queue's messages: csrc/python/queue.cpp, or a pipe where there is no heap.

    A time-out of None waits for ever. When it runs out, a method raises `queue.Full` or `queue.Empty`.
    """

    def wait_for_room(self, count: int, timeout: float | None, /) -> float | None:
        """Returns what is left of the time-out. It reserves nothing, so the put may have to wait again."""

    def put(self, message: Message, timeout: float | None, /) -> None: ...
    def put_many(self, messages: Sequence[Message], timeout: float | None, /) -> None: ...
    def get(self, timeout: float | None, /) -> Any: ...
    def get_many(self, most: int, timeout: float | None, /) -> list[Any]: ...
    def size(self) -> int:
        """The number of items. It includes those that this object has taken and keeps for its next get."""

    def is_full(self) -> bool: ...
    def hold(self) -> Hold | None:
        """This process's hold on the queue, if that is in a heap."""

    def close(self) -> None: ...


class NeverFits(ValueError, Full):
    """More items are put at once than the queue can ever hold."""


class Queue(Generic[_T]):
    """A queue between processes that lives in shared memory, with the methods of `multiprocessing.Queue`.

    Any process may be killed at any moment, and the others go on. The queue works with every start method,
    and can be sent in a message. It holds at most `maxsize` items, or any number if that is 0 or less.
    """

    __module__ = "torchshare"
    # These are slots so that `__dict__`, which a subclass may send as its state, has none of them.
    __slots__ = "__dict__", "__orig_class__", "__weakref__", "_closed", "_maxsize", "_route", "_transport"

    def __init__(self, maxsize: int = 0) -> None:
        maxsize = max(operator.index(maxsize), 0)
        heap, limit = family.home(), min(maxsize, _LARGEST)
        self._open(PipedTransport(limit) if heap is None else native.create_queue(heap, limit), maxsize)

    def _open(self, place: Hold | PipedTransport, maxsize: int) -> None:
        self._transport: Transport
        if isinstance(place, PipedTransport):
            self._transport, self._route = place, Route()
        else:
            self._transport = native.open_queue(place, ForkingPickler, loading)
            self._route = route_to(place)._replace(cargo="objects")
        self._maxsize, self._closed = maxsize, False

    @property
    def maxsize(self) -> int:
        """The most items that the queue holds, or 0 if it has no limit."""
        return self._maxsize

    def put(self, obj: _T, block: bool = True, timeout: float | None = None) -> None:
        """Add an item. If there is no room, wait for some, or raise `queue.Full`."""
        timeout = self._transport.wait_for_room(1, timeout if block else 0)
        message = encode(obj, self._route)
        try:
            self._transport.put(message, timeout)
        except BaseException:
            message.cancel()
            raise

    def put_many(self, items: Iterable[_T], block: bool = True, timeout: float | None = None) -> None:
        """Add all of the items, in order and with no other between them, or none if this raises."""
        items = list(items)
        if 0 < self._maxsize < len(items):
            raise NeverFits(
                f"{len(items)} items can never be in a queue of maxsize {self._maxsize} at once. Put fewer "
                "at a time, or make the queue larger."
            )
        timeout = self._transport.wait_for_room(len(items), timeout if block else 0)
        messages: list[Message] = []
        try:
            for item in items:
                messages.append(encode(item, self._route))
            self._transport.put_many(messages, timeout)
        except BaseException:
            for message in messages:
                message.cancel()
            raise

    def get(self, block: bool = True, timeout: float | None = None) -> _T:
        """Remove and return the oldest item. If there is none, wait for one, or raise `queue.Empty`."""
        return self._transport.get(timeout if block else 0)

    def get_many(self, max_items: int, block: bool = True, timeout: float | None = None) -> list[_T]:
        """Like `get`, but return a list of the items that are there: from one to `max_items`."""
        if operator.index(max_items) < 1:
            raise ValueError(f"max_items must be at least 1, not {max_items}.")
        return self._transport.get_many(min(max_items, _LARGEST), timeout if block else 0)

    def put_nowait(self, obj: _T) -> None:
        self.put(obj, False)

    def get_nowait(self) -> _T:
        return self.get(False)

    def qsize(self) -> int:
        return min(self._transport.size(), self._maxsize or _LARGEST)

    def empty(self) -> bool:
        return self._transport.size() == 0

    def full(self) -> bool:
        return self._transport.is_full()

    def close(self) -> None:
        """Let go of the queue. Other processes, and the items that this one has put, are not affected."""
        self._closed = True
        self._transport.close()

    def join_thread(self) -> None:
        """There is no thread to wait for, unless this process has no heap."""
        if isinstance(self._transport, PipedTransport):
            self._transport.pipe.join_thread()

    def cancel_join_thread(self) -> None:
        """There is no thread that could keep this process from exiting, unless it has no heap."""
        if isinstance(self._transport, PipedTransport):
            self._transport.pipe.cancel_join_thread()

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"qsize={self.qsize()}"
        return f"<{type(self).__module__}.{type(self).__qualname__} maxsize={self._maxsize} {state}>"

    def __getstate__(self) -> object:
        """The attributes and slots that a subclass or the program has added, in pickle's usual form."""
        state: Any = super().__getstate__()
        attributes, slots = state
        added = {name: value for name, value in slots.items() if name not in Queue.__slots__}
        attributes = attributes and dict(attributes)  # A subclass may change the result.
        return (attributes, added) if added else attributes

    def __reduce__(self) -> Reduced:
        refuse_to_save("Queue")
        return _reduce_queue(self)

    @classmethod
    def _arrive(cls, place: bytes | PipedTransport, maxsize: int) -> Self:
        queue = cls.__new__(cls)
        queue._open(family.redeem(place) if isinstance(place, bytes) else place, maxsize)
        return queue


def route_to(place: Hold) -> Route:
    """What is put belongs to where it is put: a sender from another family allocates in the queue's heap."""
    return Route(place.name(), heap=None if place.heap is family.home() else place.heap)


def refuse_to_save(name: str) -> None:
    """Raises unless the caller's `__reduce__` was called for a message or a starting process."""
    if _message.thread.message is None and get_spawning_popen() is None:
        raise TorchShareError(
            f"A torchshare.{name} cannot be copied or saved. Pass it to a process as an argument, or send "
            "it in a message."
        )


def _reduce_queue(queue: Queue[Any]) -> Reduced:
    message, transport = _message.current(), queue._transport
    if message.remote:
        raise TorchShareError("A torchshare.Queue cannot go to another host. Send its items instead.")
    place: Any = transport
    if (hold := transport.hold()) is not None:
        # A new queue for the reply to a request moves along with the request, like a tensor.
        if message.route.heap is not None and message.effect(place.move, message.route.heap):
            hold = place.hold()
            queue._route = route_to(hold)._replace(cargo="objects")
        place = message.issue(hold)
    return type(queue)._arrive, (place, queue._maxsize), queue.__getstate__()


ForkingPickler.register(Queue, _reduce_queue)
