"""The Unix sockets over which programs that give the same name find each other.

A name is an abstract address, which has no file and is released when the last descriptor of its socket is
closed. The process that binds the address builds the value. All others connect, and wait in the socket's
backlog. Each answer carries the listening socket itself, so every process that has got the value accepts on
the same socket, and the name outlives the builder.

An abstract address has no permissions. It contains the user's id, so that users do not meet by chance, and
each side checks the user of the other before it reads or writes a byte.
"""

import array
import contextlib
import errno
import hashlib
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable

from ..errors import TorchShareError

_CREDENTIALS = struct.Struct("iII")
_LENGTH = struct.Struct("Q")
# How long to wait for a bound socket to start listening, and for a newcomer to take its answer.
_PATIENCE_S = 10
_PAUSE_S = 0.01

# The sockets that a thread is still working with. A forked child does not have that thread, so it closes
# them, or their peers would wait for ever.
# The lock keeps a fork from coming between opening a socket and listing it.
_unfinished: set[socket.socket] = set()
_served: list["Server"] = []
_lock = threading.RLock()


def _opened(open_socket: Callable[[], socket.socket]) -> socket.socket:
    with _lock:
        result = open_socket()
        _unfinished.add(result)
        return result


def close(sock: socket.socket) -> None:
    """Close a socket that this module has returned, unless a `Server` has taken it over."""
    with _lock:
        if sock in _unfinished:
            _unfinished.remove(sock)
            sock.close()


def _user_of(peer: socket.socket) -> int:
    return _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[1]


def _wait_for(sock: socket.socket) -> None:
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    poll.poll()


def address_of(name: str) -> str:
    return (
        f"\0torchshare-name-{os.geteuid()}-{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()}"
    )


def meet(name: str) -> tuple[socket.socket, bool]:
    """Returns the name's listening socket and True if it was free, or else a connection to it and False."""
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        sock = _opened(lambda: socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
        try:
            return sock, _bind_or_connect(sock, name)
        except (ConnectionError, BlockingIOError):
            # The name's owner has just ended, or is not listening yet.
            close(sock)
        except BaseException:
            close(sock)
            raise
        if time.monotonic() > deadline:
            raise TorchShareError(
                f"The name {name!r} is taken by a process that does not answer. Choose another."
            )
        time.sleep(_PAUSE_S)


def _bind_or_connect(sock: socket.socket, name: str) -> bool:
    sock.setblocking(False)
    try:
        sock.bind(address_of(name))
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
    else:
        sock.listen(socket.SOMAXCONN)
        return True
    sock.connect(address_of(name))
    if (user := _user_of(sock)) != os.geteuid():
        raise TorchShareError(
            f"The name {name!r} is taken by a process of another user (uid {user}), so nothing was read from "
            "it. Choose another name, such as one with a secret part."
        )
    sock.setblocking(True)
    return False


def receive(peer: socket.socket) -> tuple[bytes, socket.socket] | None:
    """Wait for an answer. Returns it with the listening socket, or None if the other side has gone."""
    try:
        _wait_for(peer)
        listener = _opened(lambda: _receive_socket(peer))
    except ConnectionError:
        return None
    try:
        (length,) = _LENGTH.unpack(_read(peer, _LENGTH.size))
        return _read(peer, length), listener
    except BaseException as error:
        close(listener)
        if isinstance(error, ConnectionError):
            return None
        raise


def _receive_socket(peer: socket.socket) -> socket.socket:
    descriptors = array.array("i")
    _, attached, flags, _ = peer.recvmsg(1, socket.CMSG_SPACE(descriptors.itemsize), socket.MSG_CMSG_CLOEXEC)
    if flags & socket.MSG_CTRUNC:
        raise TorchShareError("per_host() needs one more descriptor. Close some files, or raise `ulimit -n`.")
    if not attached:
        raise ConnectionResetError
    descriptors.frombytes(attached[0][2])
    return socket.socket(fileno=descriptors[0])


def _read(peer: socket.socket, length: int) -> bytes:
    data = bytearray()
    while len(data) < length:
        if not (piece := peer.recv(length - len(data))):
            raise ConnectionResetError
        data += piece
    return bytes(data)


class Server:
    """Takes over a listening socket, and answers on it while this process or a fork of it lives.

    `answer(send)` runs on a thread for each newcomer. `send(data)` returns True if the newcomer confirms.
    """

    def __init__(self, listener: socket.socket, answer: Callable[[Callable[[bytes], bool]], None]) -> None:
        self._listener, self._answer = listener, answer
        self._user, self._inode = os.geteuid(), os.fstat(listener.fileno()).st_ino
        # Every process that has the listener wakes up for a newcomer, but only one gets the connection. The
        # others must not block in accept().
        listener.setblocking(False)
        with _lock:
            self.start()
            _unfinished.remove(listener)
            _served.append(self)
        # Newcomers may have been waiting during the build. Accept them at once, so that they get their answer
        # even if this process exits right away.
        self._accept_all()

    def start(self) -> None:
        threading.Thread(target=self._run, name="torchshare name", daemon=True).start()

    def _run(self) -> None:
        while True:
            _wait_for(self._listener)
            if not self._is_open():
                return
            self._accept_all()

    def _is_open(self) -> bool:
        """Whether the listener's descriptor still refers to the listening socket.

        A program that turns itself into a daemon closes all descriptors, and their numbers are then reused.
        """
        try:
            return os.fstat(self._listener.fileno()).st_ino == self._inode
        except OSError:
            return False

    def _accept_all(self) -> None:
        while True:
            try:
                peer = _opened(lambda: self._listener.accept()[0])
            except BlockingIOError:
                return
            except OSError:  # out of descriptors: the newcomer waits in the backlog
                time.sleep(_PAUSE_S)
                return
            if _user_of(peer) != self._user:
                close(peer)
                continue
            try:
                # The thread is not a daemon, so that the process finishes this answer before it exits.
                threading.Thread(
                    target=self._serve, args=(peer,), name="torchshare name", daemon=False
                ).start()
            except RuntimeError:  # this process is exiting, and the newcomer asks again
                close(peer)

    def _serve(self, peer: socket.socket) -> None:
        def send(data: bytes) -> bool:
            try:
                peer.settimeout(_PATIENCE_S)
                listener = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [self._listener.fileno()])
                peer.sendmsg([b"+"], [listener], socket.MSG_NOSIGNAL)
                peer.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)
                return peer.recv(1) == b"+"
            except OSError:
                return False

        try:
            self._answer(send)
        finally:
            close(peer)


def confirm(peer: socket.socket) -> None:
    """Tell the other side that its answer was loaded."""
    with contextlib.suppress(OSError):  # If the other side has gone, it needs no confirmation.
        peer.send(b"+", socket.MSG_NOSIGNAL)


def _after_fork() -> None:
    _lock.release()
    for sock in list(_unfinished):
        close(sock)
    for server in _served:
        server.start()  # the child has the value too, and threads do not survive a fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork)
