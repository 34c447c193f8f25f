"""The private parts of torch's CUDA code that torchshare relies on.

Each function looks torch's names up when it is called, because other libraries replace them, and because a
build of torch without CUDA lacks some.
"""

import ctypes
import functools
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage
from torch.multiprocessing import reductions

# What another process needs to open a storage: the result of `export`, or the arguments that
# `reductions.reduce_tensor` gives.
Export = tuple[Any, ...]


class _Positions(NamedTuple):
    device: int  # an ordinal, unless another library has put its own name for the GPU here
    counter: int  # the file of the export's counter, which is followed by the counter's offset in it


_FORMS = {8: _Positions(device=0, counter=4), 15: _Positions(device=6, counter=11)}  # by an export's length


def export(storage: UntypedStorage) -> Export:
    return storage._share_cuda_()


def open_export(exported: Export, ordinal: int) -> UntypedStorage:
    """Return the storage for a result of `export`. The current stream waits for the sender's work on it.

    This is the part of `reductions.rebuild_cuda_tensor` that concerns the storage, with the same cache.
    """
    _, handle, _, offset, _, _, event, event_recorded = exported
    storage = reductions.storage_from_cache(UntypedStorage, (handle, offset))
    if storage is None:
        storage = give_allocator(UntypedStorage._new_shared_cuda(ordinal, *exported[1:]))
        reductions.shared_cache[handle, offset] = reductions.StorageWeakRef(storage)
        return storage
    if event_recorded:  # Torch skips this wait for a storage that is open already, and may read old values.
        torch.cuda.Event.from_ipc_handle(ordinal, event).wait(torch.cuda.current_stream(ordinal))
    count_down(exported)
    return storage


def with_ordinal(exported: Export, ordinal: int) -> Export:
    form = _FORMS.get(len(exported))
    if form is None or not isinstance(exported[form.device], int):
        return exported
    return (*exported[: form.device], ordinal, *exported[form.device + 1 :])


def count_down(exported: Export) -> None:
    """Tell the sender's torch that this export will never become a storage."""
    form = _FORMS.get(len(exported))
    if form is not None and isinstance(exported[form.counter], bytes):
        UntypedStorage._release_ipc_counter_cuda(exported[form.counter], exported[form.counter + 1])
        return
    for part in exported:  # Torch reduces a sparse tensor to the arguments of each of its buffers.
        if type(part) is tuple:
            count_down(part)


def key_of(storage: UntypedStorage) -> tuple[bytes, int] | None:
    """Return the IPC handle and the offset of a storage that torch has exported or opened, or else None."""
    if not has_other_users(storage):
        return None
    if not storage.resizable():
        return _arrival_key(storage)
    exported = export(storage)  # Every export of a storage has the same handle and offset.
    count_down(exported)
    return exported[1], exported[3]


def forget_arrival(storage: UntypedStorage) -> None:
    """Keep torch from taking `storage` for its present memory, if that memory arrives again."""
    reductions.shared_cache.pop(_arrival_key(storage), None)


def _arrival_key(storage: UntypedStorage) -> Any:
    # In torch's cache, the key of an opened storage is a tuple. That of an exported one is its handle alone.
    address, entries = storage._cdata, list(reductions.shared_cache.items())
    return next((key for key, known in entries if known.cdata == address and type(key) is tuple), None)


def has_other_users(storage: UntypedStorage) -> bool:
    """Whether torch has exported `storage`, or has its memory from another process or library."""
    # Every export replaces the storage's deleter, whoever asked for it and whenever.
    return not torch._C._has_Standard_Deleter(storage._cdata)


def is_in_bad_fork() -> bool:
    """Whether this process was forked after torch had initialised CUDA."""
    return getattr(torch.cuda, "_is_in_bad_fork", bool)()


def storage_at(address: int, device: torch.device, nbytes: int) -> UntypedStorage:
    """Wrap memory in a storage that does not own it. Something else must keep the memory alive."""
    storage: Any = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return give_allocator(storage)


def give_allocator(storage: UntypedStorage) -> UntypedStorage:
    """Give torch's CUDA allocator to a storage that wraps foreign memory, and return the storage.

    Torch leaves such a storage without an allocator, and then crashes in `new()`, which uses it. The storage
    still cannot be resized, and its memory is still released by its own deleter.
    """
    offset, allocator = _allocator_field()
    _field(storage, offset).value = allocator
    return storage


@functools.cache
def _allocator_field() -> tuple[int, int | None]:
    """Return where a c10::StorageImpl keeps its allocator, and the address of torch's CUDA allocator."""
    # Python can get the address of only one allocator. A storage made with it shows where the field is.
    known = torch.cuda.memory._host_allocator()
    sample = UntypedStorage(0, allocator=known)
    offset = 0
    while _field(sample, offset).value != known:
        offset += ctypes.sizeof(ctypes.c_void_p)
    ordinary = UntypedStorage(0, device="cuda")
    return offset, _field(ordinary, offset).value


def _field(storage: UntypedStorage, offset: int) -> ctypes.c_void_p:
    return ctypes.c_void_p.from_address(storage._cdata + offset)
