"""Tells which processes have the same GPU memory, and lets one of them leave it for a copy of its own."""

import torch
from torch import UntypedStorage

from .._compat import cuda as torch_cuda
from .._compat import storages as torch_storages
from . import allocations, gpus, identity


def name_of(storage: UntypedStorage) -> str | None:
    """Return a name that is equal in all processes that have this memory, or None if it is private."""
    if storage.nbytes() == 0:
        return None
    if allocation := allocations.containing(storage.data_ptr()):
        return f"{allocation.id.hex()} {storage.data_ptr() - allocation.address}"
    key = torch_cuda.key_of(storage)
    return None if key is None else f"{gpus.name_of(storage.device.index)[0]} {key[0].hex()} {key[1]}"


def make_private(storage: UntypedStorage) -> None:
    """Give `storage` a copy of its memory in place, so that all its views follow."""
    assert torch_storages.swap is not None
    torch.cuda.synchronize(storage.device)  # Another stream may still be writing the old memory.
    copy = storage.clone()
    torch.cuda.synchronize(storage.device)  # After the swap, any stream may use the copy.
    with identity.lock:
        torch_cuda.forget_arrival(storage)
        torch_storages.swap(storage, copy)
