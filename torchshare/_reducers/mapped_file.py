"""Storages from `from_file(shared=True)`, which stay on their file."""

import os

from torch import UntypedStorage

from .._pickling import Reduced
from .._system.mappings import Mappings
from ..errors import MessageExpired, TorchShareError


def reduce_file(storage: UntypedStorage) -> Reduced:
    path = _path_of(storage)
    if not os.path.exists(path):
        raise TorchShareError(
            f"This tensor is mapped from {storage.filename!r}, which was deleted or replaced, so no other "
            "process can map it. Send tensor.clone() instead."
        )
    return make_file, (path, _identity(path), storage.nbytes())


def make_file(path: str, identity: tuple[int, int], length: int) -> UntypedStorage:
    # Check the file first, since `from_file` would create or extend it, and the tensor would arrive as zeros.
    if not os.path.exists(path) or _identity(path) != identity or os.path.getsize(path) < length:
        raise MessageExpired(
            f"This tensor is mapped from {path!r}, which was deleted, replaced or shortened after it was "
            "sent. Keep the file until the message is read, or send tensor.clone()."
        )
    return UntypedStorage.from_file(path, True, length)  # type: ignore[return-value]


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _path_of(storage: UntypedStorage) -> str:
    """Returns the current path of the mapped file, from /proc where possible.

    The name that torch remembers may be relative, or may have been given to another file since.
    """
    position = Mappings().position_of(storage.data_ptr()) if os.path.exists("/proc/self/maps") else None
    return position.path if position else os.path.abspath(storage.filename or "")
