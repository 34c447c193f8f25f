"""CUDA storages: by descriptor if torchshare allocated them, and otherwise by torch's IPC. Never by copy."""

import torch

from ..cuda import _driver, _ipc, _move, _storages
from . import Reduced

_outliving = False


def make_sends_outlive_this_process() -> None:
    """From now on, a storage that is sent moves out of torch's allocator first, where it can."""
    global _outliving
    _outliving = True


def reduce_storage(storage: torch.UntypedStorage) -> Reduced:
    _driver.refuse_if_forked("send a CUDA tensor")
    if storage.nbytes() == 0:
        return make_empty, (_ipc.gpu_of(storage),)
    if _outliving:
        _move.move_if_possible(storage)
    if located := _storages.locate(storage):
        return _storages.storage_at, located
    return _ipc.receive, (_ipc.send(storage),)


def make_empty(gpu: str) -> torch.UntypedStorage:
    return torch.empty(0, dtype=torch.uint8, device=_ipc.device_of(gpu)).untyped_storage()
