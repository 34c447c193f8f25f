"""Reads and writes GPU memory through the driver itself, so that a check needs no CUDA build of torch."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from ...._cuda.allocations import Allocation

_NON_BLOCKING = 1
_DELAY_US = 300_000
# Memory for the sem_t of `busy`. It is global, because the driver may use it after `busy` has returned.
_gate = (c_uint64 * 8)()


def call(name: str, *arguments: object) -> None:
    if result := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise RuntimeError(f"{name} failed with error {result}")


@contextlib.contextmanager
def context_of(ordinal: int) -> Iterator[None]:
    device, context = c_int(), c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), ordinal)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", byref(context))


def read(allocation: Allocation, size: int, offset: int = 0) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    with context_of(allocation.device):
        call("cuMemcpyDtoH_v2", buffer, c_uint64(allocation.address + offset), c_size_t(size))
    return buffer.raw


def write(allocation: Allocation, data: bytes, offset: int = 0) -> None:
    with context_of(allocation.device):
        call("cuMemcpyHtoD_v2", c_uint64(allocation.address + offset), data, c_size_t(len(data)))
        call("cuCtxSynchronize")  # a copy from pageable memory may return before it has arrived


def fill_later(ordinal: int, address: int, value: int, size: int) -> None:
    """Queue a write on a side stream, behind a delay, and return at once."""
    stream = c_void_p()
    with context_of(ordinal):
        call("cuStreamCreate", byref(stream), _NON_BLOCKING)
        call("cuLaunchHostFunc", stream, ctypes.CDLL(None).usleep, c_void_p(_DELAY_US))
        call("cuMemsetD8Async", c_uint64(address), value, c_size_t(size), stream)
        call("cuStreamDestroy_v2", stream)


@contextlib.contextmanager
def busy(ordinal: int) -> Iterator[None]:
    """Queue work on a side stream that does not finish before the `with` block ends."""
    libc, stream = ctypes.CDLL(None), c_void_p()
    libc.sem_init(_gate, 0, 0)
    with context_of(ordinal):
        call("cuStreamCreate", byref(stream), _NON_BLOCKING)
        call("cuLaunchHostFunc", stream, libc.sem_wait, _gate)
    try:
        yield
    finally:
        libc.sem_post(_gate)
        with context_of(ordinal):
            call("cuStreamDestroy_v2", stream)


def free_bytes(ordinal: int) -> int:
    free, total = c_size_t(), c_size_t()
    with context_of(ordinal):
        call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value
