"""Untyped storages. One in the heap goes as a ticket, and any other as its kind of memory allows."""

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, UntypedStorage

from .._compat import torch_names
from .._heap import family, storages
from .._pickling import message as _message
from ..errors import TorchShareError
from . import Reduced, devices, mapped_file, registered

if TYPE_CHECKING:
    from .._native import Hold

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


def make_shared(storage: UntypedStorage, tensor: Tensor | None = None) -> None:
    """Put a storage into shared memory in place, by the transport that this process has."""
    if storage.device.type == "cpu":
        if storages.move_in(storage, tensor) is not None or storage.filename is not None:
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
    message = _message.current()
    kind, length = storage.device.type, storage.nbytes()
    if kind == "meta":
        return make_unshared, (length, kind)
    if kind != "cpu":
        return devices.reduce_storage(storage, message)
    if length == 0:
        return make_empty, ()
    if storage.data_ptr() == 0:
        raise TorchShareError("This tensor has a size but no memory behind it. Restore its storage first.")
    if message.remote:
        return make_copy, (
            b"" if message.dry else bytes((ctypes.c_char * length).from_address(storage.data_ptr())),
        )
    if storage.filename is not None:
        return mapped_file.reduce_file(storage)
    if message.dry:
        return make_empty, ()
    make_shared(storage)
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
