"""The route of each connection's writing end."""

import socket
import weakref
from multiprocessing.connection import Connection
from typing import Any

from .._pickling.message import Route
from .._system import interrupts

# This is no attribute of the connection, so that pickle and copy treat that as they do on stock Python.
known: weakref.WeakKeyDictionary[Any, Route] = weakref.WeakKeyDictionary()


def of(writer: Any) -> Route:
    route = known.get(writer)
    if route is None:
        route = known[writer] = Route(remote=_peer_is_remote(writer))
    return route


def of_queue(writer: Any, cargo: str) -> Route:
    """The route of a queue's own pipe, which carries `cargo` unless something else was assigned."""
    route = known.get(writer)
    return route if route is not None and route.cargo is not None else assign(writer, cargo=cargo)


def assign(writer: Any, **fields: Any) -> Route:
    inner = getattr(writer, "conn", writer)  # Torch's own queue wraps its connections.
    route = known[writer] = known[inner] = of(inner)._replace(**fields)
    return route


def _peer_is_remote(writer: Any) -> bool:
    if not isinstance(writer, Connection):
        return False
    with interrupts.suppress(OSError):  # It is no socket, or the send itself will say what is wrong.
        view = socket.socket(fileno=writer.fileno())
        try:
            if view.gettimeout() is not None:  # A default time-out has just made the descriptor non-blocking.
                view.setblocking(True)
            if view.family not in (socket.AF_INET, socket.AF_INET6):
                return False
            own, peer = view.getsockname()[0], view.getpeername()[0]
        finally:
            view.detach()
        return peer != own and not peer.removeprefix("::ffff:").startswith("127.")
    return False
