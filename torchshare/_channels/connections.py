"""Connections, and the hold that a reading end has on its channel.

`Pipe()` opens a channel in the heap for each end that can read. That end holds the channel until it is
closed, a receive in progress holds it too, and a pickled end pins it with a ticket. Tickets that are
still unread when the last of these goes can never be read, and are freed.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from multiprocessing import connection
from typing import TYPE_CHECKING, Any

from .._heap import family
from .._pickling import Reduced
from .._pickling.message import Message, Route, current
from .._system import interrupts
from .._system.extension import native
from ..errors import TorchShareError
from . import replaced, routes, sending

if TYPE_CHECKING:
    from .._native import Hold

_ARRIVING = "_torchshare_arriving"

_stock_reduce = getattr(connection, "reduce_connection", None)


class End:
    """A receiving end's hold on its channel."""

    def __init__(self, hold: Hold, reader: Any) -> None:
        self.hold = hold
        self.loads_at_once = False  # True if the bytes read from this end are loaded before it is closed.
        _ends[reader] = _by_descriptor[reader.fileno()] = self


_ends: weakref.WeakKeyDictionary[Any, End] = weakref.WeakKeyDictionary()
_by_descriptor: weakref.WeakValueDictionary[int, End] = weakref.WeakValueDictionary()


def pipe(stock: Callable[..., Any]) -> Callable[..., Any]:
    def Pipe(duplex: bool = True) -> Any:
        first, second = ends = stock(duplex)
        heap = family.home()
        if heap is not None:
            with interrupts.suppress(TorchShareError):  # Then the receiving end is unknown.
                for reader, writer in [(first, second), (second, first)][: 2 if duplex else 1]:
                    hold = heap.open_channel(os.fstat(reader.fileno()).st_ino)
                    End(hold, reader)
                    routes.known[writer] = Route(hold.name())
        return ends

    return Pipe


def send(stock: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    wrapped = replaced.method(stock)

    def send(self: Any, obj: object) -> None:
        if wrapped or replaced.pickling() or replaced.connection(self):
            return sending.in_the_programs_way(routes.of(self), stock, self, obj)
        self._check_closed()
        self._check_writable()
        return sending.write(sending.encode(obj, routes.of(self)), self)

    return send


def recv(stock: Callable[[Any], Any]) -> Callable[[Any], Any]:
    wrapped = replaced.method(stock)

    def recv(self: Any) -> Any:
        end = _ends.get(self)  # It keeps the channel open, should another thread close this end.
        if wrapped or replaced.pickling() or replaced.connection(self) or self.closed or not self.readable:
            return stock(self)
        return sending.load(native.read_message(self, None, None, None, end.hold if end else None))

    return recv


def about_to_load(reader: Any) -> End | None:
    """Say that bytes from `reader` are loaded at once. The result keeps the channel open while it is held."""
    end = _ends.get(reader) or _ends.get(getattr(reader, "conn", reader))  # Torch's queue wraps its reader.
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
        end = _ends.get(self)
        if end is not None and not end.loads_at_once:
            with interrupts.suppress(TorchShareError):
                end.hold.keep_unread()
        return stock(self, *args, **kwargs)

    return receive


def send_handle(stock: Callable[..., None]) -> Callable[..., None]:
    """A descriptor in transit is open in no process. Its channel would look closed, so keep its tickets."""

    def send_handle(conn: Any, handle: int, destination_pid: int) -> None:
        if (end := _by_descriptor.get(handle)) is not None:
            with interrupts.suppress(TorchShareError):
                end.hold.keep_unread()
        stock(conn, handle, destination_pid)

    return send_handle


def close(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    def close(self: Any) -> None:
        try:
            stock(self)
        finally:
            _ends.pop(self, None)

    return close


def reduce_connection(conn: Any) -> Reduced:
    reduced = _stock_reduce(conn)  # type: ignore[misc]
    end, route = _ends.get(conn), routes.known.get(conn) or Route()
    if (end, route.channel, route.cargo) == (None, None, None):
        return reduced
    ticket = end and _ticket_for(end, current())
    # This is plain state, which a receiver without torchshare takes as an attribute and ignores.
    return (*reduced, {_ARRIVING: (ticket, route.channel, route.cargo)})


def _ticket_for(end: End, message: Message) -> bytes | None:
    with interrupts.suppress(TorchShareError):
        return message.issue(end.hold)
    end.hold.keep_unread()
    return None


def set_state(_: object) -> Callable[[Any, Any], None]:
    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        ticket, channel, cargo = self.__dict__.pop(_ARRIVING, (None, None, None))
        if channel is not None or cargo is not None:
            routes.known[self] = Route(channel, cargo=cargo)
        if ticket is not None:
            with interrupts.suppress(TorchShareError):  # The connection works without it.
                End(family.redeem(ticket), self)

    return __setstate__
