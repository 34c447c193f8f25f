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
import functools
import io
import operator
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from .. import _diagnose
from .._compat import torch_names
from .._heap import family, kept
from .._pickling.message import Message, Route, during, make_reachable, thread
from .._reducers import arrays, dense, sparse, storage, tensor
from .._reducers.callables import trailer
from .._reducers.table import Table, registered
from .._system import interrupts
from .._system.extension import native
from . import envelope, routes, scan


def _opening(function: Any) -> tuple[bytes, object]:
    """The start of a pickle that puts `function` into the loader's memo, and the same memo for a pickler."""
    name = f"{function.__module__}\n{function.__name__}\n".encode()
    pickler = pickle.Pickler(io.BytesIO())
    pickler.memo = {id(function): (0, function)}
    return pickle.PROTO + b"\4" + pickle.GLOBAL + name + pickle.MEMOIZE + pickle.POP, pickler.memo


class Rules(NamedTuple):
    """What the extension pickles by. csrc/python/pins.cpp reads the fields by their position."""

    make_plain: Any = dense.make_plain
    make_sparse: Any = sparse.make_sparse
    dense_opening: Any = _opening(dense.make_plain)
    sparse_opening: Any = _opening(sparse.make_sparse)
    reduce_tensor: Any = tensor.reduce_tensor  # For a tensor that is more than its data.
    actions: Any = scan.actions
    array_parts: Any = scan.ARRAY_PARTS
    registered: Any = registered
    copyreg_table: Any = copyreg.dispatch_table
    # The extension serves a message only while each of these classes has this reducer in `registered`.
    usual: Any = (
        (Tensor, tensor.reduce_tensor),
        (UntypedStorage, storage.reduce_storage),
        (torch_names.TypedStorage, storage.TORCH_TYPED_REDUCER),
    )


_RULES = Rules()
_loads, _dump = pickle.loads, pickle.Pickler.dump
_PICKLER = vars(ForkingPickler)
_methods_of = operator.itemgetter("loads", "__init__", "dump", "dumps")
_approved: tuple[Any, ...] = ()  # The pickler's methods, if is_ours() last found them unchanged.


def is_ours(pickler: Any) -> bool:
    """Whether the program has left ForkingPickler in its place, and has not changed how it works."""
    global _approved
    if pickler is not ForkingPickler or "dump" not in _PICKLER or "reducer_override" in _PICKLER:
        return False  # uninstall() takes `dump` away.
    if (methods := _methods_of(_PICKLER)) == _approved:
        return True
    ours = methods[0] is _loads and all(map(routes.is_untouched, methods[1:]))
    _approved = methods if ours else ()
    return ours


def encode(obj: object, route: Route, pickler: Any = ForkingPickler) -> Message:
    ours = is_ours(pickler)
    if ours and (message := encode_plain(obj, route)) is not None:
        return message
    try:
        message = _pickle(obj, route) if ours else _pickle_by(pickler, obj, route)
    except Exception as error:
        interrupts.reraise(error)
        if (failure := envelope.for_failure(route, obj, error)) is None:
            raise
        return encode(failure, route._replace(cargo=None), pickler)
    arrays.take_off_the_pipe(message)
    return envelope.seal(message, obj)


def encode_plain(obj: object, route: Route, copy_arrays: bool = False) -> Message | None:
    """The message for `obj`, if that is small and its pickling runs no code of the program. Else None.

    With `copy_arrays`, it may also hold large NumPy arrays, which go into blocks.
    """
    if route.remote or native is None:
        return None
    pins = native.new_pins(route.channel, family.home(), _RULES)
    message = Message(route, pins)
    reduce_array = functools.partial(arrays.copy_if_large, message, Table.protocol) if copy_arrays else None
    try:
        data = pins.dumps_plain(obj, reduce_array)
    except Exception as error:
        interrupts.reraise(error)
        return None  # The full pickler will meet the same error, and can say where in `obj` it is.
    if data is None:
        return None
    message.data = data
    if pins:
        _after_pinning(pins, route)
    return envelope.seal(message, obj) if route.cargo in envelope.LABELLED else message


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
        ours = table.get(Tensor, registered.get(Tensor)) is tensor.reduce_tensor
        if ours and not route.remote and not storage.goes_elsewhere():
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
    # A receiver outside the family cannot open the heap of a process that is not dumpable, so it needs help.
    # That does not apply to a queue's own pipe, which only the family reads.
    if route.cargo is None and not native.is_dumpable():
        make_reachable(pins)
    kept.review_if_due()


def _pickle(obj: object, route: Route) -> Message:
    message, buffer = new_message(route, Table()), io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.dispatch_table = message.table
    try:
        run(message, pickler, buffer, obj)
        return message
    except Exception as error:
        _diagnose.add_path(error, obj, message)
        raise


def _pickle_by(pickler: Any, obj: object, route: Route) -> Message:
    """The receiver may load these bytes in a way of its own, so they get no block, envelope or padding."""
    pins = None if native is None else native.new_pins(route.channel, None, None)
    with during(Message(route._replace(cargo=None), pins)) as message:
        message.data = bytes(pickler.dumps(obj))
    return message
