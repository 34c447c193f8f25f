"""What is known of a connection's writing end: its route, and whether it is the standard library's own."""

import functools
import operator
import os
import socket
import stat
from multiprocessing.connection import Connection
from types import FunctionType
from typing import Any

from .._pickling.message import Route
from .._system import interrupts
from .._system.extension import native

ROUTE = "_torchshare_route"

_NAMES = "send_bytes", "_send_bytes", "_send", "recv_bytes", "_recv_bytes", "_recv"
_methods_of = operator.attrgetter(*_NAMES)


@functools.cache
def are_untouched(methods: tuple[Any, ...]) -> bool:
    return all(map(is_untouched, methods))


def is_untouched(method: Any) -> bool:
    """Whether the method is the standard library's or torchshare's.

    Its globals tell, since a wrapper may copy the name and the module of the function that it wraps.
    """
    function = getattr(method, "__func__", method)
    home = function.__globals__.get("__name__", "") if type(function) is FunctionType else ""
    return home.startswith(("multiprocessing.", "torchshare."))


def is_standard(connection: Any) -> bool:
    """Whether the program has replaced none of its methods, so that the extension may use its descriptor."""
    plain = (
        native is not None and type(connection) is Connection and vars(connection).keys().isdisjoint(_NAMES)
    )
    return plain and are_untouched(_methods_of(Connection))


def of(writer: Any) -> Route:
    route = getattr(writer, ROUTE, None)
    if route is None:
        route = Route(remote=_peer_is_remote(writer))
        setattr(writer, ROUTE, route)
    return route


def of_queue(writer: Any, cargo: str) -> Route:
    """The route of a queue's own pipe, which carries `cargo` unless something else was assigned."""
    route = getattr(writer, ROUTE, None)
    return route if route is not None and route.cargo is not None else assign(writer, cargo)


def assign(writer: Any, cargo: str) -> Route:
    route = of(writer)._replace(cargo=cargo)
    setattr(getattr(writer, "conn", writer), ROUTE, route)  # Torch's own queue wraps its connections.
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
            os.set_blocking(descriptor, blocking)  # socket() changes this if a default time-out is set.
    except OSError as error:  # The send itself will say what is wrong.
        interrupts.reraise(error)
        return False
    return peer != own and not peer.removeprefix("::ffff:").startswith("127.")
