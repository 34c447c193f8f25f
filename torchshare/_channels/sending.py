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

LOAD    `load` unpickles the bytes. If that fails, the tickets that it has not reached end too.

A failure that the sender cannot raise travels in an envelope (envelope.py). A connection or a pickler that
the program has replaced is still used (replaced.py). Its messages are committed before they are written, so
one that fails on its way stays until its channel is closed.
"""

import copyreg
import functools
import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from .. import _diagnose
from .._compat import torch_names
from .._heap import family, kept
from .._pickling.kinds import registered
from .._pickling.message import BARE, Message, Route, Rules, during, make_reachable
from .._pickling.pickler import Pickler, dump
from .._reducers import arrays, dense, sparse, storage, tensor
from .._system import interrupts
from .._system.extension import native
from . import envelope, replaced, scan


def _opening(function: Any) -> tuple[bytes, object]:
    """The start of a pickle that puts `function` into the loader's memo, and the same memo for a pickler."""
    name = f"{function.__module__}\n{function.__name__}\n".encode()
    pickler = pickle.Pickler(io.BytesIO())
    pickler.memo = {id(function): (0, function)}
    return pickle.PROTO + b"\4" + pickle.GLOBAL + name + pickle.MEMOIZE + pickle.POP, pickler.memo


class _NativeRules(NamedTuple):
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


_NATIVE_RULES = _NativeRules()


def encode(obj: object, route: Route = BARE, rules: Rules | None = None, root: str = "message") -> Message:
    """Pickle `obj` for a route. The caller must write, commit or cancel the result.

    `rules` are for a message that needs more than its route asks for. An error's path begins with `root`.
    """
    if rules is None and route.rules is not None:
        rules = route.rules()
    if rules is None and (message := encode_plain(obj, route)) is not None:
        return message
    message, file = Message(route), io.BytesIO()
    if rules is not None:
        message.rules = rules
    try:
        run(obj, message, Pickler(file, message), file, root)
    except Exception as error:
        interrupts.reraise(error)
        if (failure := envelope.for_failure(route, obj, error)) is None:
            raise
        return encode(failure, route._replace(cargo=None))
    arrays.take_off_the_pipe(message)
    return envelope.seal(message, obj)


def encode_plain(obj: object, route: Route, copy_arrays: bool = False) -> Message | None:
    """The message for `obj`, if that is small and its pickling runs no code of the program. Else None.

    With `copy_arrays`, it may also hold large NumPy arrays, which go into blocks.
    """
    if route.remote or route.copy_storage or native is None:
        return None
    pins = native.new_pins(route.channel, route.heap or family.home(), _NATIVE_RULES)
    message = Message(route, pins)
    reduce_array = functools.partial(arrays.copy_if_large, message) if copy_arrays else None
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


def run(
    obj: object, message: Message, pickler: pickle.Pickler, file: io.BytesIO, root: str = "message"
) -> None:
    """Give `message` its pins and its bytes. Plain tensors get the native reducer."""
    table, route = message.table, message.route
    if native is not None:
        message.pins = native.new_pins(route.channel, route.heap or family.home(), _NATIVE_RULES)
        ours = table.get(Tensor, registered.get(Tensor)) is tensor.reduce_tensor
        if ours and route.shares and not storage.goes_elsewhere():
            table[Tensor] = message.pins.reduce
    try:
        dump(obj, message, pickler, file)
    except BaseException as error:
        message.cancel()
        if isinstance(error, Exception):
            _diagnose.add_path(error, obj, message, root)
        raise
    message.data = file.getvalue()
    if message.pins:
        _after_pinning(message.pins, route)


def in_the_programs_way(route: Route, send: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that pickles by the program's own means. If it uses our reducers, they know the route.

    The receiver may load those bytes in a way of its own, so they get no block, envelope or padding.
    """
    with during(Message(route._replace(cargo=None))):
        return send(*arguments)


def write(message: Message, writer: Any, lock: Any = None) -> None:
    if message.pins is None or replaced.connection(writer):
        return write_by(writer.send_bytes, message, lock)
    try:
        data = arrays.padded(message) if message.copied else message.data
        return native.write_message(writer, data, message.pins, lock)
    except BaseException:
        message.cancel()
        raise


def write_by(send_bytes: Callable[[bytes], None], message: Message, lock: Any) -> None:
    message.commit()
    if lock is None:
        return send_bytes(arrays.padded(message))
    with lock:
        return send_bytes(arrays.padded(message))


def load(data: bytes) -> Any:
    try:
        return ForkingPickler.loads(data)
    except BaseException:
        family.cancel_unread(data)
        raise


def _after_pinning(pins: Any, route: Route) -> None:
    # A receiver outside the family cannot open the heap of a process that is not dumpable, so it needs help.
    # That does not apply to a queue's own pipe, which only the family reads.
    if route.cargo is None and not native.is_dumpable():
        make_reachable(pins)
    kept.review_if_due()
