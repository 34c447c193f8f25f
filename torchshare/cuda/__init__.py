"""GPU memory that lives as long as any process holds it, and not only as long as its sender.

Importing this module does not load the driver or start CUDA.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch

from .._cuda import driver, move, storages
from .._cuda.driver import DeviceLike
from ..errors import TorchShareError

__all__ = ["empty", "is_available", "share"]

_T = TypeVar("_T")


def is_available() -> bool:
    """Whether `empty` and `share` work on at least one GPU.

    Like `torch.cuda.is_available()`, it starts the driver, which a child forked afterwards cannot use.
    """
    try:
        driver.require_torch()
        return any(device.supported for device in driver.devices())
    except TorchShareError:
        return False


def empty(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, device: DeviceLike = None
) -> torch.Tensor:
    """Return an uninitialised CUDA tensor that any receiver can keep, and send on, after this process ends.

    The arguments are those of `torch.empty`. `device` is the current GPU by default.
    """
    like = torch.empty(*size, dtype=dtype, device="meta")  # type: ignore[arg-type]
    ordinal = driver.require(device)
    tensor = torch.empty(0, dtype=like.dtype, device=torch.device("cuda", ordinal))
    if like.nbytes == 0:
        return tensor.new_empty(like.shape)
    [storage] = storages.allocate(ordinal, [like.nbytes])
    return tensor.set_(storage, 0, like.shape, like.stride())


def share(obj: _T) -> _T:
    """Move the CUDA tensors of `obj`, in place, to the kind of memory that `empty` uses, and return `obj`.

    `obj` is a tensor, a storage, a module, or a container of them. Views and tied weights stay together.
    Tensors on other devices, and those that were moved before, are left alone. If a tensor cannot be moved,
    this raises `TorchShareError` before any has moved.
    """
    move.move(obj)
    return obj
