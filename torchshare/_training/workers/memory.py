"""Small pieces of shared memory through which a parent and its workers keep each other up to date.

Each is a file without a name, so it needs no heap and leaves nothing behind. It is passed to a worker as an
argument of its process, and is freed when the last process drops it.
"""

import fcntl
import mmap
import os
import pickle
import tempfile
import threading
import weakref
from multiprocessing import reduction
from typing import Any, Literal

from ..._reducers import Reduced


class _SharedFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    def __reduce__(self) -> Reduced:
        return _reopen, (type(self), reduction.DupFd(self._descriptor))


def _reopen(kind: type[_SharedFile], duplicate: Any) -> _SharedFile:
    descriptor = duplicate.detach()
    os.set_inheritable(descriptor, False)
    return kind(descriptor)


def _new_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("hogwild")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class SharedArray(_SharedFile):
    """Numbers of 8 bytes each, which start at 0. Reading or writing one costs no system call."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._mapping = mmap.mmap(descriptor, 0)

    def view(self, kind: Literal["q", "d"]) -> Any:
        """The numbers as a memoryview of integers ("q") or of floats ("d")."""
        return memoryview(self._mapping).cast(kind)

    @classmethod
    def create(cls, count: int) -> "SharedArray":
        descriptor = _new_file()
        os.ftruncate(descriptor, 8 * count)
        return cls(descriptor)


class SharedValue(_SharedFile):
    """One picklable value, which starts as None. Read and write it only while you hold its lock.

    The lock is a file lock, which the kernel releases when its process dies.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._thread_lock = threading.RLock()  # a file lock does not exclude the threads of one process
        self._read_size = 1024

    @classmethod
    def create(cls) -> "SharedValue":
        return cls(_new_file())

    def acquire(self, wait: bool = True) -> bool:
        """Take the lock. Without `wait`, return False if another process has it."""
        self._thread_lock.acquire()
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException as error:
            self._thread_lock.release()
            if isinstance(error, BlockingIOError):
                return False
            raise
        return True

    def release(self, *_: object) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
        self._thread_lock.release()

    __enter__ = acquire
    __exit__ = release

    def read(self) -> Any:
        while len(data := os.pread(self._descriptor, self._read_size, 0)) == self._read_size:
            self._read_size *= 4
        return pickle.loads(data) if data else None  # it ignores the tail of an earlier, longer value

    def write(self, value: Any) -> None:
        os.pwrite(self._descriptor, pickle.dumps(value), 0)
