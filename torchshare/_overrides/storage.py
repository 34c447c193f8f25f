"""UntypedStorage. Torch takes heap memory for private memory, and would copy it out again to share it."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage

from .._heap import storages
from .._reducers import storage as reducer
from ..errors import TorchShareError

Method = Callable[..., Any]


def is_shared(stock: Method) -> Method:
    return lambda self: storages.is_shared(self) or stock(self)


def share_memory(_: Method) -> Method:
    def share_memory_(self: UntypedStorage) -> UntypedStorage:
        reducer.share(self)
        return self

    return share_memory_


def keep_block(stock: Method) -> Method:
    """`share_memory_` while torchshare is uninstalled."""
    return lambda self: self if storages.block_of(self) is not None else stock(self)


def reduce_block(stock: Method) -> Method:
    """Torch's own reducer, for programs that call or register it."""

    def reduce_storage(storage: Any) -> Any:
        in_heap = type(storage) is UntypedStorage and storages.block_of(storage) is not None
        return reducer.reduce_storage(storage) if in_heap else stock(storage)

    return reduce_storage


def new_shared(stock: Any) -> Any:
    """`default_collate` and PyG build their batches in what this returns."""

    def _new_shared(cls: type, size: int, *, device: Any = "cpu") -> UntypedStorage:
        storage = storages.allocate(size) if torch.device(device).type == "cpu" else None
        return storage if storage is not None else stock.__func__(cls, size, device=device)

    return classmethod(_new_shared)


def new(stock: Method) -> Method:
    """Torch asks the storage's allocator for the new one, and crashes if it has none."""
    return lambda self: (
        UntypedStorage(0, device="cpu") if storages.block_of(self) is not None else stock(self)
    )


def resize(stock: Method) -> Method:
    """Programs free a tensor's memory by resizing its storage to 0. A block has no other size but its own."""

    def resize_(self: UntypedStorage, size: int) -> UntypedStorage:
        if size == 0 and storages.block_of(self) is not None:
            storages.let_go(self)
            return self
        return stock(self, size)

    return resize_


def leave_heap(stock: Method) -> Method:
    """For the private methods that copy a storage into torch's shared memory."""

    def share(self: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        block = storages.block_of(self)
        if block is not None and not block.alone():
            raise TorchShareError(
                f"{stock.__name__}() would copy this storage out of torchshare's heap, and other processes "
                "would stop seeing its writes. Send it through multiprocessing, call this on a clone(), or "
                "set TORCHSHARE_TRANSPORT=torch."
            )
        return stock(self, *args, **kwargs)

    return share


def reset_torch_locks() -> None:
    """Another thread may have been sharing a storage when this process was forked."""
    torch.storage._share_memory_lock = threading.Lock()
    torch.storage._share_memory_map.clear()
