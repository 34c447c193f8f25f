"""Frees the memory that storages had before they moved, once no array can point into it.

An array from `.numpy()` or a DLPack export keeps its storage alive, but points to the memory that the storage
had when the array was made. Torch does not record such arrays. So a move frees the old memory only if the
tensor being sent is the storage's only user. Otherwise the old memory stays attached to the storage.

A review finds out later who the other users are. It collects the tensors that the garbage collector knows. If
they account for all references to a storage, and none of them belongs to an array, the storage's old memory
is freed. A review looks at every object of the program, so it waits until enough memory is at stake.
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
    # A review is due once this many bytes are kept. Moving that many takes about as long as the last review
    # took.
    worth = _LEAST_BYTES
    # The seconds to wait before reviewing memory that the last review could not free. It doubles each time.
    pause = 1.0
    again_at = 0.0
    forked = False


_lock = forks.lock()
forks.in_child(lambda: setattr(_Schedule, "forked", True))


def total() -> int:
    """Returns how many bytes of old memory this process keeps for storages that have moved."""
    return 0 if native is None else native.kept_bytes()


def review_if_due() -> None:
    if native is None or (kept := native.kept_bytes()) < _Schedule.worth:
        return
    # A review changes the reference count of every object, which makes a forked child copy the pages that it
    # has inherited. So the child waits until it keeps more memory than that would cost.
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
    """Ignores the error that some tensors raise when they are inspected. Their storage keeps its memory."""
    try:
        yield
    except RuntimeError as error:
        interrupts.reraise(error)


class _Users:
    """The tensors that were found for one storage."""

    storage: UntypedStorage

    def __init__(self) -> None:
        self.dense: list[Tensor] = []
        # Whether a sparse tensor uses the storage. It does so through an inner tensor that Python cannot see.
        self.has_sparse = False
        self.has_suspect = False  # Whether one of the tensors may be the base of a NumPy array.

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
            # Before torch 2.10, the C++ tensor may own its Python object, which then is not counted among its
            # references. `_fix_weakref` makes the Python object the owner again.
            getattr(tensor, "_fix_weakref", int)()
            users.dense.append(tensor)
            # The garbage collector does not track NumPy arrays. So a tensor that is the base of an array has
            # a reference that the collector cannot see.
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
    """Whether `tensor` could be the one that `.numpy()` makes as its array's base, which has no views."""
    is_fresh = tensor._base is None and references(tensor) == 1
    return is_fresh and type(tensor) is Tensor and not tensor.requires_grad


def _references_beside_autograd(tensor: Tensor) -> int:
    """Counts the references to `tensor`, except the one from the autograd node that adds up its gradient.

    A leaf may or may not have that node yet. So this makes sure that the node exists, and then subtracts one.
    """
    # A view can have `is_leaf` set, but it has no such node.
    if references(tensor) == 1 or tensor._base is not None or not (tensor.requires_grad and tensor.is_leaf):
        return references(tensor)
    with torch.inference_mode(False), torch.enable_grad():
        node = tensor.view_as(tensor).grad_fn
    adder = node and node.next_functions[0][0]
    return references(tensor) - (getattr(adder, "variable", None) is tensor)
