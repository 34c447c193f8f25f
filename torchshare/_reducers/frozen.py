"""Frozen memory, and the NumPy arrays that view it. Both cross as their storage does, without a copy."""

from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import UntypedStorage
from torch.multiprocessing import get_sharing_strategy

from .._heap import api, storages
from .._pickling import message as _message
from . import Reduced

# An array of these classes is nothing but its data, so a view describes it in full.
ARRAY_CLASSES = (numpy.ndarray, numpy.recarray, numpy.matrix)
_WRITABLE = 0x400  # NumPy's NPY_ARRAY_WRITEABLE


class Memory:
    """Shared bytes that are written once. `numpy.asarray` views them as read-only, and keeps them alive."""

    def __init__(self, storage: UntypedStorage, strategy: str) -> None:
        self.storage = storage
        self.strategy = strategy  # by which torch has shared the storage, if it is not in the heap
        self.address = storage.data_ptr()
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (storage.nbytes(),),
            "data": (self.address, True),
        }

    @classmethod
    def allocate(cls, length: int) -> "Memory":
        return cls(api.empty(max(length, 1), dtype=torch.uint8).untyped_storage(), get_sharing_strategy())

    def writable(self) -> numpy.ndarray:
        """The bytes, for filling them before anything else views them."""
        interface = self.__array_interface__ | {"data": (self.address, False)}
        return numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=self))


def reduce_memory(memory: Memory) -> Reduced:
    storage, strategy = memory.storage, get_sharing_strategy()
    if strategy != memory.strategy and storages.block_of(storage) is None:
        # Torch would move the storage for the new strategy, and the arrays that view it would dangle.
        storage = storage.clone()
    return make_memory, (storage, strategy)


def make_memory(storage: UntypedStorage, strategy: str) -> Memory:
    if not storage.is_shared():
        # This is a private copy from another host. Sending it on would move it, so it moves before any array
        # views it.
        return Memory(storage.share_memory_(), get_sharing_strategy())
    return Memory(storage, strategy)


# This is ForkingPickler.register, except that `import torchshare` does not fail if that table is gone.
getattr(ForkingPickler, "_extra_reducers", {})[Memory] = reduce_memory


def is_writable(array: numpy.ndarray) -> bool:
    """The same as `array.flags.writeable`, which gives a warning for an array from `broadcast_arrays`."""
    return bool(array.flags.num & _WRITABLE)


def memory_of(array: numpy.ndarray) -> Memory | None:
    """The frozen memory that `array` views, if there is one."""
    owner: Any = array.base
    if owner is None or is_writable(array):
        return None
    while owner is not None and type(owner) is not Memory:
        owner = owner.obj if type(owner) is memoryview else getattr(owner, "base", None)
    return owner


def reduce_if_frozen(array: numpy.ndarray) -> Reduced | None:
    memory = memory_of(array)
    # Another host gets a copy of the view alone, not of all the memory.
    if memory is None or type(array) not in ARRAY_CLASSES or _message.current().route.remote:
        return None
    offset = array.__array_interface__["data"][0] - memory.address if array.size else 0
    return make_view, (memory, type(array), array.shape, array.dtype, offset, array.strides)


def make_view(
    memory: Memory,
    cls: type[numpy.ndarray],
    shape: tuple[int, ...],
    dtype: numpy.dtype,
    offset: int,
    strides: tuple[int, ...],
) -> numpy.ndarray:
    return numpy.ndarray(shape, dtype, numpy.asarray(memory), offset, strides).view(cls)
