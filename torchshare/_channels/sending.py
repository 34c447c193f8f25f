"""The one way of a message, on every channel: encode it, write it, and then commit or cancel it.

ENCODE  `encode` pickles an object for a route. The result has the bytes, and pins for the blocks that they
        name. A pin is a ticket that still belongs to this process, so it ends if the process is killed or
        the message is dropped.
WRITE   `write` puts the bytes into a connection. Only the caller differs from channel to channel: `send`,
        `put` or a queue's feeder thread.
COMMIT  The native call that writes also hands the tickets to the channel, just before the last bytes, and
        records that the message is whole. No signal handler runs between those steps. A message that is
        in the pipe can therefore be loaded, whatever becomes of its sender.
CANCEL  Any exception cancels the message. That does nothing once it is committed, so nobody has to guess
        from the exception whether it was written.

A failure that the sender cannot raise travels in an envelope (envelope.py). A connection or a pickler that
the program has replaced is still used. Its messages are committed before they are written, so one that
fails on its way stays until its channel is closed.
"""

import copyreg
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from torch import Tensor

from .. import _diagnose
from .._extension import native
from .._heap import family, kept
from .._message import Message, Route, make_reachable, thread
from .._reducers import arrays, dense, sparse, tensor, trailer
from .._reducers.table import Table, registered
from .._system import interrupts
from ..errors import TorchShareError
from . import envelope, routes, scan


class Rules(NamedTuple):
    """What the extension pickles by. csrc/python/pins.cpp reads the fields by their position."""

    make_plain: Any = dense.make_plain
    make_sparse: Any = sparse.make_sparse
    reduce_tensor: Any = tensor.reduce_tensor  # For a tensor that is more than its data.
    actions: Any = scan.actions
    registered: Any = registered
    copyreg_table: Any = copyreg.dispatch_table


_RULES = Rules()

_PICKLERS_METHODS = vars(ForkingPickler)
# It is None if the program has replaced the method before this import.
_STOCK_DUMPS = (
    _PICKLERS_METHODS["dumps"] if ForkingPickler.dumps.__module__ == ForkingPickler.__module__ else None
)
_new, _set_up, _dump = pickle.Pickler.__new__, pickle.Pickler.__init__, pickle.Pickler.dump


def send(writer: Any, obj: object, route: Route, pickler: Any, lock: Any = None) -> None:
    """Send `obj` through a connection, as `pickler.dumps` and `writer.send_bytes` would under the lock."""
    write(encode(obj, route, pickler), writer, lock)


def encode(obj: object, route: Route, pickler: Any = ForkingPickler) -> Message:
    return encode_plain(obj, route, pickler) or _encode_any(obj, route, pickler)


def encode_plain(obj: object, route: Route, pickler: Any) -> Message | None:
    """The message for `obj`, if that is small and its pickling runs no code of the program. Else None."""
    if not is_ours(pickler) or "reducer_override" in _PICKLERS_METHODS or route.remote or native is None:
        return None
    pins = native.new_pins(route.channel, family.home(), _RULES)
    try:
        data = pins.dumps_plain(obj)
    except (pickle.PicklingError, AttributeError, RecursionError, TorchShareError) as error:
        interrupts.reraise(error)
        return None  # The pickler in Python meets it again, and can say where in `obj` it is.
    if data is None:
        return None
    message = Message(route, pins)
    message.data = data
    if pins:
        _after_pinning(pins, route)
        if route.cargo in envelope.LABELLED:
            message.data = envelope.seal(route, obj, data)
    return message


def _encode_any(obj: object, route: Route, pickler: Any) -> Message:
    try:
        message = _pickle(obj, route) if is_ours(pickler) else _pickle_by(pickler, obj, route)
    except Exception as error:
        interrupts.reraise(error)
        if (failure := envelope.for_failure(route, obj, error)) is None:
            raise
        return _pickle(failure, route)
    arrays.take_off_the_pipe(message)
    if route.cargo in envelope.LABELLED:
        message.data = envelope.seal(route, obj, message.data)
    return message


def write(message: Message, writer: Any, lock: Any = None) -> None:
    data = arrays.padded(message) if message.copied else message.data
    if routes.is_standard(writer):
        try:
            return native.write_message(writer, data, message.pins, lock)
        except BaseException:
            message.cancel()
            raise
    message.commit()
    if lock is None:
        return writer.send_bytes(data)
    with lock:
        return writer.send_bytes(data)


def new_message(route: Route, table: Table) -> Message:
    """A message for the pickler that has this table. Plain tensors get the native reducer."""
    message = Message(route)
    message.table = table
    if native is not None:
        message.pins = pins = native.new_pins(route.channel, family.home(), _RULES)
        if table.get(Tensor, registered.get(Tensor)) is tensor.reduce_tensor and not route.remote:
            table[Tensor] = pins.reduce
    return message


def run(message: Message, pickler: Any, buffer: io.BytesIO, obj: object) -> None:
    """Pickle `obj` as the message, with a pickler that writes to `buffer`."""
    outer = thread.message
    try:
        thread.message = message
        _dump(pickler, obj)
        if message.hooks is not None and not message.dry:
            trailer.append_trailer(pickler, buffer, message)
    except BaseException:
        thread.message = outer
        message.cancel()
        raise
    thread.message = outer
    message.data = buffer.getvalue()
    if message.pins:
        _after_pinning(message.pins, message.route)


def _after_pinning(pins: Any, route: Route) -> None:
    # Only the family, which has the heap already, reads a queue's own pipe.
    if route.cargo is None and not native.is_dumpable():
        make_reachable(pins)
    kept.review_if_due()


def _pickle(obj: object, route: Route) -> Message:
    message, buffer = new_message(route, Table()), io.BytesIO()
    pickler: Any = _new(ForkingPickler)
    _set_up(pickler, buffer)
    pickler.dispatch_table = message.table
    try:
        run(message, pickler, buffer, obj)
        return message
    except Exception as error:
        _diagnose.add_path(error, obj, message)
        raise


def _pickle_by(pickler: Any, obj: object, route: Route) -> Message:
    pins = None if native is None else native.new_pins(route.channel, None, None)
    message, outer = Message(route, pins), thread.message
    try:
        thread.message = message
        message.data = bytes(pickler.dumps(obj))
    finally:
        thread.message = outer
    return message


def is_ours(pickler: Any) -> bool:
    """Whether the program has left ForkingPickler in its place, and has not replaced its `dumps`."""
    return pickler is ForkingPickler and _PICKLERS_METHODS["dumps"] is _STOCK_DUMPS
