"""A value as it was built, which any process can load, and can pass on without running the user's code.

A snapshot goes to another program as a parcel. That program has neither our pipes nor our authentication key.
The tickets of a parcel stay the sender's own until the parcel has been opened. So nothing stays pinned,
whichever of the two is killed, and whenever.
"""

import contextlib
import contextvars
import multiprocessing
import pickle
import socket
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from torch import UntypedStorage

from .._channels import sending
from .._heap import storages
from .._pickling import Reduced
from .._pickling.by_value import ByValue
from .._pickling.message import SKIPPED, Message, Route, current
from .._reducers.frozen import Memory
from .._system import forks, interrupts

ENDS = (Connection, socket.socket)

_loading: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("parts")
_authkey_lock = forks.lock()


class Snapshot(NamedTuple):
    """A pickled value and its parts. Both are in shared memory, so they take no private memory."""

    message: Memory
    # Every storage and connection that the message refers to. The message can be loaded many times, but a
    # handle loads only once, so the message refers to each by its index in this list. The other blocks that
    # it names, such as a queue's, follow. Their tickets can be loaded in any process that holds them.
    parts: list[Any]

    def load(self) -> Any:
        token = _loading.set(self.parts)
        try:
            return pickle.loads(self.message.shared().data)
        finally:
            _loading.reset(token)


class _Listing(ByValue):
    """The rules that list a value's storages and connections, in place of pickling them."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[Any] = []
        self.reducers = {**ByValue.reducers, **dict.fromkeys((UntypedStorage, *ENDS), self._reduce_part)}

    def _reduce_part(self, part: Any) -> Reduced:
        return current().effect(self._list, part, instead=SKIPPED)

    def _list(self, part: Any) -> Reduced:
        self.parts.append(part.share_memory_() if _device_of(part) == "cpu" else part)
        return make_part, (len(self.parts) - 1,)


def _device_of(part: Any) -> str | None:
    return part.device.type if type(part) is UntypedStorage else None


def take(value: object, *, for_others: bool = True) -> Snapshot:
    """Take a snapshot of `value`, which moves its tensors to shared memory."""
    rules = _Listing()
    encoded = sending.encode(value, Route(), rules, root="value")
    try:
        parts = [*rules.parts, *map(storages.storage_of, encoded.pins.holds() if encoded.pins else ())]
    finally:
        encoded.cancel()
        rules.parts = []  # The rules refer to themselves, and would keep the parts until they are collected.
    if for_others and (on_gpu := [part for part in parts if _device_of(part) == "cuda"]):
        from .._cuda import move

        move.move_where_possible(on_gpu)  # Torch's GPU memory ends with its maker, and cannot be passed on.
    message = Memory.allocate(len(encoded.data))
    message.shared()[:] = memoryview(encoded.data)
    return Snapshot(message, parts)


def make_part(place: int) -> Any:
    return _loading.get()[place]


class Parcel(NamedTuple):
    """A snapshot for one receiver."""

    pieces: list[bytes]  # The message and each part are pickled separately, so that each can be taken back.
    authkey: bytes

    def open(self) -> Snapshot:
        message, *parts = map(self.load, self.pieces)
        return Snapshot(message, parts)

    def load(self, piece: bytes) -> Any:
        if not _has_descriptor(piece):
            return pickle.loads(piece)
        process = multiprocessing.current_process()
        with _authkey_lock:
            own, process.authkey = process.authkey, self.authkey
            try:
                return pickle.loads(piece)
            finally:
                process.authkey = own


def _has_descriptor(piece: bytes) -> bool:
    """Whether the sender keeps a descriptor for this piece, until a process that knows its key fetches it."""
    return b"multiprocessing.resource_sharer" in piece


@contextlib.contextmanager
def packed(snapshot: Snapshot) -> Iterator[Parcel]:
    """Yields a parcel. Leave the block once it has been opened, or with an exception if that is not known."""
    messages: list[Message] = []
    parcel = Parcel([], b"")
    try:
        with _authkey_lock:
            parcel = Parcel([], bytes(multiprocessing.current_process().authkey))
            for part in snapshot.message, *snapshot.parts:
                messages.append(sending.encode(part, Route()))
                parcel.pieces.append(messages[-1].data)
        yield parcel
    except BaseException:
        for message in messages:
            message.cancel()
        for piece in filter(_has_descriptor, parcel.pieces):
            with interrupts.suppress(OSError, EOFError):  # The receiver has fetched it.
                parcel.load(piece)
        raise
    for message in messages:
        message.commit()
