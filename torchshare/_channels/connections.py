"""Connections, and the hold that a reading end has on its channel.

`Pipe()` opens a channel in the heap for each end that can read. That end holds the channel until it is
closed, a receive in progress holds it too, and a pickled end pins it with a ticket. Tickets that are
still unread when the last of these goes can never be read, and are freed.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable
from multiprocessing import connection
from typing import TYPE_CHECKING, Any

from .._heap import family
from .._pickling import message as _message
from .._pickling.message import Message, Route
from .._reducers import Reduced
from .._system.extension import native
from ..errors import TorchShareError
from . import routes, sending
from .routes import ROUTE

if TYPE_CHECKING:
    from .._native import Hold

END = "_torchshare_end"
_ARRIVING = "_torchshare_arriving"

_module: Any = connection
_stock_reduce = getattr(connection, "reduce_connection", None)


class End:
    """A receiving end's hold on its channel."""

    def __init__(self, hold: Hold, descriptor: int) -> None:
        self.hold = hold
        self.loads_at_once = False  # True if the bytes read from this end are loaded before it is closed.
        _ends[descriptor] = self


_ends: weakref.WeakValueDictionary[int, End] = weakref.WeakValueDictionary()


def pipe(stock: Callable[..., Any]) -> Callable[..., Any]:
    def Pipe(duplex: bool = True) -> Any:
        first, second = ends = stock(duplex)
        heap = family.home()
        if heap is not None:
            with contextlib.suppress(TorchShareError):  # Then the receiving end is unknown.
                for reader, writer in [(first, second), (second, first)][: 2 if duplex else 1]:
                    hold = heap.open_channel(os.fstat(reader.fileno()).st_ino)
                    setattr(reader, END, End(hold, reader.fileno()))
                    setattr(writer, ROUTE, Route(hold.name()))
        return ends

    return Pipe


def send(stock: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    wrapped = not routes.is_untouched(stock)

    def send(self: Any, obj: object) -> None:
        if wrapped or not routes.is_standard(self):
            return send_by(stock)(self, obj)
        self._check_closed()
        self._check_writable()
        return sending.write(sending.encode(obj, routes.of(self), _module._ForkingPickler), self)

    return send


def send_by(stock: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """Wraps a `send` that pickles and writes in its own way, so that the reducers know the route."""

    def send(self: Any, obj: object) -> None:
        with _message.during(Message(routes.of(self))):
            stock(self, obj)

    return send


def recv(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    wrapped = not routes.is_untouched(stock)

    def recv(self: Any) -> Any:
        _end = getattr(self, END, None)  # It keeps the channel open, should another thread close this end.
        if wrapped or not routes.is_standard(self) or self.closed or not self.readable:
            return stock(self)
        return _module._ForkingPickler.loads(native.read_message(self, None, None, None))

    return recv


def recv_by(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a `recv` that reads with `recv_bytes`, and loads what it has read."""

    def recv(self: Any) -> Any:
        _end = about_to_load(self)
        return stock(self)

    return recv


def about_to_load(reader: Any) -> End | None:
    """Say that bytes from `reader` are loaded at once. The result keeps the channel open while it is held."""
    end = getattr(reader, END, None)
    if end is not None:
        end.loads_at_once = True
    return end


def read_to_load(reader: Any) -> bytes:
    """The bytes of the next message, for a caller that loads them before it closes `reader`."""
    about_to_load(reader)
    return reader.recv_bytes()


def receiving_bytes(stock: Callable[..., Any]) -> Callable[..., Any]:
    """The program may load these bytes long after it closes the channel, so their tickets are kept."""

    def receive(self: Any, *args: Any, **kwargs: Any) -> Any:
        end = getattr(self, END, None)
        if end is not None and not end.loads_at_once:
            with contextlib.suppress(TorchShareError):
                end.hold.keep_unread()
        return stock(self, *args, **kwargs)

    return receive


def send_handle(stock: Callable[..., None]) -> Callable[..., None]:
    """A descriptor in transit is open in no process. Its channel would look closed, so keep its tickets."""

    def send_handle(conn: Any, handle: int, destination_pid: int) -> None:
        if (end := _ends.get(handle)) is not None:
            with contextlib.suppress(TorchShareError):
                end.hold.keep_unread()
        stock(conn, handle, destination_pid)

    return send_handle


def close(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    def close(self: Any) -> None:
        try:
            stock(self)
        finally:
            self.__dict__.pop(END, None)

    return close


def reduce_connection(conn: Any) -> Reduced:
    reduced = _stock_reduce(conn)  # type: ignore[misc]
    message = _message.current()
    end, route = getattr(conn, END, None), getattr(conn, ROUTE, None) or Route()
    if message.dry or (end, route.channel, route.cargo) == (None, None, None):
        return reduced
    ticket = None
    if end is not None:
        try:
            ticket = message.issue(end.hold)
        except TorchShareError:
            end.hold.keep_unread()
    # This is plain state, which a receiver without torchshare takes as an attribute and ignores.
    return (*reduced, {_ARRIVING: (ticket, route.channel, route.cargo)})


def get_state(_: object) -> Callable[[Any], Any]:
    """Leaves our attributes out, so that pickle and copy treat a connection as on stock Python."""
    return lambda self: {name: value for name, value in vars(self).items() if name not in (END, ROUTE)}


def set_state(_: object) -> Callable[[Any, Any], None]:
    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        ticket, channel, cargo = self.__dict__.pop(_ARRIVING, (None, None, None))
        if channel is not None or cargo is not None:
            setattr(self, ROUTE, Route(channel, cargo=cargo))
        if ticket is not None:
            with contextlib.suppress(TorchShareError):  # The connection works without it.
                setattr(self, END, End(family.redeem(ticket), self._handle))

    return __setstate__
