"""Frozen memory, and the NumPy arrays and Arrow buffers that view it. All cross without a copy.

A read-only flag does not stop `torch.from_numpy`, so each process maps the memory copy-on-write. A write then
stays in the process that made it. Any other process, a forked child too, sees the bytes as they were frozen.
"""

import functools
import sys
from typing import Any

import numpy
import torch
from torch import UntypedStorage
from torch.multiprocessing import get_sharing_strategy

from .._heap import api, storages
from .._heap.private_pages import PrivatePages
from .._pickling import Reduced
from .._pickling.kinds import registered
from .._pickling.message import SKIPPED, current
from .._system import forks
from .._system.weak import WeakValues

# An array of these classes is nothing but its data, so a view describes it in full.
ARRAY_CLASSES = (numpy.ndarray, numpy.recarray, numpy.matrix)
_WRITABLE = 0x400  # NumPy's NPY_ARRAY_WRITEABLE

# By the address of its storage. A storage that arrives again gets the same Memory, and so the same mapping.
_memories: WeakValues["Memory"] = WeakValues()
# The part of a mapping behind each Arrow buffer, by its address and length.
_arrow_spans: WeakValues["_Span"] = WeakValues()
_mapping_lock = forks.lock()


class Memory:
    """Shared bytes that are written once."""

    def __init__(self, storage: UntypedStorage, strategy: str | None) -> None:
        self.storage = storage
        # By which torch has shared the storage, if it is not in the heap. None if the storage is a
        # copy-on-write mapping itself, as in a version of a Latest.
        self.strategy = strategy
        self._pages: PrivatePages | None = None  # the copy-on-write mapping, once an array views it
        _memories[storage.data_ptr()] = self

    @classmethod
    def allocate(cls, length: int) -> "Memory":
        return cls(api.empty(max(length, 1), dtype=torch.uint8).untyped_storage(), get_sharing_strategy())

    def shared(self) -> numpy.ndarray:
        """The shared bytes themselves, to fill or to decode. The user must never get a view of them."""
        return numpy.asarray(_Span(self, self.storage.data_ptr(), self.storage.nbytes(), writable=True))

    @property
    def address(self) -> int:
        """The address of the copy-on-write mapping. The bytes must be complete by now."""
        if self.strategy is None:
            return self.storage.data_ptr()
        with _mapping_lock:
            self._pages = self._pages or PrivatePages(self.storage)
        return self._pages.address


class _Span:
    """A part of a Memory, which `numpy.asarray` views and keeps alive.

    SciPy copies an array whose `base` has many more items than itself. So each frozen array has a base of its
    own, which covers just that array in items of the same size.
    """

    def __init__(self, memory: Memory, address: int, count: int, itemsize: int = 1, writable: bool = False):
        self.memory, self.address = memory, address
        kind = "|u1" if itemsize == 1 else f"|V{itemsize}"
        self.__array_interface__ = {
            "version": 3,
            "typestr": kind,
            "shape": (count,),
            "data": (address, not writable),
        }


def _is_out_of_reach(memory: Memory) -> bool:
    """Whether the message needs a copy, since it goes to a queue that may outlive the memory's heap."""
    route = current().route
    if route.heap is None or route.copy_storage is not None:
        return False
    block = storages.block_of(memory.storage)
    return block is None or block.heap is not route.heap


def reduce_memory(memory: Memory) -> Reduced:
    storage, strategy = memory.storage, get_sharing_strategy()
    if current().route.copy_storage is not None:
        return Memory, (storage, None)
    if _is_out_of_reach(memory) or (strategy != memory.strategy and storages.block_of(storage) is None):
        # Sending would move the storage, and what views it would dangle.
        storage = current().effect(storage.clone, instead=storage)
    return make_memory, (storage, strategy)


def make_memory(storage: UntypedStorage, strategy: str) -> Memory:
    if not storage.is_shared():
        # This is a private copy from another host. Sending it on would move it, so it moves before any array
        # views it.
        return Memory(storage.share_memory_(), get_sharing_strategy())
    return _memories.get(storage.data_ptr()) or Memory(storage, strategy)


registered[Memory] = reduce_memory


def is_writable(array: numpy.ndarray) -> bool:
    """The same as `array.flags.writeable`, which gives a warning for an array from `broadcast_arrays`."""
    return bool(array.flags.num & _WRITABLE)


def memory_of(array: numpy.ndarray) -> Memory | None:
    """The frozen memory that `array` views, if there is one."""
    owner: Any = array.base
    if owner is None or is_writable(array):
        return None
    while owner is not None and type(owner) is not _Span:
        owner = owner.obj if type(owner) is memoryview else getattr(owner, "base", None)
    return None if owner is None else owner.memory


def reduce_if_frozen(array: numpy.ndarray) -> Reduced | None:
    memory = memory_of(array)
    if memory is None or type(array) not in ARRAY_CLASSES or current().route.remote:
        return None  # Another host gets a copy of the view alone, not of all the memory.
    if _is_out_of_reach(memory):
        return current().effect(_reduce_copy, array, instead=SKIPPED)
    offset = array.__array_interface__["data"][0] - memory.address if array.size else 0
    return make_view, (memory, type(array), array.shape, array.dtype, offset, array.strides)


def _reduce_copy(array: numpy.ndarray) -> Reduced:
    heap: Any = current().route.heap
    memory = Memory(storages.storage_of(heap.allocate(max(array.nbytes, 1), 0)), get_sharing_strategy())
    target = numpy.ndarray(array.shape, array.dtype, memory.shared(), order="F" if array.flags.fnc else "C")
    target[...] = array
    return make_view, (memory, type(array), array.shape, array.dtype, 0, target.strides)


def make_view(
    memory: Memory,
    cls: type[numpy.ndarray],
    shape: tuple[int, ...],
    dtype: numpy.dtype,
    offset: int,
    strides: tuple[int, ...],
) -> numpy.ndarray:
    reach = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)] if all(shape) else []
    before, itemsize = -sum(step for step in reach if step < 0), max(dtype.itemsize, 1)
    count = -(-sum(map(abs, reach)) // itemsize) + all(shape)
    base = numpy.asarray(_Span(memory, memory.address + offset - before, count, itemsize))
    view = numpy.ndarray(shape, dtype, base, before, strides)
    return view if cls is numpy.ndarray else view.view(cls)


def make_arrow_buffer(memory: Memory, offset: int, length: int) -> Any:
    import pyarrow

    _register_arrow(pyarrow.Buffer, sys.modules.get("pandas.core.arrays.arrow"))
    span = _Span(memory, memory.address + offset, length)
    return pyarrow.py_buffer(numpy.asarray(_arrow_spans.setdefault((span.address, length), span)))


@functools.cache
def _register_arrow(buffer_class: type, pandas_module: Any) -> None:
    """These classes get their reducers only now, since most programs never import them."""
    registered[buffer_class] = reduce_arrow_buffer
    classes = [pandas_module.ArrowExtensionArray] if pandas_module else []
    for cls in classes:
        registered[cls] = reduce_arrow_column
        classes += cls.__subclasses__()


def span_of(buffer: Any) -> _Span | None:
    """The frozen memory that an Arrow buffer views, if there is one."""
    return _arrow_spans.get((buffer.address, buffer.size))


def reduce_arrow_buffer(buffer: Any) -> Any:
    message = current()
    if (span := span_of(buffer)) is None or message.route.remote:
        return buffer.__reduce_ex__(message.protocol)
    return make_arrow_buffer, (span.memory, span.address - span.memory.address, buffer.size)


def reduce_arrow_column(column: Any) -> Any:
    """Pandas' own pickling joins the column's chunks, which copies them even if there is just one."""
    message = current()
    buffers = (buffer for chunk in column.__arrow_array__().chunks for buffer in chunk.buffers())
    if message.route.remote or not any(buffer is not None and span_of(buffer) for buffer in buffers):
        return column.__reduce_ex__(message.protocol)
    return make_arrow_column, (type(column), {**vars(column), "_cache": {}})


def make_arrow_column(cls: type[Any], attributes: dict[str, Any]) -> Any:
    column = object.__new__(cls)
    vars(column).update(attributes)
    return column
