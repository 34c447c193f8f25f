"""A `numpy.memmap` as a column. It stays in its file, which each process maps for itself."""

import mmap
import os
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ..._pickling.kinds import registered
from ..._sparse import gather
from ..._sparse.collate import batch_maker
from ..._system.mappings import Mappings
from ...errors import TorchShareError
from .columns import Column, Dense, address, like


class Place(NamedTuple):
    path: str
    identity: tuple[int, int]  # The file's device and inode.
    offset: int  # Of the array's first element in the file.


class Mapped(Column):
    def __init__(self, array: numpy.ndarray, dtype: torch.dtype, place: Place) -> None:
        self.length, self.array, self.dtype, self.place = len(array), array, dtype, place
        is_plain = array.dtype.isnative and array[:1].flags.c_contiguous
        self.batch = Dense(array, dtype).batch if is_plain else self._converted

    def _converted(self, picks: gather.Picks) -> Tensor:
        rows = self.array[gather.unpack(picks)]
        batch = batch_maker()(like(self.dtype), rows.shape)
        return batch.copy_(torch.from_numpy(rows.astype(rows.dtype.name, copy=False)))

    def __reduce__(self) -> Any:
        """Ordinary pickling, as for a file, includes the data, as it does for a memmap."""
        return Dense, (numpy.ascontiguousarray(self.array, self.array.dtype.name), self.dtype)


def place_of(array: numpy.ndarray) -> Place | None:
    """None unless the array views a memmap whose contents another process can get from its file."""
    whole: Any = array
    while isinstance(whole.base, numpy.ndarray):
        whole = whole.base
    if not (isinstance(whole, numpy.memmap) and isinstance(whole.base, mmap.mmap)) or array.size == 0:
        return None
    if whole.mode == "c" or whole.filename is None or not _is_still_named(whole):
        return None
    offset = whole.offset + address(array) - address(whole)
    return Place(os.fspath(whole.filename), _identity(whole.filename), offset)


def _is_still_named(whole: Any) -> bool:
    """Whether the memmap's name still leads to the file that it maps. Only Linux tells of a replaced file."""
    if not os.path.exists("/proc/self/maps"):
        return os.path.exists(whole.filename)
    position = Mappings().position_of(address(whole))
    return position is not None and position.path == os.path.realpath(whole.filename)


def _identity(path: Any) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def reduce_mapped(column: Mapped) -> Any:
    _check(column.place)
    array = column.array
    return make_mapped, (column.place, column.dtype, array.shape, array.dtype, array.strides)


def make_mapped(place: Place, dtype: torch.dtype, shape: Any, stored: numpy.dtype, strides: Any) -> Mapped:
    _check(place)
    array = numpy.ndarray(shape, stored, numpy.memmap(place.path, mode="r"), place.offset, strides)
    return Mapped(array, dtype, place)


def _check(place: Place) -> None:
    if not os.path.exists(place.path) or _identity(place.path) != place.identity:
        raise TorchShareError(
            f"A column of these Rows is mapped from {place.path!r}, which was deleted or replaced, so no "
            "other process can map it. Keep the file, or give Rows a copy: numpy.array(column)."
        )


registered[Mapped] = reduce_mapped
