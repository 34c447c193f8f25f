"""The C library's allocator, which may keep freed memory for itself."""

import ctypes
import time

from . import interrupts


def return_freed_memory() -> None:
    """Give the pages of freed buffers back to the kernel.

    Once a program has freed a large buffer, glibc serves others of up to 32 MiB from its own heap, and keeps
    their pages when they are freed. A model that was moved to shared memory would then be resident twice.
    """
    with interrupts.suppress(AttributeError, OSError, TypeError):  # Only glibc has this function.
        ctypes.CDLL(None).malloc_trim(0)


_rested_at = 0.0


def return_freed_memory_if_rested() -> None:
    """For a frequent caller. A trim visits every free chunk, so it gets a twentieth of the time at most."""
    global _rested_at
    if (start := time.monotonic()) >= _rested_at:
        return_freed_memory()
        _rested_at = start + 20 * (time.monotonic() - start)
