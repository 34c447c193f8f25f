"""per_host(build, name=...): one value for all programs of a user on a host that give the same name.

The builder takes a snapshot of the value. Every process that gets the snapshot keeps it, and passes it on to
newcomers. If the other side dies at any point, a newcomer starts again, and builds if the name is free.
"""

import functools
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from .._system import allocator, forks
from ..errors import TorchShareError
from . import parcels, rendezvous, snapshot
from .snapshot import Snapshot

# How many times a newcomer asks for the snapshot before it raises. An attempt can fail because the process
# that answers dies just then.
_ATTEMPTS = 5

_values: dict[str, Any] = {}
_building: set[tuple[str, int]] = set()  # each name, with the thread that builds it
forks.in_child(_building.clear)


class _NotDelivered(Exception):
    """An answer came, but its snapshot could not be opened. `__cause__` has the reason."""


def share_by_name(build: Callable[[], Any], name: str) -> Any:
    _refuse_misuse(name)
    failures = 0
    while name not in _values:
        sock, is_listener = rendezvous.meet(name)
        try:
            if is_listener:
                _build(build, name, sock)
            else:
                _fetch(name, sock)
        except _NotDelivered as failure:
            failures += 1
            if failures == _ATTEMPTS:
                raise TorchShareError(
                    f"The value of {name!r} cannot be received from another process: {failure.__cause__}"
                ) from failure.__cause__
        finally:
            rendezvous.close(sock)
    return _values[name]


def _refuse_misuse(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"per_host() takes a string as the name, not {type(name).__name__}.")
    if not name:
        raise ValueError("per_host() needs a name that is not empty.")
    if sys.platform != "linux":
        raise TorchShareError(
            "Sharing by name needs Linux. Build the value once, and send it to the workers."
        )
    if (name, threading.get_ident()) in _building:
        raise TorchShareError(
            f"The function that builds {name!r} asks for that name, and would wait for itself."
        )


def _build(build: Callable[[], Any], name: str, listener: socket.socket) -> None:
    task = name, threading.get_ident()
    _building.add(task)
    try:
        value = build()
        _keep(name, value, snapshot.take(value), listener)
        allocator.return_freed_memory()
    finally:
        _building.discard(task)


def _fetch(name: str, peer: socket.socket) -> None:
    answer = rendezvous.receive(peer)
    if answer is None:
        return
    data, listener = answer
    try:
        if name not in _values:  # another thread of this process may have built it meanwhile
            taken = _open(data)
            rendezvous.confirm(peer)
            _keep(name, taken.load(), taken, listener)
    finally:
        rendezvous.close(listener)


def _keep(name: str, value: Any, taken: Snapshot, listener: socket.socket) -> None:
    _values.setdefault(name, value)
    rendezvous.Server(listener, functools.partial(_answer, taken))


def _answer(taken: Snapshot, send: Callable[[bytes], bool]) -> None:
    try:
        parcel = parcels.pack(taken)
    except Exception as error:
        send(pickle.dumps(TorchShareError(f"{type(error).__name__}: {error}")))
        return
    if not send(pickle.dumps(parcel)):
        parcel.discard()


def _open(data: bytes) -> Snapshot:
    try:
        answer = pickle.loads(data)
        if isinstance(answer, Exception):
            raise answer
        return answer.open()
    except Exception as error:
        raise _NotDelivered from error
