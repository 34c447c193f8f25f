"""CUDA memory: by descriptor if torchshare allocated it, and otherwise by torch's own functions."""

import functools
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd import forward_ad
from torch.nn import Parameter

from .._compat.layouts import buffers
from .._compat.tensors import DTYPE_NAMES
from .._cuda import allocations, driver, gpus, ipc, storages
from .._pickling import Reduced
from .._pickling.message import Message, current

_REMEDY = "Send the tensor through a queue or a pipe to keep it, or pickle tensor.detach()."
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def reduce_plain(tensor: Tensor) -> Reduced | None:
    """Reduce an exact Tensor or Parameter that is only a view of a storage. Return None for any other.

    The general reducer gives the same result, but takes several times as long as torch's.
    """
    if not _is_plain(tensor):
        return None
    storage = tensor.untyped_storage()
    if storage.nbytes() == 0:
        return None
    message = current()
    route = message.route
    source: object = storage
    if route.shares and not allocations.contains(storage.data_ptr()):
        if route.bare:
            return ipc.reduce_tensor(tensor, [storage], message)
        if not route.outlive_sender and UntypedStorage not in message.rules.reducers:
            source = ipc.send(storage, message)  # This spares the pickler a second reducer.
    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    is_parameter = type(tensor) is Parameter
    return make_plain, (source, DTYPE_NAMES[tensor.dtype], view, is_parameter, tensor.requires_grad)


def make_plain(source: Any, dtype: str, view: Any, is_parameter: bool, requires_grad: bool) -> Tensor:
    if requires_grad and torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # A tensor that is made in inference mode can never be trained.
            return make_plain(source, dtype, view, is_parameter, requires_grad)
    storage = ipc.receive(*source) if type(source) is tuple else source
    tensor = torch.empty(0, dtype=_DTYPES[dtype], device=storage.device).set_(storage, *view)
    if is_parameter:
        return Tensor._make_subclass(Parameter, tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _is_plain(tensor: Tensor) -> bool:
    return (
        torch._C._dispatch_keys(tensor).raw_repr() in _plain_keys()
        and tensor.is_leaf
        and not (tensor.__dict__ or tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
        and getattr(tensor, "grad_dtype", tensor.dtype) is tensor.dtype
        and forward_ad._current_level < 0
    )


@functools.cache
def _plain_keys() -> tuple[int, int]:
    """The dispatch keys of an ordinary CUDA tensor, made outside and inside inference mode.

    Another layout, a conjugate bit, names, or a wrapper of torch.func each show as another key.
    """
    key: Any = torch._C.DispatchKey
    inference: Any = torch._C.DispatchKeySet(key.CUDA).add(key.AutocastCUDA)
    return inference.add(key.AutogradCUDA).add(key.ADInplaceOrView).raw_repr(), inference.raw_repr()


def reduce_as_torch_does(tensor: Tensor, extras: list[str], message: Message) -> Reduced | None:
    """Return torch's own pickle of a tensor, for a program that has called ForkingPickler itself.

    Such programs pass the bytes to processes that lack torchshare, so the tensor's `extras` are left out,
    with a warning. Returns None in any other case.
    """
    if not message.route.bare or tensor.is_nested or tensor.is_quantized:
        return None  # Torch would copy a nested tensor, and lose a quantized tensor's scale.
    if tensor.layout is not torch.strided and (tensor.requires_grad or type(tensor) is not Tensor):
        return None  # Torch would send a sparse tensor without its class and its `requires_grad`.
    parts = [buffer.untyped_storage() for buffer in buffers(tensor)]
    if any(allocations.contains(storage.data_ptr()) for storage in parts):
        return None
    if extras:
        what = f"What torch drops from a CUDA {type(tensor).__name__}, here {' and '.join(extras)},"
        message.leave_out(
            what, "ForkingPickler gives torch's own bytes, which load without torchshare", _REMEDY
        )
    if tensor._backward_hooks:  # Torch would warn of these again, so it gets an alias that has none.
        tensor = Tensor._make_subclass(type(tensor), tensor, tensor.requires_grad)
    return ipc.reduce_tensor(tensor, parts, message)


def reduce_storage(storage: UntypedStorage, message: Message) -> Reduced:
    driver.refuse_if_forked("send a CUDA tensor")
    if located := storages.locate(storage):
        return storages.storage_at, located
    if storage.nbytes() and not message.route.outlive_sender:
        return ipc.receive, ipc.send(storage, message)
    # A copy goes by way of the CPU, whose memory outlives its sender whatever the GPU and its allocator.
    return make_copy, (storage.cpu(), gpus.name_of(storage.device.index))


def make_copy(on_cpu: UntypedStorage, gpu: gpus.Name) -> UntypedStorage:
    return UntypedStorage(on_cpu.nbytes(), device=gpus.device_of(gpu)).copy_(on_cpu)
