"""Moving a storage in place on each version of torch."""

import re
from collections.abc import Callable

import torch
from torch import UntypedStorage

from .._system import interrupts
from .._system.extension import native

Swap = Callable[[UntypedStorage, UntypedStorage], object]

_VERSION = tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:2]))

# These releases of torch have no method that exchanges the memory of two storages. csrc/python/swap.cpp knows
# how their storages are laid out, and does the exchange for them.
_OLDEST_KNOWN, _NEWEST_KNOWN = (2, 6), (2, 11)
_SAMPLE_LENGTH = 1237  # No other field of a storage is likely to hold this number.


def _learn_layout() -> bool:
    """Whether this is one of the known releases, and the extension has found the fields of its storages."""
    if native is None or not _OLDEST_KNOWN <= _VERSION <= _NEWEST_KNOWN:
        return False
    sample = UntypedStorage(_SAMPLE_LENGTH, device="cpu")
    return hasattr(sample, "_cdata") and native.learn_storage_layout(sample, sample.data_ptr(), len(sample))


def _swaps(candidate: Swap) -> bool:
    """Try `candidate` on small storages, and return whether it exchanges their memory properly.

    Existing views must see the other memory. A storage's length, and whether it can be resized, must move
    with the memory.
    """
    tensor = torch.frombuffer(bytearray(b"old"), dtype=torch.uint8)
    other = torch.frombuffer(bytearray(b"new"), dtype=torch.uint8)
    first, second, empty = tensor.untyped_storage(), other.untyped_storage(), UntypedStorage(0, device="cpu")
    try:
        candidate(first, second)
        if (bytes(tensor.tolist()), bytes(other.tolist())) != (b"new", b"old"):
            return False
        candidate(first, empty)
    except (AttributeError, RuntimeError, TypeError) as error:
        interrupts.reraise(error)
        return False
    return (first.nbytes(), first.resizable(), empty.nbytes(), empty.resizable()) == (0, True, 3, False)


def _find_swap() -> Swap | None:
    method = getattr(UntypedStorage, "_swap_data_ptr_", None)
    if method is None and _learn_layout():
        method = native.swap_storages
    return method if method is not None and _swaps(method) else None


# Exchanges the memory of two storages on one device. Their lengths must be equal, unless one is empty.
# It runs no Python code and keeps the GIL. It is None if this torch cannot do that.
swap = _find_swap()

# Before torch 2.10, a storage's Python object may belong to its C++ object, which any thread can destroy
# without the GIL. What a Python weak reference gives is then not safe to use. This function takes the
# C++ object's address, and returns the storage with a reference of its own, or None if it is being destroyed.
revive = getattr(UntypedStorage, "_new_with_weak_ptr", None) if _VERSION < (2, 10) else None
