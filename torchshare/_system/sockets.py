"""Messages with descriptors between processes of one user, over Unix sockets, and the server for them.

An address is abstract: it has no file, and is free again when the last descriptor of its socket is closed.
Such an address has no permissions, so each side checks the user of the other before it reads or writes.
"""

import array
import errno
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence

from . import interrupts

_CREDENTIALS = struct.Struct("iII")
_LENGTH = struct.Struct("Q")
_PAUSE_S = 0.01

# The sockets that a forked child must close. It does not have the threads that work with them, so their peers
# would wait for ever. The lock keeps a fork from coming between opening a socket and listing it.
_not_inherited: set[socket.socket] = set()
_inherited: list["Server"] = []
_lock = threading.RLock()


class OtherUser(PermissionError):
    """The address belongs to a process of another user."""


def opened(open_socket: Callable[[], socket.socket]) -> socket.socket:
    """Returns the new socket, which a forked child will not have. Close it with `close`."""
    with _lock:
        result = open_socket()
        _not_inherited.add(result)
        return result


def close(sock: socket.socket) -> None:
    """Close a socket that this module has returned, unless a server that children inherit has taken it."""
    with _lock:
        if sock in _not_inherited:
            _not_inherited.remove(sock)
            sock.close()


def listen(name: str) -> socket.socket:
    """Raises OSError with EADDRINUSE if the name is taken."""
    sock = opened(lambda: socket.socket(socket.AF_UNIX))
    try:
        sock.bind(_address(name))
        sock.listen(socket.SOMAXCONN)
    except BaseException:
        close(sock)
        raise
    return sock


def connect(name: str, timeout: float | None) -> socket.socket:
    """Raises ConnectionError if nobody listens, and BlockingIOError if too many others wait already."""
    sock = opened(lambda: socket.socket(socket.AF_UNIX))
    try:
        sock.setblocking(False)
        sock.connect(_address(name))
        if (user := _user_of(sock)) != os.geteuid():
            raise OtherUser(f"a process of another user (uid {user})")
        sock.settimeout(timeout)
    except BaseException:
        close(sock)
        raise
    return sock


def _address(name: str) -> str:
    return f"\0torchshare-{name}"


def _user_of(peer: socket.socket) -> int:
    return _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[1]


def wait_for(sock: socket.socket) -> None:
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    poll.poll()


def send(peer: socket.socket, data: bytes, descriptors: Sequence[int] = ()) -> None:
    attached = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
    peer.sendmsg([b"+"], attached, socket.MSG_NOSIGNAL)
    peer.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)


def receive_descriptor(peer: socket.socket) -> int | None:
    """Read the start of a message, and return the descriptor that came with it. Call `receive_data` next."""
    descriptors = array.array("i")
    start, attached, flags, _ = peer.recvmsg(
        1, socket.CMSG_LEN(descriptors.itemsize), socket.MSG_CMSG_CLOEXEC
    )
    if flags & socket.MSG_CTRUNC:
        raise OSError(errno.EMFILE, "this process has too many open files; raise `ulimit -n`")
    if not start:
        raise ConnectionResetError("the other process ended before it answered")
    for _, _, packed in attached:
        descriptors.frombytes(packed)
    return descriptors[0] if descriptors else None


def receive_data(peer: socket.socket) -> bytes:
    (length,) = _LENGTH.unpack(_read(peer, _LENGTH.size))
    return _read(peer, length)


def _read(peer: socket.socket, length: int) -> bytes:
    data = bytearray()
    while len(data) < length:
        if not (piece := peer.recv(length - len(data))):
            raise ConnectionResetError("the other process ended in the middle of its message")
        data += piece
    return bytes(data)


class Server:
    """Takes over a listening socket, and calls `answer(peer)` on a new thread for each connection.

    It serves for as long as this process lives. With `inherited`, so does each forked child. If `answer`
    raises an OSError, the peer has gone or is stuck, and the connection is closed in silence.
    """

    def __init__(
        self,
        listener: socket.socket,
        answer: Callable[[socket.socket], None],
        timeout: float,
        inherited: bool,
    ) -> None:
        self._listener, self._answer, self._timeout = listener, answer, timeout
        self._user, self._inode = os.geteuid(), os.fstat(listener.fileno()).st_ino
        # Every process that has the listener wakes up for a connection, but only one gets it. The others must
        # not block in accept().
        listener.setblocking(False)
        with _lock:
            if inherited:
                _inherited.append(self)
                _not_inherited.remove(listener)
            self.start()
        # Peers may be waiting already. Accept them at once, so that they get their answer even if this
        # process exits right away.
        self._accept_all()

    def start(self) -> None:
        threading.Thread(target=self._run, name="torchshare server", daemon=True).start()

    def _run(self) -> None:
        while True:
            wait_for(self._listener)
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
        while (peer := self._accept()) is not None:
            # The thread is not a daemon, so that the process finishes this answer before it exits.
            thread = threading.Thread(
                target=self._serve, args=(peer,), name="torchshare answer", daemon=False
            )
            try:
                thread.start()
            except RuntimeError as error:  # This process is exiting.
                interrupts.reraise(error)
                close(peer)

    def _accept(self) -> socket.socket | None:
        try:
            return opened(lambda: self._listener.accept()[0])
        except OSError as error:
            interrupts.reraise(error)
            if not isinstance(error, BlockingIOError):  # Out of descriptors: the peer waits in the backlog.
                time.sleep(_PAUSE_S)
            return None

    def _serve(self, peer: socket.socket) -> None:
        try:
            with interrupts.suppress(OSError):
                if _user_of(peer) == self._user:
                    peer.settimeout(self._timeout)
                    self._answer(peer)
        finally:
            close(peer)


def _after_fork() -> None:
    _lock.release()
    for sock in list(_not_inherited):
        close(sock)
    for server in _inherited:
        server.start()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork)
