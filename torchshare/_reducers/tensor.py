"""Tensors: choosing the reducer for their memory, and keeping their type and autograd state."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.parameter import Parameter

from .. import _message
from .._compat.layouts import SPARSE, buffers
from .._compat.torch_names import DisableTorchFunctionSubclass
from .._heap import sparse_step
from .._message import Message
from ..errors import TorchShareError
from . import Reduced, attributes, devices, nested, parameter_class, quantized, sparse, wrapper
from . import storage as _storage
from .callables import hooks
from .dense import describe, make_dense

_STOCK_REDUCE_EX = (Tensor.__reduce_ex__, Parameter.__reduce_ex__, torch.nn.UninitializedBuffer.__reduce_ex__)


def reduce_tensor(tensor: Tensor) -> Any:
    """Reduces any tensor. On a channel, plain CPU tensors do not come here: the extension reduces them."""
    message = _message.current()
    with DisableTorchFunctionSubclass():
        detached = id(tensor) in message.detached
        if not detached:
            refuse_non_leaf(tensor)
        if not reduces_itself(type(tensor)):
            return _reduce_whole(tensor, message, tensor.requires_grad and not detached)
    return hooks.added_to(tensor.__reduce_ex__(getattr(message.table, "protocol", 4)), tensor, message)


def refuse_non_leaf(tensor: Tensor) -> None:
    if tensor.requires_grad and not tensor.is_leaf:
        # The error's text begins with torch's own words, because some programs look for them.
        raise TorchShareError(
            "Cowardly refusing to serialize non-leaf tensor which requires_grad, since its autograd graph "
            "cannot cross to another process. Call detach() first to send the data."
        )


def reduces_itself(cls: type[Tensor]) -> bool:
    return cls.__reduce_ex__ not in _STOCK_REDUCE_EX


def _reduce_whole(tensor: Tensor, message: Message, requires_grad: bool) -> Reduced:
    wraps = wrapper.is_wrapper(tensor)
    if not wraps:
        _refuse_by_name(tensor)
    if not tensor.is_cpu and (reduced := devices.reduce_plain(tensor, message)):
        return reduced
    make, arguments = wrapper.reduce_wrapper(tensor) if wraps else _reduce_memory(tensor, message)
    if not message.dry:
        watch_if_trained(tensor)
    state = attributes.state_of(tensor, message, essential=wraps), hooks.of_tensor(tensor, message)
    cls = parameter_class.reference_to(type(tensor), message)
    identity = cls, requires_grad, tensor.is_conj(), tensor.is_neg(), _gradient_dtype(tensor)
    return make_tensor, (make, arguments, *identity), state, None, None, set_state


def _gradient_dtype(tensor: Tensor) -> tuple[torch.dtype | None, ...]:
    """Returns `(grad_dtype,)` if the user has set one, and `()` otherwise.

    A `grad_dtype` of None allows any dtype.
    """
    chosen = getattr(tensor, "grad_dtype", tensor.dtype) if tensor.is_leaf else tensor.dtype
    return () if chosen is tensor.dtype else (chosen,)


def _reduce_memory(tensor: Tensor, message: Message) -> Reduced:
    if not tensor.is_cpu and not devices.is_known(tensor):
        return devices.reduce_unknown(tensor, message)
    if tensor.layout in SPARSE:
        return sparse.reduce_sparse(tensor, message)
    if tensor.is_quantized:
        return quantized.reduce_quantized(tensor)
    if tensor.is_nested:
        return nested.reduce_nested(tensor, message)
    return make_dense, describe(tensor, message)


def _refuse_by_name(tensor: Tensor) -> None:
    if tensor.is_mkldnn:
        kind, remedy = "An mkldnn tensor has an opaque layout", "Send tensor.to_dense()"
    elif torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
        kind, remedy = "This tensor belongs to a torch.func transform", "Send what the transform returns"
    elif tensor._is_zerotensor():
        kind, remedy = "A ZeroTensor has no memory", "Send tensor.clone()"
    elif forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        kind, remedy = "A dual tensor's tangent cannot cross", "Send the parts from unpack_dual()"
    elif hasattr(torch._C.TensorBase, "names") and any(tensor.names):  # type: ignore[attr-defined]
        kind, remedy = "A named tensor's names cannot cross", "Send tensor.rename(None)"
    else:
        return
    raise TorchShareError(f"{kind}, so it cannot be shared with another process. {remedy} instead.")


def make_tensor(
    make: Any, arguments: Any, cls: type[Tensor], requires_grad: bool, conj: bool, neg: bool, grad_dtype: Any
) -> Tensor:
    # A tensor that is made in inference mode can never be trained. So leave that mode for a tensor that
    # requires a gradient.
    with (
        torch.inference_mode(torch.is_inference_mode_enabled() and not requires_grad),
        DisableTorchFunctionSubclass(),
    ):
        tensor = make(*arguments)
        if conj:
            torch._C._set_conj(tensor, True)
        if neg:
            torch._C._set_neg(tensor, True)
        if type(tensor) is not cls:
            tensor = Tensor._make_subclass(cls, tensor, requires_grad)
        elif requires_grad:
            tensor.requires_grad = True
        if grad_dtype:
            (tensor.grad_dtype,) = grad_dtype
        watch_if_trained(tensor)
    return tensor


def set_state(tensor: Tensor, state: tuple[Any, Any]) -> None:
    attributes.set_state(tensor, state[0])
    with DisableTorchFunctionSubclass():
        hooks.set_on_tensor(tensor, state[1])


def watch_if_trained(tensor: Tensor) -> None:
    if tensor.is_sparse and tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, Parameter)):
        sparse_step.watch(tensor)


def share_ahead(tensor: Tensor, refuse: bool, move: bool) -> None:
    """Does to the tensor what pickling it would do, before the pickling happens.

    With `move`, its storages are moved to shared memory. With `refuse`, a non-leaf tensor raises.
    """
    with DisableTorchFunctionSubclass():
        if refuse:
            refuse_non_leaf(tensor)
        if not tensor.is_cpu or reduces_itself(type(tensor)) or wrapper.is_wrapper(tensor):
            return
        _refuse_by_name(tensor)
        for part in buffers(tensor) if move else ():
            _storage.make_shared(part.untyped_storage(), part)
