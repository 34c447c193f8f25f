"""Untyped storages. One in the heap goes as a ticket, and any other as its kind of memory allows."""

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, UntypedStorage

from .._compat import torch_names
from .._heap import family, storages
from .._pickling import Reduced
from .._pickling.kinds import registered
from .._pickling.message import SKIPPED, Message, current
from ..errors import TorchShareError
from . import devices, mapped_file

if TYPE_CHECKING:
    from .._native import Heap, Hold

_torch_share = UntypedStorage.share_memory_
_TORCH_GLOBALS = getattr(torch_names.reductions, "__dict__", None)
# Torch's own reducer for a TypedStorage, which only passes on the untyped one inside it.
_typed = registered.get(torch_names.TypedStorage)
TORCH_TYPED_REDUCER = _typed if getattr(_typed, "__globals__", None) is _TORCH_GLOBALS else None

# If this process holds no block, uninstall() leaves a function here. It is called when the first block
# arrives, and installs the patches that keep torch from copying a storage out of the heap.
on_block: list[Callable[[], None]] = []


def goes_elsewhere() -> bool:
    """Whether the program has replaced or removed the registered reducer for storages.

    Tensors then go as on stock torch, which hands their storages to the pickler.
    """
    if registered.get(UntypedStorage) is not reduce_storage:
        return True
    typed = registered.get(torch_names.TypedStorage)
    return hasattr(torch, "TypedStorage") and getattr(typed, "__globals__", None) is not _TORCH_GLOBALS


def make_shared(storage: UntypedStorage, tensor: Tensor | None = None, heap: "Heap | None" = None) -> None:
    """Put a storage into shared memory in place, by the transport that this process has."""
    if storage.device.type == "cpu":
        if storages.move_in(storage, tensor, heap) is not None or storage.filename is not None:
            return
        if storage.nbytes() == 0:
            storages.mark_empty(storage)
            return
        if storages.is_private_file(storage):
            raise TorchShareError(
                "A storage from from_file(shared=False) cannot go by torch's transport. Send a clone()."
            )
    _torch_share(storage)


def reduce_storage(storage: UntypedStorage) -> Reduced:
    message = current()
    kind, length = storage.device.type, storage.nbytes()
    if kind == "meta":
        return make_unshared, (length, kind)
    if length and storage.data_ptr() == 0 and kind == "cpu":
        raise TorchShareError("This tensor has a size but no memory behind it. Restore its storage first.")
    if length and message.route.copy_storage is not None:
        return message.effect(message.route.copy_storage, storage, instead=SKIPPED)
    if kind != "cpu" and message.route.copy_storage is None:
        return devices.reduce_storage(storage, message)
    if length == 0:
        return make_empty, ()
    if message.remote:
        content = (ctypes.c_char * length).from_address(storage.data_ptr())
        return make_copy, (message.effect(bytes, content),)
    if storage.filename is not None:
        return mapped_file.reduce_file(storage)
    return message.effect(_share, storage, message, instead=SKIPPED)


def _share(storage: UntypedStorage, message: Message) -> Reduced:
    make_shared(storage, heap=message.route.heap)
    block = storages.block_of(storage)
    if block is not None:
        return make_storage, (message.issue(block),)
    if message.route.kept is not None:
        message.route.kept.append(storage)  # its descriptor must stay open until the child has it
    return torch_names.reduce_storage(storage)


def redeem(ticket: bytes) -> "Hold":
    if on_block:
        on_block.pop()()
    return family.redeem(ticket)


def make_storage(ticket: bytes) -> UntypedStorage:
    return storages.storage_of(redeem(ticket))


def make_unshared(length: int, device: str) -> UntypedStorage:
    return UntypedStorage(length, device=device)


def make_empty() -> UntypedStorage:
    return storages.mark_empty(make_unshared(0, "cpu"))


def make_copy(data: bytes) -> UntypedStorage:
    storage = make_unshared(len(data), "cpu")
    ctypes.memmove(storage.data_ptr(), data, len(data))
    return storage
