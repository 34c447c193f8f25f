"""The memory of a strided tensor: its storage, and the view that it takes of it."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._compat.tensors import DTYPE_NAMES
from .._extension import native
from .._heap import storages
from .._message import Message
from ..errors import TorchShareError
from .storage import redeem

# A ticket or a storage, the dtype's name, the size, the stride and the offset. A plain tuple pickles
# fastest. csrc/python/pins.cpp makes the same tuple for a plain tensor.
View = tuple[Any, str, tuple[int, ...], tuple[int, ...], Any]

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def describe(tensor: Tensor, message: Message) -> View:
    source: Any = tensor.untyped_storage()
    block = None
    if tensor.is_cpu and not (message.dry or message.route.remote):
        block = storages.share(source, tensor)
    if block is not None:
        source = message.issue(block)  # This spares the pickler a second reducer.
    elif source.nbytes() == 0 and tensor.numel() and not tensor.is_meta:
        raise TorchShareError("This tensor's storage was resized to nothing. Restore it before sending it.")
    return source, DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


def make_dense(
    source: bytes | UntypedStorage, name: str, size: tuple[int, ...], stride: tuple[int, ...], offset: int
) -> Tensor:
    if isinstance(source, bytes):
        block = redeem(source)
        # Most tensors cover a block that is new here, and one call then makes both tensor and storage.
        if offset == 0 and (tensor := native.first_tensor(block, name, size, stride)) is not None:
            return tensor
        source = storages.storage_of(block)
    return torch.empty(0, dtype=_DTYPES[name], device=source.device).set_(source, offset, size, stride)
