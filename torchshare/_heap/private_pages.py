"""Maps a shared storage that no longer changes copy-on-write, so that a write stays in its process.

A forked child would inherit the pages that its parent has written, while a child that is sent the storage
would not see them. So a forked child puts the shared bytes back. Tensors that borrow those pages keep their
values, as they do when they are sent.
"""

import ctypes
import gc
import mmap
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, UntypedStorage

from .._compat import storages as torch_storages
from .._system import forks, interrupts
from .._system.weak import WeakValues
from . import storages

_HEADER_BYTES = 64  # Torch's file_system strategy keeps a reference count before the data.
_PRESENT_OR_SWAPPED, _OF_A_FILE = 3 << 62, 1 << 61  # the bits of an entry of /proc/self/pagemap
_ENTRY_BYTES = 8
_PAGES_AT_ONCE = 1 << 15

_alive: WeakValues["PrivatePages"] = WeakValues()


class PrivatePages:
    def __init__(self, storage: UntypedStorage) -> None:
        block = storages.block_of(storage)
        buffer: Any = _map_torchs(storage) if block is None else block.private_view(None)
        self._storage = storage
        self._bytes = numpy.frombuffer(buffer, numpy.uint8, storage.nbytes())
        self.address: int = self._bytes.__array_interface__["data"][0]
        _alive[id(self)] = self

    def written(self, pagemap: int) -> Iterator[slice]:
        """Yields each page whose bytes differ from the shared ones."""
        length, skew = len(self._bytes), self.address % mmap.PAGESIZE
        for page in _copied_pages(pagemap, self.address, length):
            part = slice(max(0, page * mmap.PAGESIZE - skew), min(length, (page + 1) * mmap.PAGESIZE - skew))
            if self._bytes[part].tobytes() != self._shared(part):
                yield part

    def restore(self, part: slice) -> None:
        self._bytes[part] = memoryview(self._shared(part))

    def holds(self, storage: UntypedStorage) -> bool:
        return 0 <= storage.data_ptr() - self.address < len(self._bytes)

    def _shared(self, part: slice) -> bytes:
        return ctypes.string_at(self._storage.data_ptr() + part.start, part.stop - part.start)


def _map_torchs(storage: Any) -> Any:
    """The mapping for a storage that torch has shared, by either of its strategies."""
    length = storage.nbytes()
    with interrupts.suppress(RuntimeError):  # It has a name, and no descriptor.
        return mmap.mmap(storage._get_shared_fd(), length, access=mmap.ACCESS_COPY)
    name = storage._share_filename_cpu_()[1].decode()
    if sys.platform == "win32":
        return memoryview(mmap.mmap(-1, _HEADER_BYTES + length, name, mmap.ACCESS_COPY))[_HEADER_BYTES:]
    from _posixshmem import shm_open

    with open(shm_open(name, os.O_RDONLY), "rb", 0) as file:
        whole = mmap.mmap(file.fileno(), _HEADER_BYTES + length, access=mmap.ACCESS_COPY)
    return memoryview(whole)[_HEADER_BYTES:]


def _copied_pages(pagemap: int, address: int, length: int) -> Iterator[int]:
    """Yields the pages that are this process's own and not the file's, counting from the first one."""
    first, end = address // mmap.PAGESIZE, -(-(address + length) // mmap.PAGESIZE)
    if length <= mmap.PAGESIZE:  # Comparing is quicker than asking.
        yield from range(end - first)
        return
    for start in range(first, end, _PAGES_AT_ONCE):
        data = os.pread(pagemap, min(_PAGES_AT_ONCE, end - start) * _ENTRY_BYTES, start * _ENTRY_BYTES)
        entries = numpy.frombuffer(data, numpy.uint64)
        own = (entries & _PRESENT_OR_SWAPPED != 0) & (entries & _OF_A_FILE == 0)
        yield from (numpy.flatnonzero(own) + (start - first)).tolist()


def _forget_parents_writes() -> None:
    if (
        not (alive := _alive.values())
        or torch_storages.swap is None
        or not os.access("/proc/self/pagemap", os.R_OK)
    ):
        return
    with open("/proc/self/pagemap", "rb", 0) as pagemap:
        written = {pages: parts for pages in alive if (parts := list(pages.written(pagemap.fileno())))}
    for storage in _dense_storages() if written else ():
        if any(pages.holds(storage) for pages in written):
            # This is not clone(), which uses OpenMP, and may hang in a forked child.
            own = UntypedStorage(storage.nbytes(), device="cpu")
            ctypes.memmove(own.data_ptr(), storage.data_ptr(), storage.nbytes())
            torch_storages.swap(storage, own)
            vars(storage)["_torchshare_left"] = own  # An array from `.numpy()` may still point there.
    for pages, parts in written.items():
        for part in parts:
            pages.restore(part)


def _dense_storages() -> list[UntypedStorage]:
    found = []
    for obj in gc.get_objects():
        if issubclass(type(obj), Tensor) and type(obj).__torch_dispatch__ is Tensor.__torch_dispatch__:
            # A sparse tensor, for one, has no storage.
            with interrupts.suppress(RuntimeError), torch._C.DisableTorchFunction():
                found += [obj.untyped_storage()] if obj.is_cpu and obj.data_ptr() else []
    return found


forks.in_child(_forget_parents_writes)
