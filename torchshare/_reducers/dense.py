"""The memory of a strided tensor: its storage, and the view that it takes of it."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage, frombuffer

from .._heap import storages
from .._message import Message
from ..errors import TorchShareError
from . import storage as _storage

# (a ticket or a storage, the dtype's name, size, stride, offset): a plain tuple pickles fastest.
View = tuple[Any, str, tuple[int, ...], tuple[int, ...], Any]

_DTYPES = {str(value)[6:]: value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def describe(tensor: Tensor, message: Message) -> View:
    source: Any = tensor.untyped_storage()
    block = None
    if tensor.is_cpu and not (message.dry or message.route.remote):
        block = storages.share(source, tensor)
    if block is not None:
        source = message.issue(block)  # spares the pickler a second reducer
    elif source.nbytes() == 0 and tensor.numel() and not tensor.is_meta:
        raise TorchShareError("This tensor's storage was resized to nothing. Restore it before sending it.")
    return source, _NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def make_dense(
    source: bytes | UntypedStorage, name: str, size: tuple[int, ...], stride: tuple[int, ...], offset: int
) -> Tensor:
    dtype = _DTYPES[name]
    if isinstance(source, bytes):
        block = _storage.redeem(source)
        count, rest = divmod(block.length, dtype.itemsize)
        if not rest and block.wrapper() is None:
            # The usual case, a block that is new here, takes one call for storage and tensor alike.
            tensor = frombuffer(block, dtype=dtype)
            storage = tensor.untyped_storage()
            if storages.adopt(block, storage) is storage:
                whole = size == (count,) and stride == (1,)
                return tensor if whole else tensor.as_strided_(size, stride, offset)
        source = storages.storage_of(block)
    return torch.empty(0, dtype=dtype, device=source.device).set_(source, offset, size, stride)
