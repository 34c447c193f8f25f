"""Tensors: choosing the reducer for their memory, and keeping their type and autograd state."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.parameter import Parameter

from .._compat import torch_names
from .._compat.layouts import SPARSE, buffers
from .._compat.torch_names import DisableTorchFunctionSubclass
from .._pickling import Reduced
from .._pickling.kinds import registered
from .._pickling.message import Message, current
from .._sparse import steps as sparse_step
from .._system.weak import WeakValues
from ..errors import TorchShareError
from . import attributes, devices, hooks, nested, parameter_class, quantized, sparse, wrapper
from . import storage as _storage
from .dense import describe, make_dense

_STOCK_REDUCE_EX = (Tensor.__reduce_ex__, Parameter.__reduce_ex__, torch.nn.UninitializedBuffer.__reduce_ex__)
_REGISTERED_CLASSES = (Tensor, Parameter)  # Torch has no reducer for any other subclass.


def is_ours(cls: type[Tensor]) -> bool:
    """Whether the registered reducers, as they are now, leave the tensors of this class to torchshare."""
    default = None if cls in _REGISTERED_CLASSES else reduce_tensor
    return registered.get(cls, default) is reduce_tensor and not _storage.goes_elsewhere()


def reduce_tensor(tensor: Tensor) -> Reduced:
    """The registered reducer. Like torch's, it returns a function and its arguments, and nothing more.

    Libraries that wrap the registered reducer rely on that. On a channel, plain CPU tensors do not come here:
    the extension reduces them.
    """
    if _storage.goes_elsewhere():
        return torch_names.reduce_tensor(tensor)
    if type(tensor) in _REGISTERED_CLASSES:
        if tensor.is_cuda and (reduced := devices.cuda_reducers().reduce_plain(tensor)):
            return reduced
        message = current()
        requires_grad = _arrives_with_grad(tensor, message)
        _refuse_by_name(tensor)
        if not tensor.is_cpu and message.route.shares and (reduced := devices.reduce_plain(tensor, message)):
            return reduced
        if not (tensor.__dict__ or tensor._backward_hooks or tensor._post_accumulate_grad_hooks):
            return _reduce_without_state(tensor, message, requires_grad)
    return unwrap, (_wrapped.setdefault(id(tensor), _WithState(tensor)),)


class _WithState:
    """Pickles as its tensor, with the attributes and hooks that a function and arguments cannot carry."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __reduce__(self) -> Any:
        return reduce_with_state(self.tensor)


# A tensor keeps its wrapper for as long as a pickler remembers that. If an attribute leads back to the
# tensor, the pickler therefore meets a wrapper that it knows, and does not recurse without end.
_wrapped: WeakValues[_WithState] = WeakValues()


def unwrap(arrived: Tensor | _WithState) -> Tensor:
    """The argument is still the wrapper if a library calls this function without pickling it."""
    return arrived.tensor if isinstance(arrived, _WithState) else arrived


def reduce_subclass(tensor: Tensor) -> Any:
    """If the program has taken storages over, a subclass goes as on stock torch, like any other tensor."""
    return reduce_with_state(tensor) if is_ours(type(tensor)) else tensor.__reduce_ex__(current().protocol)


def reduce_with_state(tensor: Tensor) -> Any:
    message = current()
    with DisableTorchFunctionSubclass():
        requires_grad = _arrives_with_grad(tensor, message)
        if not reduces_itself(type(tensor)):
            wraps = wrapper.is_wrapper(tensor)
            if not wraps:
                _refuse_by_name(tensor)
            make, arguments = _reduce_without_state(tensor, message, requires_grad)
            state = attributes.state_of(tensor, message, essential=wraps), hooks.of_tensor(tensor, message)
            return make, arguments, state, None, None, set_state
    return hooks.added_to(tensor.__reduce_ex__(message.protocol), tensor, message)


def _arrives_with_grad(tensor: Tensor, message: Message) -> bool:
    """Whether the tensor will require a gradient. Raises for a non-leaf tensor that may not go detached."""
    if id(tensor) in message.detached:
        return False
    refuse_non_leaf(tensor)
    return tensor.requires_grad


def refuse_non_leaf(tensor: Tensor) -> None:
    if tensor.requires_grad and not tensor.is_leaf:
        # The error's text begins with torch's own words, because some programs look for them.
        raise TorchShareError(
            "Cowardly refusing to serialize non-leaf tensor which requires_grad, since its autograd graph "
            "cannot cross to another process. Call detach() first to send the data."
        )


def reduces_itself(cls: type[Tensor]) -> bool:
    return cls.__reduce_ex__ not in _STOCK_REDUCE_EX


def _reduce_without_state(tensor: Tensor, message: Message, requires_grad: bool) -> Reduced:
    make, arguments = _reduce_memory(tensor, message)
    if tensor.is_sparse and message.route.shares:
        message.effect(watch_if_trained, tensor)
    cls = parameter_class.reference_to(type(tensor), message)
    identity = cls, requires_grad, tensor.is_conj(), tensor.is_neg(), _gradient_dtype(tensor)
    return make_tensor, (make, arguments, *identity)


def _gradient_dtype(tensor: Tensor) -> tuple[torch.dtype | None, ...]:
    """Returns `(grad_dtype,)` if the user has set one, and `()` otherwise.

    A `grad_dtype` of None allows any dtype.
    """
    chosen = getattr(tensor, "grad_dtype", tensor.dtype) if tensor.is_leaf else tensor.dtype
    return () if chosen is tensor.dtype else (chosen,)


def _reduce_memory(tensor: Tensor, message: Message) -> Reduced:
    if wrapper.is_wrapper(tensor):
        return wrapper.reduce_wrapper(tensor)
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
    if requires_grad and torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return make_tensor(make, arguments, cls, requires_grad, conj, neg, grad_dtype)
    with DisableTorchFunctionSubclass():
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
