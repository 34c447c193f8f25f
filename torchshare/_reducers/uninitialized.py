"""The parameters and buffers of a lazy module before its first forward. They have no memory to share."""

from typing import Any

import torch
from torch import Tensor

from .._compat.torch_names import DisableTorchFunctionSubclass
from .._pickling.message import current
from . import attributes, hooks
from .tensor import is_ours, reduces_itself, set_state


def reduce_uninitialized(tensor: Tensor) -> Any:
    message = current()
    if reduces_itself(type(tensor)) or not is_ours(type(tensor)):
        return tensor.__reduce_ex__(message.protocol)
    with DisableTorchFunctionSubclass():
        state = attributes.state_of(tensor, message, essential=False), hooks.of_tensor(tensor, message)
        arguments = type(tensor), tensor.dtype, tensor.device, tensor.requires_grad
    return make_uninitialized, arguments, state, None, None, set_state


def make_uninitialized(
    cls: type[Tensor], dtype: torch.dtype, device: torch.device, requires_grad: bool
) -> Tensor:
    return Tensor._make_subclass(cls, torch.empty(0, dtype=dtype, device=device), requires_grad)
