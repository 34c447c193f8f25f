"""Hands a descriptor to another process of the same user, over a Unix socket.

The socket has an abstract name, so it ends with its process and leaves no file. Such a name has no
permissions: both sides check the other's user instead. A request is a few bytes that say which
descriptor is wanted. The answer is one byte, with the descriptor attached if there is one.
"""

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Callable

Provider = Callable[[bytes], int | None]

_CREDENTIALS = struct.Struct("iII")
_MAX_REQUEST = 256
_TIMEOUT_S = 60
_listeners: dict[str, socket.socket] = {}
_lock = threading.Lock()


def offer(name: str, provide: Provider) -> None:
    """Answer requests to `name` until this process ends. Offering a name again does nothing.

    `provide(request)` runs on a thread of its own. It returns a new descriptor, which is closed once it
    is sent, or None if it has none.
    """
    with _lock:
        if name in _listeners:
            return
        with contextlib.ExitStack() as undo:
            listener = undo.enter_context(_socket())
            listener.settimeout(None)
            listener.bind(_address(name))
            listener.listen(socket.SOMAXCONN)
            threading.Thread(target=_serve, args=(listener, provide), name="torchshare", daemon=True).start()
            undo.pop_all()
        _listeners[name] = listener


def fetch(name: str, request: bytes) -> int | None:
    """Return a descriptor from the process that offers `name`, or None if it has none for `request`.

    Raises ConnectionError if that process is gone, and another OSError for any other failure.
    """
    with _socket() as peer:
        peer.connect(_address(name))
        if not _same_user(peer):
            raise PermissionError("the sender belongs to another user")
        peer.send(request)
        answer, descriptors, flags, _ = socket.recv_fds(peer, 1, 1)
    if flags & socket.MSG_CTRUNC:
        raise OSError("this process has too many open files; raise `ulimit -n`")
    if not answer:
        raise ConnectionResetError("the sender ended before it answered")
    if not descriptors:
        return None
    os.set_inheritable(descriptors[0], False)
    return descriptors[0]


def _socket() -> socket.socket:
    result = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    result.settimeout(_TIMEOUT_S)
    return result


def _address(name: str) -> str:
    return f"\0torchshare-{name}"


def _same_user(peer: socket.socket) -> bool:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] == os.geteuid()


def _serve(listener: socket.socket, provide: Provider) -> None:
    while True:
        try:
            peer, _ = listener.accept()
        except OSError:  # out of descriptors: the request waits in the backlog
            time.sleep(0.05)
            continue
        # Errors are ignored: the asking process sees the connection end with no answer, and reports that.
        with peer, contextlib.suppress(Exception):
            if _same_user(peer):
                peer.settimeout(_TIMEOUT_S)
                _answer(peer, provide(peer.recv(_MAX_REQUEST)))


def _answer(peer: socket.socket, descriptor: int | None) -> None:
    if descriptor is None:
        peer.send(b"-")
        return
    try:
        socket.send_fds(peer, [b"+"], [descriptor])
    finally:
        os.close(descriptor)


def _forget_in_child() -> None:
    # The thread did not survive the fork, and a listener kept open would leave requests unanswered.
    global _lock
    _lock = threading.Lock()
    while _listeners:
        _listeners.popitem()[1].close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
