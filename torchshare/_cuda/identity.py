"""Keeps one storage object for each piece of GPU memory, however often that memory is received."""

import functools
from typing import Any

from torch import UntypedStorage
from torch.multiprocessing import reductions

from .._system import forks

# Identifies a piece of GPU memory in the same way in every process. On the native route it is the
# allocation's id, the offset and the length. On torch's route it is the sender's name, the address there and
# the length.
Place = tuple[bytes | str, int, int]

lock = forks.lock()  # held while a storage is looked up and made, or moved


class _Entry:
    """A weak reference to a storage, with the address that the storage had."""

    __slots__ = ("address", "reference")

    def __init__(self, storage: UntypedStorage) -> None:
        self.reference, self.address = reductions.StorageWeakRef(storage), storage.data_ptr()

    def expired(self) -> bool:
        """Torch's `SharedCache` calls this to find the entries that it can drop."""
        return self.reference.expired()


@functools.cache
def _entries() -> Any:
    return reductions.SharedCache()


def remember(place: Place, storage: UntypedStorage) -> None:
    """Note which storage has the memory at `place`, without keeping it alive. Hold `lock` for this."""
    _entries()[place] = _Entry(storage)


def find(place: Place) -> UntypedStorage | None:
    """Return the storage that was noted for `place`, unless it has been dropped or resized since."""
    entry = _entries().get(place)
    storage = UntypedStorage._new_with_weak_ptr(entry.reference.cdata) if entry else None
    return storage if storage is not None and storage.data_ptr() == entry.address else None
