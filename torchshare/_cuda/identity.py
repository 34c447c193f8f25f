"""Keeps one storage object for each piece of GPU memory, however often that memory is received."""

import functools
from typing import Any, NamedTuple

import torch
from torch.multiprocessing import reductions

from .._system import forks

lock = forks.lock()  # held while a storage is looked up and made, or moved


class Place(NamedTuple):
    """Identifies a piece of GPU memory in the same way in every process."""

    owner: bytes | str  # the allocation's id, or on torch's route the sender's name
    start: int
    nbytes: int


class _Entry(NamedTuple):
    reference: "reductions.StorageWeakRef"
    address: int

    def expired(self) -> bool:
        """Torch's `SharedCache` calls this to find the entries that it can drop."""
        return self.reference.expired()


@functools.cache
def _entries() -> Any:
    return reductions.SharedCache()


def remember(place: Place, storage: torch.UntypedStorage) -> None:
    """Note which storage has the memory at `place`, without keeping it alive. Hold `lock` for this."""
    _entries()[place] = _Entry(reductions.StorageWeakRef(storage), storage.data_ptr())


def find(place: Place) -> torch.UntypedStorage | None:
    """Return the storage that was noted for `place`, unless it has been dropped or resized since."""
    entry = _entries().get(place)
    storage = torch.UntypedStorage._new_with_weak_ptr(entry.reference.cdata) if entry else None
    return storage if storage is not None and storage.data_ptr() == entry.address else None
