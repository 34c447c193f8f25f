"""Connections: the route of a writing end, and the hold that a reading end has on its channel.

`Pipe()` opens a channel in the heap for each end that can read. That end holds the channel until it is
closed, a receive in progress holds it too, and a pickled end pins it with a ticket. Tickets that are
still unread when the last of these goes can never be read, and are freed.
"""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import weakref
from collections.abc import Callable
from multiprocessing import connection
from typing import TYPE_CHECKING, Any

from .. import _message
from .._heap import family
from .._message import Route, thread
from .._reducers import Reduced
from ..errors import TorchShareError

if TYPE_CHECKING:
    from .._native import Hold

END = "_torchshare_end"
_ROUTE = "_torchshare_route"
_ARRIVING = "_torchshare_arriving"

_stock_reduce = connection.reduce_connection  # type: ignore[attr-defined]


class End:
    """A receiving end's hold on its channel."""

    def __init__(self, hold: Hold, descriptor: int) -> None:
        self.hold = hold
        self.accounted_for = False  # whoever reads bytes here loads them at once, or the channel knows
        _ends[descriptor] = self


_ends: weakref.WeakValueDictionary[int, End] = weakref.WeakValueDictionary()


def pipe(stock: Callable[..., Any]) -> Callable[..., Any]:
    def Pipe(duplex: bool = True) -> Any:
        first, second = ends = stock(duplex)
        heap = family.home()
        if heap is not None:
            with contextlib.suppress(TorchShareError):  # then the receiving end is unknown
                for reader, writer in [(first, second), (second, first)][: 2 if duplex else 1]:
                    hold = heap.open_channel(os.fstat(reader.fileno()).st_ino)
                    setattr(reader, END, End(hold, reader.fileno()))
                    setattr(writer, _ROUTE, Route(hold.name()))
        return ends

    return Pipe


def route_of(writer: Any) -> Route:
    route = getattr(writer, _ROUTE, None)
    if route is None:
        route = Route(remote=_peer_is_remote(writer))
        setattr(writer, _ROUTE, route)
    return route


def _peer_is_remote(writer: Any) -> bool:
    try:
        descriptor = writer.fileno()
        if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            return False
        blocking = os.get_blocking(descriptor)
        view = socket.socket(fileno=descriptor)
        try:
            if view.family not in (socket.AF_INET, socket.AF_INET6):
                return False
            own, peer = view.getsockname()[0], view.getpeername()[0]
        finally:
            view.detach()
            os.set_blocking(descriptor, blocking)  # a default time-out has changed it
    except OSError:  # the send itself will say what is wrong
        return False
    return peer != own and not peer.removeprefix("::ffff:").startswith("127.")


def sending(attribute: str | None = None) -> Callable[[Any], Any]:
    """For a method that pickles an object and writes it, to itself or to the connection in `attribute`."""

    def replace(stock: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        def send(self: Any, obj: object) -> None:
            writer = self if attribute is None else getattr(self, attribute)
            outer = thread.route
            try:
                thread.route, thread.undo = getattr(writer, _ROUTE, None) or route_of(writer), None
                stock(self, obj)
            except OSError:
                # After anything else, such as Ctrl-C, the message may be whole in the channel.
                _message.cancel(thread.undo)
                raise
            finally:
                thread.route = outer

        return send

    return replace


def receiving(attribute: str | None = None) -> Callable[[Any], Any]:
    """For a method that reads a message and loads it, from itself or from the connection in `attribute`."""

    def replace(stock: Callable[..., Any]) -> Callable[..., Any]:
        def receive(self: Any, *args: Any, **kwargs: Any) -> Any:
            # This reference keeps the channel open, should another thread close the connection.
            end = getattr(self if attribute is None else getattr(self, attribute), END, None)
            if end is not None and attribute is not None:
                end.accounted_for = True
            return stock(self, *args, **kwargs)

        return receive

    return replace


def receiving_bytes(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Bytes may be loaded long after their channel is closed, so its tickets have to outlive it."""

    def receive(self: Any, *args: Any, **kwargs: Any) -> Any:
        end = getattr(self, END, None)
        if end is not None and not end.accounted_for:
            with contextlib.suppress(TorchShareError):
                end.hold.keep_unread()
                end.accounted_for = True
        return stock(self, *args, **kwargs)

    return receive


def read_to_load(reader: Any) -> bytes:
    """The bytes of the next message, for a caller that loads them before it closes `reader`."""
    end = getattr(reader, END, None)
    if end is not None:
        end.accounted_for = True
    return reader.recv_bytes()


def send_handle(stock: Callable[..., None]) -> Callable[..., None]:
    """A descriptor inside a socket is open in no process, so its channel would look closed."""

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
    reduced = _stock_reduce(conn)
    message = _message.current()
    end, route = getattr(conn, END, None), getattr(conn, _ROUTE, None)
    if message.dry or (end is None and (route is None or route.channel is None)):
        return reduced
    ticket = None
    if end is not None:
        try:
            ticket = message.issue(end.hold)
        except TorchShareError:
            end.hold.keep_unread()
    # Plain state, which a receiver without torchshare takes as an attribute and ignores.
    return (*reduced, {_ARRIVING: (ticket, route and route.channel)})


def get_state(_: object) -> Callable[[Any], Any]:
    """For pickle and copy, which take the descriptor's number and nothing else."""
    return lambda self: {name: value for name, value in vars(self).items() if name not in (END, _ROUTE)}


def set_state(_: object) -> Callable[[Any, Any], None]:
    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        ticket, channel = self.__dict__.pop(_ARRIVING, (None, None))
        if channel is not None:
            setattr(self, _ROUTE, Route(channel))
        if ticket is not None:
            with contextlib.suppress(TorchShareError):  # the connection works without it
                setattr(self, END, End(family.redeem(ticket), self._handle))

    return __setstate__
