"""Wrapper subclasses, whose data is in their attributes and not in a storage of their own."""

from typing import Any

import torch
from torch import Tensor

from .._pickling import Reduced
from .._system import interrupts
from ..errors import TorchShareError


def is_wrapper(tensor: Tensor) -> bool:
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    if isinstance(tensor, torch._subclasses.FakeTensor):
        return True
    try:
        return tensor.untyped_storage().data_ptr() == 0
    except RuntimeError as error:
        interrupts.reraise(error)
        return True


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):
        values = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    else:
        state: Any = object.__getstate__(tensor)
        groups = state if isinstance(state, tuple) else (state,)
        values = [value for group in groups for value in (group or {}).values()]
    return [value for value in values if isinstance(value, Tensor) and value is not tensor]


def reduce_wrapper(tensor: Tensor) -> Reduced:
    if isinstance(tensor, torch._subclasses.FakeTensor):
        raise TorchShareError("A FakeTensor exists only while torch traces a program. Send a real tensor.")
    options = {"dtype": tensor.dtype, "layout": tensor.layout, "device": tensor.device}
    if isinstance(tensor, torch.masked.MaskedTensor) and tensor.layout is not torch.strided:
        options |= {"dispatch_layout": True, "dispatch_sizes_strides_policy": "strides"}
    else:
        options |= {"strides": tensor.stride(), "storage_offset": tensor.storage_offset()}
    return make_wrapper, (type(tensor), tuple(tensor.shape), options)


def make_wrapper(cls: type[Tensor], size: tuple[int, ...], options: dict[str, Any]) -> Tensor:
    return Tensor._make_wrapper_subclass(cls, size, **options)
