"""Moving a storage in place, and counting its users, on each version of torch."""

import re
from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage

from .._extension import native
from . import probes

Swap = Callable[[UntypedStorage, UntypedStorage], object]

# These releases have no method that exchanges memory, and csrc/python/swap.cpp knows their storages.
_OLDEST_KNOWN, _NEWEST_KNOWN = (2, 6), (2, 11)
_SAMPLE_LENGTH = 1237  # No other field of a storage is likely to hold this number.


def _learn_layout() -> bool:
    """Whether this is one of the known releases, and the extension has found the fields of its storages."""
    version = tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:2]))
    if native is None or not _OLDEST_KNOWN <= version <= _NEWEST_KNOWN:
        return False
    sample = UntypedStorage(_SAMPLE_LENGTH, device="cpu")
    return hasattr(sample, "_cdata") and native.learn_storage_layout(sample, sample.data_ptr(), len(sample))


def _swaps(candidate: Swap) -> bool:
    """Whether views follow the exchange, and the length and the right to resize go with the memory."""
    tensor = torch.frombuffer(bytearray(b"old"), dtype=torch.uint8)
    other = torch.frombuffer(bytearray(b"new"), dtype=torch.uint8)
    first, second, empty = tensor.untyped_storage(), other.untyped_storage(), UntypedStorage(0, device="cpu")
    try:
        candidate(first, second)
        if (bytes(tensor.tolist()), bytes(other.tolist())) != (b"new", b"old"):
            return False
        candidate(first, empty)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return (first.nbytes(), first.resizable(), empty.nbytes(), empty.resizable()) == (0, True, 3, False)


def _find_swap() -> Swap | None:
    method = getattr(UntypedStorage, "_swap_data_ptr_", None)
    if method is None and _learn_layout():
        method = native.swap_storages
    return method if method is not None and _swaps(method) else None


def _counts(candidate: Callable[[int], int]) -> bool:
    """Whether a new view adds one to the count, and takes it away again."""
    tensor = torch.frombuffer(bytearray(2), dtype=torch.uint8)
    storage = tensor.untyped_storage()
    try:
        before, view = candidate(storage._cdata), tensor.detach()
        with_view = candidate(storage._cdata)
        del view
        return before + 1 == with_view == candidate(storage._cdata) + 1
    except (AttributeError, RuntimeError, TypeError):
        return False


def _find_use_count() -> Callable[[int], int] | None:
    function = probes.find("torch._C", "_storage_Use_Count")
    if function is None and _learn_layout():
        function = native.storage_use_count
    return function if function is not None and _counts(function) else None


def _users(tensor: Tensor) -> tuple[int, int] | None:
    """Counts the references to the tensor and to its storage. An array from `.numpy()` adds one."""
    if use_count is None or not _TENSORS_COUNT:
        return None
    return tensor._use_count(), use_count(tensor.untyped_storage()._cdata)  # type: ignore[attr-defined]


def is_only_user(tensor: Tensor) -> bool:
    """Whether no other tensor and no exported array uses the storage. False if this torch cannot tell."""
    return _USERS_OF_NEW_TENSOR is not None and _users(tensor) == _USERS_OF_NEW_TENSOR


# Exchanges the memory of two storages on one device. Their lengths must be equal, unless one is empty.
# It runs no Python code and keeps the GIL. It is None if this torch cannot do that.
swap = _find_swap()
# Takes `storage._cdata`, and returns the number of references to that storage. It is None if unknown.
use_count = _find_use_count()

_TENSORS_COUNT = hasattr(Tensor, "_use_count")
_USERS_OF_NEW_TENSOR = _users(torch.frombuffer(bytearray(1), dtype=torch.uint8))

if use_count is None or not _TENSORS_COUNT:
    _lacking = "torch._C._storage_Use_Count" if use_count is None else "torch.Tensor._use_count"
    probes.report("freeing moved buffers", f"{_lacking} is missing")
