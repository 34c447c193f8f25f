"""One storage object for a piece of GPU memory, however often it arrives."""

from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import SharedCache, StorageWeakRef

from .._system import forks

lock = forks.lock()  # held while a storage is looked up and made, or moved


class Place(NamedTuple):
    """A piece of memory, named alike in every process."""

    owner: bytes | str  # the allocation's id, or on torch's route the sender's name
    start: int
    nbytes: int


class _Entry(StorageWeakRef):
    __slots__ = ("address",)

    def __init__(self, storage: torch.UntypedStorage) -> None:
        super().__init__(storage)
        self.address = storage.data_ptr()


class Storages:
    """Weak references to storages. One that has been resized since is no longer found."""

    def __init__(self) -> None:
        self._entries = SharedCache()

    def add(self, key: object, storage: torch.UntypedStorage) -> None:
        self._entries[key] = _Entry(storage)

    def get(self, key: object) -> torch.UntypedStorage | None:
        entry = self._entries.get(key)
        storage = torch.UntypedStorage._new_with_weak_ptr(entry.cdata) if entry else None
        return storage if storage is not None and storage.data_ptr() == entry.address else None


by_place = Storages()
