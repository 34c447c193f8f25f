"""CUDA memory: by descriptor if torchshare allocated it, and otherwise by torch's own functions."""

import torch
from torch import Tensor, UntypedStorage

from .._compat.cuda import was_received
from .._compat.layouts import buffers
from .._cuda import allocation as _allocation
from .._cuda import driver as _driver
from .._cuda import ipc as _ipc
from .._cuda import move as _move
from .._cuda import results as _results
from .._cuda import storages as _storages
from .._pickling.message import Message, leave_out
from ..errors import TorchShareError
from . import Reduced

_REMEDY = "Send the tensor through a queue or a pipe to keep it, or pickle tensor.detach()."


def reduce_as_torch_does(tensor: Tensor, extras: list[str], message: Message) -> Reduced | None:
    """Return torch's own pickle of a tensor, for a program that has called ForkingPickler itself.

    Such programs pass the bytes to processes that lack torchshare, so the tensor's `extras` are left out,
    with a warning. Returns None in any other case.
    """
    storages = [buffer.untyped_storage() for buffer in buffers(tensor)]
    for storage in storages:
        _refuse_if_unsendable(storage)
    if not message.route.bare or message.dry or any(map(_is_native, storages)):
        return None
    if tensor.is_nested or tensor.is_quantized:
        return None  # Torch would copy a nested tensor, and lose a quantized tensor's scale.
    if tensor.layout is not torch.strided and (tensor.requires_grad or type(tensor) is not Tensor):
        return None  # Torch would send a sparse tensor without its class and its `requires_grad`.
    if extras:
        what = f"What torch drops from a CUDA {type(tensor).__name__}, here {' and '.join(extras)},"
        leave_out(what, "ForkingPickler gives torch's own bytes, which load without torchshare", _REMEDY)
    if tensor._backward_hooks:  # Torch would warn of these again, so it gets an alias that has none.
        tensor = Tensor._make_subclass(type(tensor), tensor, tensor.requires_grad)
    return _ipc.reduce_tensor(tensor)


def reduce_storage(storage: UntypedStorage, message: Message, *, try_export: bool) -> Reduced:
    _refuse_if_unsendable(storage)
    if message.dry:
        if try_export and storage.nbytes() and not _is_native(storage) and not _results.sends_must_outlive():
            _ipc.try_export(storage)
        return object, ()
    if storage.nbytes() == 0:
        return make_empty, (_ipc.gpu_of(storage),)
    if _results.sends_must_outlive():
        if was_received(storage):
            storage = _ipc.as_bytes(storage).clone().untyped_storage()
        _move.move_if_possible(storage)
    if located := _storages.locate(storage):
        return _storages.storage_at, located
    return _ipc.receive_copy if _results.sends_must_outlive() else _ipc.receive, (_ipc.send(storage),)


def make_empty(gpu: _ipc.Gpu) -> UntypedStorage:
    return torch.empty(0, dtype=torch.uint8, device=_ipc.device_of(gpu)).untyped_storage()


def _refuse_if_unsendable(storage: UntypedStorage) -> None:
    _driver.refuse_if_forked("send a CUDA tensor")
    if not _is_native(storage) and was_received(storage) and not _results.sends_must_outlive():
        raise TorchShareError(
            "Attempted to send CUDA tensor received from another process, which torch's IPC cannot do. Send "
            "tensor.clone(), or call torchshare.cuda.share on it in the process that made it: then any "
            "holder can send it on."
        )


def _is_native(storage: UntypedStorage) -> bool:
    return _allocation.containing(storage.data_ptr()) is not None
