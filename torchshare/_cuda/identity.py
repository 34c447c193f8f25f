"""Keeps one storage object for each piece of GPU memory, however often that memory is received."""

from typing import Any

from torch import UntypedStorage

from .._system import forks

# Identifies a piece of GPU memory in the same way in every process. On the native route it is the
# allocation's id, the offset and the length. On torch's route it is the sender's name, the address there and
# the length.
Place = tuple[bytes | str, int, int]

lock = forks.lock()  # Hold it to call these functions, and while a storage is made or moved.

# For each place: a weak pointer to torch's C++ storage, and the address that the storage had. Torch's own
# classes for such pointers would make a send a fifth slower.
_entries: dict[Place, tuple[Any, int]] = {}
_FIRST_SWEEP = 128
_sweep_at = _FIRST_SWEEP


def remember(place: Place, storage: UntypedStorage) -> None:
    """Note which storage has the memory at `place`, without keeping it alive."""
    earlier = _entries.get(place)
    _entries[place] = storage._weak_ref(), storage.data_ptr()
    if earlier is not None:
        UntypedStorage._free_weak_ref(earlier[0])
    elif len(_entries) > _sweep_at:
        _sweep()


def find(place: Place) -> UntypedStorage | None:
    """Return the storage that was noted for `place`, unless it has been dropped or resized since."""
    if place not in _entries:
        return None
    pointer, address = _entries[place]
    storage = UntypedStorage._new_with_weak_ptr(pointer)
    return storage if storage is not None and storage.data_ptr() == address else None


def _sweep() -> None:
    global _sweep_at
    for place in [place for place, (pointer, _) in _entries.items() if UntypedStorage._expired(pointer)]:
        UntypedStorage._free_weak_ref(_entries.pop(place)[0])
    _sweep_at = max(_FIRST_SWEEP, 2 * len(_entries))
