"""The memory of a strided tensor: its storage, and the view that it takes of it."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._compat.tensors import DLPACK_TYPES, DTYPE_NAMES
from .._heap import family, storages
from .._pickling.message import Message
from .._system.extension import native
from ..errors import TorchShareError
from .storage import make_storage, on_block

# A ticket or a storage, the dtype's name, the size, the stride and the offset. A plain tuple pickles fastest.
View = tuple[Any, str, tuple[int, ...], tuple[int, ...], Any]

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_DLPACK_NAMES = {kind: DTYPE_NAMES[dtype] for dtype, kind in DLPACK_TYPES.items()}


def describe(tensor: Tensor, message: Message) -> View:
    source: Any = tensor.untyped_storage()
    block = None
    if tensor.is_cpu and message.route.shares:
        block = message.effect(storages.move_in, source, tensor, message.route.heap)
    if block is not None:
        source = message.issue(block)  # This spares the pickler a second reducer.
    elif source.nbytes() == 0 and tensor.numel() and not tensor.is_meta:
        raise TorchShareError("This tensor's storage was resized to nothing. Restore it before sending it.")
    return source, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def make_dense(
    source: bytes | UntypedStorage, name: str, size: tuple[int, ...], stride: tuple[int, ...], offset: int
) -> Tensor:
    if isinstance(source, bytes):
        source = make_storage(source)
    return torch.empty(0, dtype=_DTYPES[name], device=source.device).set_(source, offset, size, stride)


def make_plain(view: bytes) -> Tensor:
    """Undoes the extension's reducer, whose bytes csrc/python/view.h describes."""
    found = None if on_block or native is None else native.first_tensor(family.home(), view)
    if type(found) is Tensor:
        return found
    if native is None:
        raise family.cannot_read()
    # If `found` is the block, it keeps that alive, since its ticket is used up.
    ticket, kind, size, stride, offset = native.read_view(view)
    return make_dense(ticket, _DLPACK_NAMES[kind], size, stride, offset)
