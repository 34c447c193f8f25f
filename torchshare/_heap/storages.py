"""Storages and blocks: which block a storage lives in, moving it there, and wrapping one that arrives.

A storage owns its block through torch's deleter, so the block is held for as long as any view, array or
DLPack export of it lives. The storage also names its block in an attribute, which counts only while
their addresses agree.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, UntypedStorage, frombuffer, uint8

from .._compat.storages import swap
from .._system import forks
from ..errors import TorchShareError
from . import family

if TYPE_CHECKING:
    from .._native import Hold

_BLOCK = "_torchshare_block"
_FORMER_BLOCKS = "_torchshare_former_blocks"
_SHARED_EMPTY = "_torchshare_shared_empty"

_move_lock = forks.lock()
shared_by_torch = torch._C.StorageBase.is_shared  # type: ignore[attr-defined]


def block_of(storage: UntypedStorage) -> Hold | None:
    block = storage.__dict__.get(_BLOCK)
    return block if block is not None and block.address == storage.data_ptr() else None


def is_shared(storage: UntypedStorage) -> bool:
    """Whether the storage is in the heap, or was shared while it had no byte to put there."""
    return block_of(storage) is not None or (_SHARED_EMPTY in storage.__dict__ and storage.nbytes() == 0)


def is_private_file(storage: UntypedStorage) -> bool:
    """Torch calls a storage from `from_file(shared=False)` shared, though nobody sees its writes."""
    try:
        return storage.filename is None and storage._get_shared_fd() == -1  # type: ignore[attr-defined]
    except RuntimeError:  # not a mapping that has a descriptor
        return False


def share(storage: UntypedStorage, tensor: Tensor | None = None) -> Hold | None:
    """Move a CPU storage into the heap, views and all, unless it is there. `tensor` is a view of it.

    Returns its block, or None if it is empty, torch has shared it, or this process has no heap.
    """
    block = storage.__dict__.get(_BLOCK)
    if block is not None and block.address == storage.data_ptr():
        return block
    heap = family.home()
    if heap is None:
        return None
    with _move_lock:
        block = block_of(storage)  # another thread may have been first
        if block is not None or (shared_by_torch(storage) and not is_private_file(storage)):
            return block
        length = storage.nbytes()
        if length == 0:
            mark_empty(storage)
            return None
        address = storage.data_ptr()
        if address == 0:
            raise TorchShareError(
                "This tensor has a size but no memory behind it. Send tensor.clone() instead."
            )
        block = heap.allocate(length, address)
        old = frombuffer(block, dtype=uint8).untyped_storage()
        # An interrupt leaves the storage as it was before the swap, and wholly moved after it.
        if not storage.resizable() and (tensor is None or _users(tensor) != _ALONE):
            block.keepsake = old  # an exported array may point into the old buffer
        storage.__dict__[_BLOCK] = block
        swap(storage, old)  # type: ignore[misc]
        block.adopt(storage)  # not before: another thread may fork at any point
    return block


def _users(tensor: Tensor) -> tuple[int, int]:
    """An exported array counts as one more. Storages from torch.load and from_numpy only look exported."""
    of_storage = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    return tensor._use_count(), of_storage  # type: ignore[attr-defined]


_ALONE = _users(frombuffer(bytearray(1), dtype=uint8))


def mark_empty(storage: UntypedStorage) -> UntypedStorage:
    storage.__dict__[_SHARED_EMPTY] = True
    return storage


def let_go(storage: UntypedStorage) -> None:
    """Make a storage in the heap an empty, private one. It keeps its block, for any exported array."""
    block = storage.__dict__[_BLOCK]
    storage.__dict__.setdefault(_FORMER_BLOCKS, []).append(block)
    block.disown()
    swap(storage, UntypedStorage(0, device="cpu"))  # type: ignore[misc]


def allocate(length: int) -> UntypedStorage | None:
    """A new storage in the heap, or None if this process has none."""
    heap = family.home()
    if heap is None:
        return None
    return storage_of(heap.allocate(length, 0)) if length else mark_empty(UntypedStorage(0, device="cpu"))


def storage_of(block: Hold) -> UntypedStorage:
    """The one storage that stands for the block in this process."""
    storage = block.wrapper()
    return storage if storage is not None else adopt(block, frombuffer(block, dtype=uint8).untyped_storage())


def adopt(block: Hold, storage: Any) -> UntypedStorage:
    """Offer a storage over the whole block as its one storage. Returns the one that is."""
    storage.__dict__[_BLOCK] = block
    return block.adopt(storage)
