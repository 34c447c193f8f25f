"""What holds a torchshare.Latest in a process that has no heap: a temporary file without a name.

The file begins with a header that says where the newest version lies. A publish writes its version beside
that one, and then the header, so a kill leaves one or the other. Each reader copies the version out.
"""

import contextlib
import ctypes
import math
import mmap
import multiprocessing
import os
import struct
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing import reduction
from typing import Any, Self

import torch

from .._pickling import Reduced
from .._pickling.message import Message, Route
from .._system import forks

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

# The count of versions, and the newest one's offset, the length of its pickle and that of its other bytes.
_HEADER = struct.Struct("4Q")
_SECONDS_PER_LOOK = 0.002

# The kernel's lock on a file belongs to the whole process, and ends when that closes any descriptor of it.
_threads_lock = forks.lock()


class InFile:
    """See `latest._InHeap`."""

    route = Route()

    def __init__(self, descriptor: int, name: str, lock: Any) -> None:
        self._descriptor, self._name, self._lock = descriptor, name, lock
        self._header = mmap.mmap(descriptor, _HEADER.size, access=mmap.ACCESS_READ)

    @classmethod
    def create(cls) -> Self:
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(bytes(_HEADER.size))
            # The kernel's lock ends with a process that is killed. Windows has to do with an ordinary one.
            lock = None if fcntl else multiprocessing.get_context("spawn").RLock()
            return cls(os.dup(file.fileno()), str(file.name), lock)

    def __reduce__(self) -> Reduced:
        passed = None if sys.platform == "win32" else reduction.DupFd(self._descriptor)
        return _arrive, (passed, self._name, self._lock)

    def __del__(self, close: Any = os.close, lock: Any = _threads_lock) -> None:
        with lock:
            self._header.close()
            close(self._descriptor)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Any]:
        with _threads_lock, self._lock or contextlib.nullcontext():
            try:
                if self._lock is None:
                    fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
                with open(self._descriptor, "r+b", closefd=False) as file:
                    yield file
            finally:
                if self._lock is None:
                    fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def version(self) -> int:
        return _HEADER.unpack(self._header)[0] - 1

    def wait(self, version: int, timeout: float | None) -> bool:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while self.version() <= version:
            if not time.monotonic() < deadline:
                return False
            time.sleep(_SECONDS_PER_LOOK)
        return True

    def publish(self, message: Message, parts: list[tuple[int, int, int]]) -> int:
        data, length = message.data, max((offset + size for offset, _, size in parts), default=0)
        with self._locked() as file:
            count, old_start, *old_lengths = _HEADER.unpack(self._header)
            fits_before = count == 0 or _HEADER.size + len(data) + length <= old_start
            start = file.seek(_HEADER.size if fits_before else old_start + sum(old_lengths))
            file.write(data)
            for offset, address, size in parts:
                file.seek(start + len(data) + offset)
                file.write((ctypes.c_char * size).from_address(address))
            message.commit()
            file.seek(0)
            file.write(_HEADER.pack(count + 1, start, len(data), length))
        return count

    def read(self) -> tuple[int, Any, Any, object]:
        with self._locked() as file:
            count, start, pickled, length = _HEADER.unpack(self._header)
            private = torch.empty(length, dtype=torch.uint8, device="cpu").numpy()
            file.seek(start)
            data = file.read(pickled)
            file.readinto(private)
        return count - 1, data, private, None


def _arrive(passed: Any, name: str, lock: Any) -> InFile:
    if sys.platform == "win32":  # There the file has a name, until its last descriptor is closed.
        return InFile(os.open(name, os.O_RDWR | os.O_BINARY | os.O_TEMPORARY), name, lock)
    return InFile(passed.detach(), name, lock)
