"""`Queue.put` of a small message of plain tensors, without waking the feeder thread.

Handing the GIL to the feeder and back costs more than all the rest of such a send. A program cannot
tell the difference: pickling this message runs none of its code, the write never blocks, and it happens
only while the feeder has nothing left to write. Anything else, and any failure, is left to the feeder.
"""

import functools
import io
import pickle
from multiprocessing import queues
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from torch import Tensor

from .. import _message
from .._extension import native
from .._message import Message
from .._reducers import Reduced, tensor
from .._reducers.table import registered
from . import connections

_LENGTH = 4  # bytes in front of a message, as Connection frames it


class _PlainOnly(dict[type, Any]):
    def __missing__(self, cls: type) -> NoReturn:
        raise pickle.PicklingError


def serves(queue: Any) -> bool:
    """Whether the queue, and what it would pickle with, are still the standard ones."""
    return (
        type(queue) is queues.Queue
        and queues._ForkingPickler is ForkingPickler  # type: ignore[attr-defined]
        and registered.get(Tensor) is tensor.reduce_tensor
    )


class _Pickled:
    """A message that found no room in the pipe, so that the feeder need not pickle it again."""

    def __init__(self, data: bytes, message: Message) -> None:
        self.data, self.undo = data, message.undo

    def __reduce__(self) -> Reduced:
        _message.current().on_failure(lambda: _message.cancel(self.undo))
        return pickle.loads, (self.data,)


def write(queue: Any, obj: object) -> object:
    """Write `obj` to the queue's pipe if that can be done at once, and return None.

    Otherwise return what the feeder is to send: `obj` itself, or else `obj` pickled.
    """
    waiting = queue._notempty._waiters  # the feeder is in here only while its buffer is empty
    if not waiting:
        return obj
    writer = queue._writer
    message = Message()
    message.route = connections.route_of(writer)
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.dispatch_table = _PlainOnly({Tensor: functools.partial(tensor.reduce_plain, message)})
    try:
        pickler.dump(obj)
        data = buffer.getvalue()
        framed = len(data).to_bytes(_LENGTH) + data
        written = waiting and native.write_now(queue._wlock._semlock, writer._handle, framed)
    except Exception:
        _message.cancel(message.undo)
        return obj
    return None if written else _Pickled(data, message)
