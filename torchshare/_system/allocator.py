"""The C library's allocator, which may keep freed memory for itself."""

import ctypes

from . import interrupts


def return_freed_memory() -> None:
    """Give the pages of freed buffers back to the kernel.

    Once a program has freed a large buffer, glibc serves others of up to 32 MiB from its own heap, and keeps
    their pages when they are freed. A model that was moved to shared memory would then be resident twice.
    """
    with interrupts.suppress(AttributeError, OSError, TypeError):  # Only glibc has this function.
        ctypes.CDLL(None).malloc_trim(0)
