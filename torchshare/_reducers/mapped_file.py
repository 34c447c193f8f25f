"""Storages from `from_file(shared=True)`, which stay on their file."""

import os

from torch import UntypedStorage

from .._pickling import Reduced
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
    start = f"{storage.data_ptr():08x}-"
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            for line in maps:
                if line.startswith(start):
                    # The path ends in " (deleted)" if the file was deleted, so the caller finds no such file.
                    return line.rstrip("\n").split(None, 5)[5]
    return os.path.abspath(storage.filename or "")
