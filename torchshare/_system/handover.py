"""Hands a descriptor to another process of the same user, which asks for it by a name and a request."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable

from . import forks, sockets

Provider = Callable[[bytes], int | None]

_TIMEOUT_S = 60
_offered: set[str] = set()
_lock = forks.lock()
forks.in_child(_offered.clear)


def offer(name: str, provide: Provider) -> None:
    """Answer requests to `name` until this process ends. Offering a name again does nothing.

    `provide(request)` runs on a thread of its own, for one request at a time. It returns a new descriptor,
    which is closed once it is sent, or None if it has none.
    """
    with _lock:
        if name not in _offered:
            answer = functools.partial(_answer, provide, forks.lock())
            sockets.Server(sockets.listen(name), answer, _TIMEOUT_S, inherited=False)
            _offered.add(name)


def _answer(provide: Provider, lock: contextlib.AbstractContextManager[object], peer: socket.socket) -> None:
    sockets.receive_descriptor(peer)
    request = sockets.receive_data(peer)
    try:
        with lock:
            descriptor = provide(request)
    except Exception:
        return  # The asking process sees the connection end with no answer, and reports that.
    try:
        sockets.send(peer, b"", [] if descriptor is None else [descriptor])
    finally:
        if descriptor is not None:
            os.close(descriptor)


def fetch(name: str, request: bytes) -> int | None:
    """Return a descriptor from the process that offers `name`, or None if it has none for `request`.

    Raises ConnectionError if that process is gone, and another OSError for any other failure.
    """
    peer = sockets.connect(name, _TIMEOUT_S)
    try:
        sockets.send(peer, request)
        return sockets.receive_descriptor(peer)
    finally:
        sockets.close(peer)
