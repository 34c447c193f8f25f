"""Large data that is no tensor goes through a block on a queue's own pipe, and arrives as a private copy.

A NumPy array is copied into a block and out again. Whatever else makes a pickle large, such as `bytes`, an
image or a subclass of ndarray, goes by putting the whole pickle into a block. Where the heap has no room,
the data stays in the pickle.

A program without tensors must not notice this. So the sender keeps the GIL while it copies, as NumPy's own
pickling does, and the receiver needs neither a descriptor nor address space for the block.
"""

import pickle
import sys
from typing import Any

import numpy

from .._heap import family
from .._pickling import Reduced
from .._pickling.message import Message, current
from .._system import interrupts
from ..errors import TorchShareError
from . import frozen

if sys.platform == "linux":
    import resource

_SMALLEST = 48 << 10  # Below this the pipe is as fast.
_PIPE_BYTES = 64 << 10
# A pipe is full when its unread messages have this much in blocks. A pool's own thread reads its results at
# once, and a larger window would only let them pile up there.
_WINDOW, _WINDOW_OF_RESULTS = 4 << 20, 1 << 20


def reduce_array(array: numpy.ndarray) -> Any:
    if type(array) not in frozen.ARRAY_CLASSES:  # Any attribute of a subclass may mean something else.
        return array.__reduce_ex__(current().protocol)
    return frozen.reduce_if_frozen(array) or copy_if_large(current(), array)


def copy_if_large(message: Message, array: numpy.ndarray) -> Any:
    if array.nbytes >= _SMALLEST and message.route.takes_copies and _is_simple(array, message.protocol):
        order: Any = "F" if array.flags.fnc else "C"
        data = _bytes_of(array, order) if array.flags.forc else array.tobytes()
        if (ticket := message.effect(_copy_in, data, message)) is not None:
            return make_array, (ticket, array.shape, array.dtype, order)
    return array.__reduce_ex__(message.protocol)


def _bytes_of(contiguous: numpy.ndarray, order: Any) -> numpy.ndarray:
    return contiguous.reshape(-1, order=order).view(numpy.uint8)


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
    family.redeem_into(ticket, _bytes_of(array, order))
    return array


def take_off_the_pipe(message: Message) -> None:
    """Replace a large pickle with a ticket for a copy of it."""
    if len(message.data) < _SMALLEST or not message.route.takes_copies:
        return
    if (ticket := _copy_in(message.data, message)) is not None:
        message.data = pickle.dumps(_InBlock(ticket, len(message.data)))


class _InBlock:
    def __init__(self, ticket: bytes, length: int) -> None:
        self._arguments = ticket, length

    def __reduce__(self) -> Reduced:
        return load_block, self._arguments


def load_block(ticket: bytes, length: int) -> object:
    data = numpy.empty(length, numpy.uint8)
    family.redeem_into(ticket, data)
    try:
        return pickle.loads(data.data)
    except BaseException:
        family.cancel_unread(data)
        raise


def _copy_in(data: Any, message: Message) -> bytes | None:
    heap = message.route.heap or family.home()
    if heap is None or _has_little_address_space():
        return None
    with interrupts.suppress(TorchShareError):
        ticket = message.issue(heap.snapshot(data))
        (message.whole or message).copied += len(data)
        return ticket
    return None


def _has_little_address_space() -> bool:
    """Whether the program has limited it. Mapping a block could then take what the program needs itself."""
    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def padded(message: Message) -> bytes:
    """The message's bytes, with zeros after the pickle's end in proportion to what it has in blocks.

    A full pipe holds a sender back, which programs rely on to bound their memory. Tickets are too small to
    fill one. With the padding a pipe is full when its unread messages hold a window, or one larger message.
    """
    window = _WINDOW_OF_RESULTS if message.route.cargo == "results" else _WINDOW
    return message.data + bytes(min(message.copied, window) * _PIPE_BYTES // window)
