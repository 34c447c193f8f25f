"""Large data that is no tensor goes through a block on a queue's own pipe, and arrives as a private copy.

A NumPy array is copied into a block and out again. Whatever else makes a pickle large, such as `bytes`, an
image or a subclass of ndarray, goes by putting the whole pickle into a block. Where the heap has no room,
the data stays in the pickle.
"""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING, Any

import numpy

from .._heap import family
from .._pickling import message as _message
from .._pickling.message import Message
from .._system import interrupts
from ..errors import TorchShareError
from . import frozen
from . import storage as _storage

if TYPE_CHECKING:
    from .._native import Hold

_SMALLEST = 48 << 10  # Below this the pipe is as fast.
_PIPE_BYTES = 64 << 10
_BYTES_PER_PADDING = 256


def reduce_array(array: numpy.ndarray) -> Any:
    if (reduced := frozen.reduce_if_frozen(array)) is not None:
        return reduced
    message = _message.current()
    return copy_if_large(message, message.table.protocol, array)


def copy_if_large(message: Message, protocol: int, array: numpy.ndarray) -> Any:
    if (
        array.nbytes >= _SMALLEST
        and message.route.takes_copies
        and not message.dry
        and _is_simple(array, protocol)
    ):
        order = "F" if array.flags.fnc else "C"
        if (ticket := _copy_in(numpy.asarray(array, order=order), message)) is not None:  # type: ignore[call-overload]
            return make_array, (ticket, array.shape, array.dtype, order)
    return array.__reduce_ex__(protocol)


def _is_simple(array: numpy.ndarray, protocol: int) -> bool:
    """Whether NumPy's own pickle gives a writable array with these very bytes."""
    if type(array) is not numpy.ndarray or array.dtype.hasobject or not array.dtype.isnative:
        return False
    # From protocol 5 on, NumPy keeps an array read-only, and keeps any order of its axes.
    return array.dtype.kind in "biufcmMSUV" and (
        protocol < 5 or (array.flags.forc and frozen.is_writable(array))
    )


def make_array(ticket: bytes, shape: tuple[int, ...], dtype: Any, order: Any) -> numpy.ndarray:
    array = numpy.empty(shape, dtype, order)
    array.reshape(-1, order=order).view(numpy.uint8)[:] = memoryview(_storage.redeem(ticket))  # type: ignore[arg-type]
    return array


def take_off_the_pipe(message: Message) -> None:
    """Replace a large pickle with a ticket for a copy of it."""
    if len(message.data) < _SMALLEST or not message.route.takes_copies:
        return
    if (ticket := _copy_in(numpy.frombuffer(message.data, numpy.uint8), message)) is not None:
        message.data = pickle.dumps(_InBlock(ticket))


class _InBlock:
    def __init__(self, ticket: bytes) -> None:
        self.ticket = ticket

    def __reduce__(self) -> Any:
        return load_block, (self.ticket,)


def load_block(ticket: bytes) -> object:
    return pickle.loads(_storage.redeem(ticket))  # type: ignore[arg-type]


def _copy_in(contiguous: numpy.ndarray, message: Message) -> bytes | None:
    heap = family.home()
    if heap is None:
        return None
    try:
        block: Hold = heap.allocate(contiguous.nbytes, contiguous.__array_interface__["data"][0])
        ticket = message.issue(block)
    except TorchShareError as error:
        interrupts.reraise(error)
        return None
    (message.whole or message).copied += contiguous.nbytes
    return ticket


def padded(message: Message) -> bytes:
    """The message's bytes, with zeros after the pickle's end in proportion to what it has in blocks.

    A full pipe holds a sender back, which programs rely on to bound their memory. Tickets are too small to
    fill one. With the padding a pipe is full when its unread messages hold 16 MiB, or one larger message.
    """
    return message.data + bytes(min(message.copied // _BYTES_PER_PADDING, _PIPE_BYTES))
