"""Frees the memory that storages had before they moved, once no array can point into it.

An array from `.numpy()` and a DLPack export hold the storage, but point to the memory that it had then.
Torch does not record them. So a move frees the old memory only if the storage has no other user than the
tensor that is sent, and otherwise leaves it with the storage.

A review then asks who those other users are. It finds the tensors that the garbage collector knows, and
frees the old memory of each storage whose references are all explained by tensors that belong to no array.
A review looks at every object of the program, so it waits until enough memory is at stake.
"""

import contextlib
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._compat import tensors
from .._compat.layouts import SPARSE, buffers
from .._compat.tensors import references
from .._system import forks, interrupts
from .._system.extension import native

_KEPT = "_torchshare_kept"  # csrc/python/storages.cpp sets this attribute of a storage.
_LEAST_BYTES = 32 << 20
_COPIED_BYTES_PER_SECOND = 1 << 30
_BYTES_PER_OBJECT = 64


class _Schedule:
    worth = _LEAST_BYTES  # A review takes about as long as moving this much did.
    pause = 1.0  # The seconds until what a review had to leave is reviewed again. It doubles each time.
    again_at = 0.0
    forked = False


_lock = forks.lock()
forks.in_child(lambda: setattr(_Schedule, "forked", True))


def total() -> int:
    """How many bytes this process keeps."""
    return 0 if native is None else native.kept_bytes()


def review_if_due() -> None:
    if native is None or (kept := native.kept_bytes()) < _Schedule.worth:
        return
    # A review writes to every object, which makes a forked child copy the pages that it has inherited.
    if _Schedule.forked and kept < sys.getallocatedblocks() * _BYTES_PER_OBJECT:
        return
    if native.kept_growth() >= _Schedule.worth:
        _Schedule.pause = 1.0
        review()
    elif time.monotonic() >= _Schedule.again_at:
        _Schedule.pause *= 2
        review()


def review() -> None:
    if total() == 0 or tensors.COUNT_AT < 0:
        return
    with _lock, torch._C.DisableTorchFunction():
        start = time.thread_time()
        for users in _users_of_storages_that_keep():
            with _unless_torch_refuses():
                if users.are_all_explained():
                    vars(users.storage).pop(_KEPT, None)
        native.restart_kept_growth()
        _Schedule.worth = max(_LEAST_BYTES, int((time.thread_time() - start) * _COPIED_BYTES_PER_SECOND))
        _Schedule.again_at = time.monotonic() + _Schedule.pause


@contextlib.contextmanager
def _unless_torch_refuses() -> Iterator[None]:
    """Some tensors raise when they are asked about themselves. They stay unexplained, and the memory kept."""
    try:
        yield
    except RuntimeError as error:
        interrupts.reraise(error)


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
            if kept.may_have_array and id(tensor) in unseen and id(tensor) != kept.moved_for:
                users.has_suspect |= _is_like_a_base(tensor)
    return list(found.values())


def _storages_of(tensor: Any) -> list[UntypedStorage]:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return []
    try:
        return [tensors.untyped_storage(buffer) for buffer in buffers(tensor)]
    except RuntimeError as error:  # It has no storage, or torch refuses to touch it.
        interrupts.reraise(error)
        return []


def _is_like_a_base(tensor: Tensor) -> bool:
    """Whether it is like the tensor that `.numpy()` makes for its array, which has no views of its own."""
    is_fresh = tensor._base is None and references(tensor) == 1
    return is_fresh and type(tensor) is Tensor and not tensor.requires_grad


def _references_beside_autograd(tensor: Tensor) -> int:
    """The node that adds up a leaf's gradient refers to it. To discount that, make sure that there is one."""
    # A view may call itself a leaf, but has no such node.
    if references(tensor) == 1 or tensor._base is not None or not (tensor.requires_grad and tensor.is_leaf):
        return references(tensor)
    with torch.inference_mode(False), torch.enable_grad():
        node = tensor.view_as(tensor).grad_fn
    adder = node and node.next_functions[0][0]
    return references(tensor) - (getattr(adder, "variable", None) is tensor)
