"""per_host(build, name=...): one value for all programs of a user on a host that give the same name.

A name is the address of a Unix socket, and contains the user's id, so that users do not meet by chance. The
process that binds it builds the value, and takes a snapshot. All others connect, and wait in the socket's
backlog.

Each answer carries the snapshot and the listening socket itself. So every process that has got the value
accepts on the same socket, and the name outlives the builder. If the other side dies at any point, a newcomer
starts again, and builds if the name is free.
"""

import errno
import functools
import hashlib
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from .._system import allocator, forks, interrupts, sockets
from ..errors import TorchShareError
from . import snapshot
from .snapshot import Snapshot

# How many times a newcomer asks for the snapshot before it raises. An attempt can fail because the process
# that answers dies just then.
_ATTEMPTS = 5
# How long to wait for a bound socket to start listening, and for a newcomer to take its answer.
_PATIENCE_S = 10
_PAUSE_S = 0.01

_values: dict[str, Any] = {}
_building: set[tuple[str, int]] = set()  # each name, with the thread that builds it
forks.in_child(_building.clear)


class _NotDelivered(Exception):
    """An answer came, but its snapshot could not be opened. `__cause__` has the reason."""


def share_by_name(build: Callable[[], Any], name: str) -> Any:
    _refuse_misuse(name)
    failures = 0
    while name not in _values:
        sock, is_listener = meet(name)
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
            sockets.close(sock)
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


def address_of(name: str) -> str:
    return f"name-{os.geteuid()}-{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()}"


def meet(name: str) -> tuple[socket.socket, bool]:
    """Returns the name's listening socket and True if it was free, or else a connection to it and False."""
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        try:
            return sockets.listen(address_of(name)), True
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        try:
            # The name's owner may have just ended, or not be listening yet.
            with interrupts.suppress(ConnectionError, BlockingIOError):
                return sockets.connect(address_of(name), None), False
        except sockets.OtherUser as owner:
            raise TorchShareError(
                f"The name {name!r} is taken by {owner}, so nothing was read from it. Choose another name, "
                "such as one with a secret part."
            ) from None
        time.sleep(_PAUSE_S)
    raise TorchShareError(f"The name {name!r} is taken by a process that does not answer. Choose another.")


def _build(build: Callable[[], Any], name: str, listener: socket.socket) -> None:
    task = name, threading.get_ident()
    _building.add(task)
    try:
        value = build()
        taken = snapshot.take(value)
        if end := next((part for part in taken.parts if isinstance(part, snapshot.ENDS)), None):
            raise TorchShareError(
                f"A {type(end).__name__} can be handed to one process only, so it cannot be shared by name. "
                "Wrap it in torchshare.Local(factory), which builds one in each process."
            )
        _keep(name, value, taken, listener)
        allocator.return_freed_memory()
    finally:
        _building.discard(task)


def _fetch(name: str, peer: socket.socket) -> None:
    """Get the value from the process at the other end. Returns without it if that process has gone."""
    listener = None
    try:
        data = None
        with interrupts.suppress(ConnectionError):
            sockets.wait_for(peer)
            listener = sockets.opened(lambda: _receive_listener(peer))
            data = sockets.receive_data(peer)
        # Another thread of this process may have got the value meanwhile.
        if listener is not None and data is not None and name not in _values:
            taken = _open(data)
            with interrupts.suppress(ConnectionError):  # If the other side has gone, it needs no word.
                sockets.send(peer, b"opened")
            _keep(name, taken.load(), taken, listener)
    finally:
        if listener is not None:
            sockets.close(listener)


def _receive_listener(peer: socket.socket) -> socket.socket:
    try:
        return socket.socket(fileno=sockets.receive_descriptor(peer))
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
    raise TorchShareError("per_host() needs one more descriptor. Close some files, or raise `ulimit -n`.")


def _open(data: bytes) -> Snapshot:
    try:
        answer = pickle.loads(data)
        if isinstance(answer, Exception):
            raise answer
        return answer.open()
    except Exception as error:
        interrupts.reraise(error)
        raise _NotDelivered from error


def _keep(name: str, value: Any, taken: Snapshot, listener: socket.socket) -> None:
    _values.setdefault(name, value)
    sockets.Server(listener, functools.partial(_answer, taken, listener), _PATIENCE_S, inherited=True)


def _answer(taken: Snapshot, listener: socket.socket, peer: socket.socket) -> None:
    parcel = None
    try:
        with snapshot.packed(taken) as parcel:
            sockets.send(peer, pickle.dumps(parcel), [listener.fileno()])
            sockets.receive_descriptor(peer)
    except Exception as error:
        if parcel is not None:
            raise
        refusal = TorchShareError(f"{type(error).__name__}: {error}")
        sockets.send(peer, pickle.dumps(refusal), [listener.fileno()])
