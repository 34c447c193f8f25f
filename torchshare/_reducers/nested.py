"""Nested tensors of the strided layout. The jagged layout is a subclass that reduces itself."""

import torch
from torch import Tensor

from .._compat import probes
from .._compat.torch_names import reductions
from .._pickling import Reduced
from .._pickling.message import Message
from .dense import View, describe, make_dense


def reduce_nested(tensor: Tensor, message: Message) -> Reduced:
    if not probes.works("nested tensors"):
        return reductions.reduce_tensor(tensor)
    if tensor.dim() == 1 and tensor.size(0) == 0:  # An empty nested tensor has no table of sizes.
        return make_empty_nested, (tensor.dtype, tensor.device)
    tensor = tensor.detach()
    # The offsets count from the start of the storage, even for a view. So the whole storage is sent as the
    # buffer.
    whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
    parts = (
        tensor._nested_tensor_size(),
        tensor._nested_tensor_strides(),
        tensor._nested_tensor_storage_offsets(),
    )
    # Torch never changes these three tables, so they go as copies.
    return make_nested, (describe(whole, message), *((part.tolist(), tuple(part.shape)) for part in parts))


def make_nested(buffer: View, *parts: tuple[list[int], tuple[int, ...]]) -> Tensor:
    sizes, strides, offsets = (
        torch.tensor(values, dtype=torch.int64, device="cpu").reshape(shape) for values, shape in parts
    )
    return torch._nested_view_from_buffer(make_dense(*buffer), sizes, strides, offsets).detach()


def make_empty_nested(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.nested.nested_tensor([], dtype=dtype, device=device)
