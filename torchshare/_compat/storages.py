"""Moving a storage in place."""

from collections.abc import Callable

import torch
from torch import UntypedStorage

Swap = Callable[[UntypedStorage, UntypedStorage], object]


def _works(candidate: Swap) -> bool:
    tensor = torch.frombuffer(bytearray(b"old"), dtype=torch.uint8)
    other = torch.frombuffer(bytearray(b"new"), dtype=torch.uint8)
    try:
        candidate(tensor.untyped_storage(), other.untyped_storage())
    except (AttributeError, RuntimeError, TypeError):
        return False
    return (bytes(tensor.tolist()), bytes(other.tolist())) == (b"new", b"old")


def _find_swap() -> Swap | None:
    method = getattr(UntypedStorage, "_swap_data_ptr_", None)
    return method if method is not None and _works(method) else None


# Exchanges the memory of two storages, and runs no Python code. None if this torch cannot do that.
swap = _find_swap()
