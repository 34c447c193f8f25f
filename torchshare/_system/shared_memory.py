"""Small pieces of shared memory, with a lock, through which a parent and its children inform each other.

Each is a file without a name, so it needs no heap and leaves nothing behind. It is passed to a child as an
argument of its process, and is freed when the last process drops it. Only the pages in use take memory.
"""

import mmap
import multiprocessing
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

from ..errors import TorchShareError
from . import interrupts

_ON_WINDOWS = os.name == "nt"
_HALF = 16 << 20
_HEADER = 64


class SharedBytes:
    """Bytes that start as zeros. Reading or writing them costs no system call."""

    def __init__(self, size: int) -> None:
        # Windows finds the memory by a name, which goes with its last user. Its locks are not on files.
        source = f"torchshare-{os.urandom(16).hex()}" if _ON_WINDOWS else _new_file(size)
        self._open(
            size, source, None if hasattr(os, "lockf") else multiprocessing.get_context("spawn").Lock()
        )

    def _open(self, size: int, source: Any, lock: Any) -> None:
        self._size, self._source, self._lock = size, source, lock
        self._thread_lock = threading.RLock()  # a file lock does not exclude the threads of one process
        if _ON_WINDOWS:
            self.bytes = mmap.mmap(-1, size, tagname=source)  # type: ignore[call-arg]
        else:
            weakref.finalize(self, os.close, source).atexit = False
            os.set_inheritable(source, False)
            self.bytes = mmap.mmap(source, size)
        self.words = memoryview(self.bytes).cast("q")  # the same memory, as integers of 8 bytes

    def __getstate__(self) -> tuple[int, Any, Any]:
        return self._size, self._source if _ON_WINDOWS else reduction.DupFd(self._source), self._lock

    def __setstate__(self, state: tuple[int, Any, Any]) -> None:
        size, source, lock = state
        self._open(size, source if _ON_WINDOWS else source.detach(), lock)

    def locked(self, action: Callable[[], object], wait: bool = True) -> bool:
        """Call `action` under the lock. Without `wait`, return False instead if another process has the lock.

        It is no context manager, since a signal handler could then raise between taking the lock and
        entering.
        """
        with self._thread_lock:
            try:
                if taken := self._take(wait):
                    action()
                return taken
            finally:
                if self._lock is None:
                    os.lockf(self._source, os.F_ULOCK, 0)
                elif self._lock._semlock._is_mine():
                    self._lock.release()

    def _take(self, wait: bool) -> bool:
        if self._lock is not None:
            return self._lock.acquire(wait)
        with interrupts.suppress(BlockingIOError, PermissionError):
            os.lockf(self._source, os.F_LOCK if wait else os.F_TLOCK, 0)
            return True
        return False


def _new_file(size: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("hogwild")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


class SharedLog(SharedBytes):
    """A series of byte strings, which one process appends to without the lock.

    Everything else needs the lock. Each change takes effect by the write of one word, so a process that is
    killed or interrupted leaves no half of one. For that there are two areas, and `replace` fills the other.
    """

    # The first word says which area is in use. Then come, for each, where its entries begin and where they
    # end.

    def __init__(self) -> None:
        super().__init__(_HEADER + 2 * _HALF)
        self.words[1] = self.words[2] = _HEADER

    @property
    def used(self) -> int:
        """The number of bytes that were written since `replace`."""
        area = self.words[0]
        return self.words[2 + 2 * area] - _HEADER - area * _HALF

    def append(self, data: bytes) -> None:
        area = self.words[0]
        self.words[2 + 2 * area] = self._write(area, self.words[2 + 2 * area], data)

    def replace(self, data: bytes) -> None:
        """Make `data` the only entry."""
        area = 1 - self.words[0]
        start = self.words[1 + 2 * area] = _HEADER + area * _HALF
        self.words[2 + 2 * area] = self._write(area, start, data)
        self.words[0] = area

    def _write(self, area: int, start: int, data: bytes) -> int:
        end = start + 4 + len(data)
        if end > _HEADER + (area + 1) * _HALF:
            raise TorchShareError(
                f"More than {_HALF >> 20} MiB of metrics or of a scheduler's state are waiting for another "
                "process. Report fewer names, and keep large data out of the scheduler."
            )
        self.bytes[start:end] = len(data).to_bytes(4) + data
        return end

    def entries(self, take: bool = False) -> list[bytes]:
        """The entries. With `take`, they are removed."""
        area = self.words[0]
        at, end = self.words[1 + 2 * area], self.words[2 + 2 * area]
        found = []
        while at < end:
            start = at + 4
            at = start + int.from_bytes(self.bytes[at:start])
            found.append(self.bytes[start:at])
        if take:
            self.words[1 + 2 * area] = end
        return found


class SharedValue(SharedLog):
    """One picklable value, which starts as None. Read and write it only under its lock."""

    def read(self) -> Any:
        return next(map(pickle.loads, self.entries()), None)

    def write(self, value: Any) -> None:
        self.replace(pickle.dumps(value))
