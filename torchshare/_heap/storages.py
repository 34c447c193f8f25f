"""Storages and blocks: which block a storage lives in, moving it there, and wrapping one that arrives.

A storage owns its block through torch's deleter, so the block is held for as long as any view, array or
DLPack export of it lives. The storage also refers to its block through an attribute, which is valid only
while the two have the same address. A block has one storage in a process, however often it arrives. The steps
that no other thread or signal handler may interrupt are in csrc/python/storages.cpp.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, UntypedStorage

from .._compat.tensors import shared_by_torch
from .._config import options
from .._system import interrupts
from .._system.extension import native
from ..errors import TorchShareError
from . import family, kept

if TYPE_CHECKING:
    from .._native import Heap, Hold, PrivateView

_SHARED_EMPTY = "_torchshare_shared_empty"
_SAMPLE_LENGTH = 1237  # No other field of a storage is likely to hold this number.

MOVES_QUICKLY = native is not None and native.meet_storages(
    UntypedStorage(_SAMPLE_LENGTH, device="cpu"),
    torch.frombuffer(bytearray(_SAMPLE_LENGTH), dtype=torch.uint8).untyped_storage(),
)


def block_of(storage: UntypedStorage) -> Hold | None:
    return None if native is None else native.block_of(storage)


def is_shared(storage: UntypedStorage) -> bool:
    """Whether the storage is in the heap, or is empty and has been marked as shared."""
    return block_of(storage) is not None or (_SHARED_EMPTY in storage.__dict__ and storage.nbytes() == 0)


def is_private_file(storage: UntypedStorage) -> bool:
    """Whether the storage comes from `from_file(shared=False)`.

    Torch calls such a storage shared, although no other process sees its writes.
    """
    try:
        return storage.filename is None and storage._get_shared_fd() == -1  # type: ignore[attr-defined]
    except RuntimeError as error:
        interrupts.reraise(error)
        return False  # It is not a mapping that has a descriptor.


def move_in(storage: UntypedStorage, tensor: Tensor | None = None, heap: Heap | None = None) -> Hold | None:
    """Move a CPU storage into the heap, unless it is there already. All its views follow it.

    `tensor` is the view of the storage that is being sent or shared. If it is the storage's only user, the
    old memory is freed at once. `heap` is that of the queue which it is put in. If that is another family's,
    a storage moves there even from a block, provided that nothing else uses the block.

    Returns the block, or None if the storage is empty, torch has shared it, or this process has no heap.
    """
    if (block := block_of(storage)) is not None:
        return block if heap is None else native.move(heap, storage, tensor)
    heap = heap or family.home()
    if heap is None or (shared_by_torch(storage) and not is_private_file(storage)):
        return None
    if storage.nbytes() == 0:
        mark_empty(storage)
        return None
    if storage.data_ptr() == 0:
        raise TorchShareError("This tensor has a size but no memory behind it. Restore its storage first.")
    return native.move(heap, storage, tensor)


def mark_empty(storage: UntypedStorage) -> UntypedStorage:
    storage.__dict__[_SHARED_EMPTY] = True
    return storage


def let_go(storage: UntypedStorage) -> None:
    """Make a storage in the heap an empty, private one. Its block is kept while an array may point there."""
    native.leave_block(storage, UntypedStorage(0, device="cpu"))
    if options.max_bytes:  # The block counts against `max_bytes`, so free it at once if that is possible.
        kept.review()
    else:
        kept.review_if_due()


def allocate(length: int, *, zeros: bool = False) -> UntypedStorage | None:
    """Returns a new storage in the heap, or None if this process has no heap."""
    heap = family.home()
    if heap is None:
        return None
    if length == 0:
        return mark_empty(UntypedStorage(0, device="cpu"))
    return storage_of(heap.zeros(length) if zeros else heap.allocate(length, 0))


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
    """Returns a new, contiguous tensor in the heap, or None if this process has no heap."""
    if (heap := family.home()) is None:
        return None
    if (tensor := native.empty_tensor(heap, dtype, shape)) is not None:
        return tensor
    storage: Any = allocate(math.prod(shape) * dtype.itemsize)
    strides = torch.empty(shape, device="meta").stride()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def private_storage(view: PrivateView, offset: int = 0, length: int = -1) -> UntypedStorage:
    """A storage over a view's bytes, or a part of them that is not empty. It keeps the view alive."""
    return torch.frombuffer(view, dtype=torch.uint8, count=length, offset=offset).untyped_storage()


def storage_of(block: Hold) -> UntypedStorage:
    """The one storage that stands for the block in this process."""
    return native.storage_of(block)
