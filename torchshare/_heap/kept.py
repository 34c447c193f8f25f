"""Frees the memory that storages had before they moved, once no array can point into it.

An array from `.numpy()` and a DLPack export hold the storage, but point to the memory that it had then.
Torch does not record them. So a move frees the old memory only if the storage has no other user than the
tensor that is sent, and otherwise leaves it with the storage.

A review then asks who those other users are. It finds the tensors that the garbage collector knows, and
frees the old memory of each storage whose references are all explained by tensors that belong to no array.
A review looks at every object of the program, so it waits until enough memory is at stake.
"""

import time
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._compat import tensors
from .._compat.tensors import references
from .._extension import native
from .._layouts import SPARSE, buffers
from .._system import forks, interrupts

_KEPT = "_torchshare_kept"  # csrc/python/storages.cpp sets this attribute of a storage.
_LEAST_BYTES = 32 << 20
_COPIED_BYTES_PER_SECOND = 1 << 30

_lock = forks.lock()
_worth = _LEAST_BYTES  # A review takes about as long as moving this much did.


def total() -> int:
    """How many bytes this process keeps."""
    return 0 if native is None else native.kept_bytes()


def review_if_due() -> None:
    if native is not None and native.kept_growth() >= _worth:
        review()


def review() -> None:
    global _worth
    if total() == 0 or tensors.COUNT_AT < 0:
        return
    with _lock, torch._C.DisableTorchFunction():
        start = time.thread_time()
        for users in _users_of_storages_that_keep():
            if users.are_all_explained():
                vars(users.storage).pop(_KEPT, None)
        native.restart_kept_growth()
        _worth = max(_LEAST_BYTES, int((time.thread_time() - start) * _COPIED_BYTES_PER_SECOND))


class _Users:
    """The tensors that were found for one storage."""

    storage: UntypedStorage

    def __init__(self) -> None:
        self.dense: list[Tensor] = []
        self.has_sparse = False  # A sparse tensor refers to it through a tensor that Python cannot see.
        self.has_suspect = False  # One of the tensors may be the base of an array.

    def are_all_explained(self) -> bool:
        views = Counter(id(tensor._base) for tensor in self.dense)
        unexplained = references(self.storage) - 1 - len(self.dense)
        unexplained += sum(_references_beside_autograd(t) - 1 - views[id(t)] for t in self.dense)
        return not self.has_suspect and unexplained == self.has_sparse


def _users_of_storages_that_keep() -> list[_Users]:
    in_sight, held_unseen = native.instances(Tensor)
    unseen = set(map(id, held_unseen))
    found: defaultdict[int, _Users] = defaultdict(_Users)
    for tensor in (*in_sight, *held_unseen):
        for storage in _storages_of(tensor):
            if (kept := vars(storage).get(_KEPT)) is None:
                continue
            users = found[id(storage)]
            users.storage = storage
            if tensor.layout in SPARSE:
                users.has_sparse = True
                continue
            # Before torch 2.10, the Python object may belong to the C++ one, and then does not count.
            getattr(tensor, "_fix_weakref", int)()
            users.dense.append(tensor)
            # The collector does not know arrays, so the base of one has a reference that it cannot see.
            if id(tensor) in unseen and id(tensor) != kept.moved_for and _is_like_a_base(tensor):
                users.has_suspect = True
    return list(found.values())


def _storages_of(tensor: Any) -> list[UntypedStorage]:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return []
    try:
        return [tensors.untyped_storage(buffer) for buffer in buffers(tensor)]
    except RuntimeError as error:  # It has no storage.
        interrupts.reraise(error)
        return []


def _is_like_a_base(tensor: Tensor) -> bool:
    """Whether it is like the tensor that `.numpy()` makes for its array, which has no views of its own."""
    is_fresh = tensor._base is None and references(tensor) == 1
    return type(tensor) is Tensor and not tensor.requires_grad and is_fresh


def _references_beside_autograd(tensor: Tensor) -> int:
    """The node that adds up a leaf's gradient refers to it. To discount that, make sure that there is one."""
    if not (tensor.requires_grad and tensor.is_leaf) or tensor.is_inference() or references(tensor) == 1:
        return references(tensor)
    with torch.inference_mode(False), torch.enable_grad():
        node = tensor.view_as(tensor).grad_fn
    return references(tensor) - (node is not None)
