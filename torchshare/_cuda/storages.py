"""Storages in torchshare's own GPU allocations."""

import itertools
from typing import NamedTuple

import torch

from .._compat.cuda import give_allocator
from ..errors import TorchShareError
from . import allocations, driver, identity
from .allocations import Allocation

_ALIGNMENT = 512  # as in torch's allocator
_SMALL = 1 << 20


class _Rest(NamedTuple):
    """The unused end of an allocation. It does not keep the allocation alive."""

    id: bytes
    offset: int


_rests: dict[int, _Rest] = {}


def allocate(device: int, sizes: list[int]) -> list[torch.UntypedStorage]:
    """Return new storages of `sizes` bytes, side by side in one allocation."""
    padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    with identity.lock:
        allocation, start = _find_room(device, sum(padded))
    offsets = itertools.accumulate(padded, initial=start)
    return [_wrap(allocation, offset, size) for offset, size in zip(offsets, sizes, strict=False)]


def locate(storage: torch.UntypedStorage) -> tuple[Allocation, int, int] | None:
    """Return the arguments of `storage_at` for `storage`, or None if torchshare did not allocate it."""
    allocation = allocations.containing(storage.data_ptr())
    if allocation is None:
        return None
    offset = storage.data_ptr() - allocation.address
    place = allocation.id, offset, storage.nbytes()
    with identity.lock:
        if identity.find(place) is None:
            identity.remember(place, storage)
    return allocation, offset, storage.nbytes()


def storage_at(allocation: Allocation, offset: int, nbytes: int) -> torch.UntypedStorage:
    place = allocation.id, offset, nbytes
    with identity.lock:
        storage = identity.find(place)
        if storage is None:
            storage = _wrap(allocation, offset, nbytes)
            identity.remember(place, storage)
    return storage


def _wrap(allocation: Allocation, offset: int, nbytes: int) -> torch.UntypedStorage:
    driver.require_torch()
    as_bytes = torch.from_dlpack(driver.native().dlpack(allocation.handle, offset, nbytes))
    return give_allocator(as_bytes.untyped_storage())


def _find_room(device: int, size: int) -> tuple[Allocation, int]:
    # The driver allocates in steps of about 2 MiB, so small requests share one allocation until it is full. A
    # range is never reused, because another process may still hold it.
    if size > _SMALL:
        return _create(device, size), 0
    rest = _rests.get(device)
    allocation = allocations.find(rest.id) if rest else None
    if rest and allocation and rest.offset + size <= allocation.size:
        offset = rest.offset
        allocations.renew(allocation)
    else:
        allocation, offset = _create(device, size), 0
    _rests[device] = _Rest(allocation.id, offset + size)
    return allocation, offset


def _create(device: int, size: int) -> Allocation:
    try:
        try:
            return allocations.create(device, size)
        except TorchShareError as error:
            if "CUDA_ERROR_OUT_OF_MEMORY" not in str(error):
                raise
        driver.native().wait_for_releases()
        torch.cuda.empty_cache()  # torch's allocator may hold memory that it does not use
        return allocations.create(device, size)
    except TorchShareError as error:
        raise TorchShareError(f"Cannot allocate {size:,} bytes on cuda:{device}: {error}.") from None
