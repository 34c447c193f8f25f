"""The private parts of torch's CUDA IPC that torchshare relies on.

Each function looks torch's names up when it is called, because other libraries replace them. All but
`storage_at` also cope with a torch that lacks those names. None of the names is needed to send or receive a
tensor as torch does.
"""

from typing import Any, NamedTuple

import torch
from torch import UntypedStorage
from torch.multiprocessing import reductions


class Export(NamedTuple):
    """The arguments of `reductions.rebuild_cuda_tensor`."""

    tensor_class: type
    size: torch.Size
    stride: tuple[int, ...]
    tensor_offset: int
    storage_class: Any
    dtype: torch.dtype
    device: Any  # an ordinal, unless another library has put its own name for the GPU here
    handle: bytes | None  # None if the storage is empty
    nbytes: int
    storage_offset: int
    requires_grad: bool
    counter_file: bytes | None
    counter_offset: int
    event: bytes | None
    event_recorded: bool


def export_in(arguments: tuple[Any, ...]) -> Export | None:
    """Name the arguments that `reductions.reduce_tensor` gave. Returns None if they have another form."""
    if len(arguments) != len(Export._fields):
        return None
    export = Export(*arguments)
    known = hasattr(export.storage_class, "_release_ipc_counter") and isinstance(export.counter_file, bytes)
    return export if known else None


def count_down(export: Export) -> None:
    """Tell the sender's torch that this export will never become a storage."""
    export.storage_class._release_ipc_counter(export.counter_file, export.counter_offset)


def _cache_keys(storage: UntypedStorage) -> list[object]:
    entries = list(getattr(reductions, "shared_cache", {}).items())
    return [key for key, reference in entries if reference.cdata == storage._cdata]


def was_received(storage: UntypedStorage) -> bool:
    """Whether `storage` is another process's memory, which torch refuses to send on."""
    # In torch's cache, the key of a received storage is a tuple, and the key of a sent one is its handle
    # alone. A received storage is never resizable, so the cache need not be searched for a resizable one.
    return not storage.resizable() and any(isinstance(key, tuple) for key in _cache_keys(storage))


def has_other_users(storage: UntypedStorage) -> bool:
    """Whether torch has exported `storage`, or has its memory from another process or library."""
    # Every export replaces the storage's deleter, whoever asked for it and whenever, so the deleter is the
    # best evidence. Torch's cache is only a fallback: of the storages that were sent from one segment of the
    # allocator, it remembers only the last.
    is_untouched = getattr(torch._C, "_has_Standard_Deleter", None)
    return not is_untouched(storage._cdata) if is_untouched else bool(_cache_keys(storage))


def is_in_bad_fork() -> bool:
    """Whether this process was forked after torch had initialised CUDA."""
    return getattr(torch.cuda, "_is_in_bad_fork", bool)()


def storage_at(address: int, device: torch.device, nbytes: int) -> UntypedStorage:
    """Wrap memory in a storage that does not own it. Something else must keep the memory alive."""
    return torch._C._construct_storage_from_data_pointer(address, device, nbytes)  # type: ignore[return-value]
