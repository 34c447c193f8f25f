"""CUDA memory: by descriptor if torchshare allocated it, and otherwise by torch's own functions."""

import torch
from torch import Tensor, UntypedStorage

from .._compat.cuda import was_received
from .._layouts import buffers
from .._message import Message
from ..cuda import _allocation, _driver, _ipc, _move, _results, _storages
from ..cuda._results import make_sends_outlive_this_process  # noqa: F401
from . import Reduced


def reduce_as_torch_does(tensor: Tensor, message: Message) -> Reduced | None:
    """Return torch's own pickle of a plain tensor, for a program that has called ForkingPickler itself.

    Such programs pass the bytes to processes that lack torchshare. Returns None in any other case.
    """
    if not message.route.bare or message.dry or tensor.is_nested or tensor.is_quantized:
        return None
    if tensor.layout is not torch.strided and (tensor.requires_grad or type(tensor) is not Tensor):
        return None  # torch would lose both
    _driver.refuse_if_forked("send a CUDA tensor")
    storages = [buffer.untyped_storage() for buffer in buffers(tensor)]
    if any(_is_native(storage) for storage in storages):
        return None
    for storage in storages:
        _ipc.refuse_if_received(storage)
    return _ipc.reduce_tensor(tensor)


def reduce_storage(storage: UntypedStorage, message: Message, *, try_export: bool) -> Reduced:
    _driver.refuse_if_forked("send a CUDA tensor")
    if message.dry:
        if storage.nbytes() and not _is_native(storage) and not _results.sends_must_outlive():
            _ipc.refuse_if_received(storage)
            if try_export:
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
    _ipc.refuse_if_received(storage)
    return _ipc.receive_copy if _results.sends_must_outlive() else _ipc.receive, (_ipc.send(storage),)


def make_empty(gpu: _ipc.Gpu) -> UntypedStorage:
    return torch.empty(0, dtype=torch.uint8, device=_ipc.device_of(gpu)).untyped_storage()


def _is_native(storage: UntypedStorage) -> bool:
    return _allocation.containing(storage.data_ptr()) is not None
