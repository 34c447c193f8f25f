"""Patches for UntypedStorage.

Without them, torch mistakes heap memory for private memory, and copies it out of the heap to share it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage

from .._heap import kept, storages
from .._reducers import storage as reducer
from ..errors import TorchShareError
from . import reducers
from .installation import Action, Feature, Patch

Method = Callable[..., Any]


def is_shared(stock: Method) -> Method:
    return lambda self: storages.is_shared(self) or stock(self)


def share_memory(stock: Method) -> Method:
    """Moves a storage into the heap. After uninstall(), it only leaves alone those that are there."""

    def share_memory_(self: UntypedStorage, *args: Any, **kwargs: Any) -> UntypedStorage:
        if storages.block_of(self) is not None:
            return self
        if args or kwargs or reducer.goes_elsewhere():
            return stock(self, *args, **kwargs)
        reducer.make_shared(self)
        kept.review_if_due()
        return self

    return share_memory_


def new_shared(stock: Any) -> Any:
    """Makes `_new_shared` allocate in the heap. It gives zeros, as torch's new file does."""

    def _new_shared(cls: type, size: int, *, device: Any = "cpu", **kwargs: Any) -> UntypedStorage:
        ours = torch.device(device).type == "cpu" and not kwargs and not reducer.goes_elsewhere()
        storage = storages.allocate(size, zeros=True) if ours else None
        return storage if storage is not None else stock.__func__(cls, size, device=device, **kwargs)

    return classmethod(_new_shared)


def new(stock: Method) -> Method:
    """Torch's `new` crashes on a storage without an allocator, such as one in the heap or a slice of that."""
    return lambda self: stock(self) if self.resizable() else UntypedStorage(0, device=self.device)


def byteswap(stock: Method) -> Method:
    """Torch's reads the storage from the host, and so crashes on GPU memory."""

    def _byteswap(self: UntypedStorage, size: int) -> None:
        if not self.is_cuda:
            return stock(self, size)
        stock(on_cpu := self.cpu(), size)
        self.copy_(on_cpu)

    return _byteswap


def resize(stock: Method) -> Method:
    """Lets a storage in the heap be resized to 0, which is how programs free a tensor's memory.

    A block cannot be resized to any other length.
    """

    def resize_(self: UntypedStorage, size: int) -> UntypedStorage:
        if size == 0 and storages.block_of(self) is not None:
            storages.let_go(self)
            return self
        return stock(self, size)

    return resize_


def leave_heap(stock: Method) -> Method:
    """Guards the private methods that copy a storage into torch's own shared memory.

    They raise if another process or an unread message has the storage's block.
    """

    def guarded(self: UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        block = storages.block_of(self)
        if block is not None and not block.alone():
            raise TorchShareError(
                f"{stock.__name__}() would copy this storage out of torchshare's heap, and other processes "
                "would stop seeing its writes. Send it through multiprocessing, call this on a clone(), or "
                "set TORCHSHARE_TRANSPORT=torch."
            )
        return stock(self, *args, **kwargs)

    return guarded


# This feature stays after uninstall() if this process holds a block. Without it, torch would silently copy
# such a storage out of the heap, and end its sharing.
HEAP = Feature(
    "heap",
    [
        Patch("torch", "UntypedStorage.is_shared", is_shared),
        Patch("torch", "UntypedStorage.share_memory_", share_memory),
        Patch("torch", "UntypedStorage.new", new),
        Patch("torch", "UntypedStorage.resize_", resize),
        Patch("torch", "UntypedStorage._share_fd_cpu_", leave_heap),
        Patch("torch", "UntypedStorage._share_filename_cpu_", leave_heap),
        Action("guarding the registered reducer for storages", reducers.guard_blocks),
        Patch("torch.multiprocessing.reductions", "reduce_storage", reducers.keep_blocks),
    ],
)

FEATURES = [
    HEAP,
    Feature("swapping bytes on a GPU", [Patch("torch", "UntypedStorage._byteswap", byteswap)]),
    Feature("batches in the heap", [Patch("torch", "UntypedStorage._new_shared", new_shared)], ["heap"]),
]
