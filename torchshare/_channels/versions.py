"""A version of a torchshare.Latest: a pickle, and one run of bytes with all of its storages and arrays."""

import gc
import pickle
import threading
import weakref
from typing import Any

import numpy
import torch
from torch import UntypedStorage

from .._heap import family, storages
from .._pickling import Reduced
from .._pickling.message import Message, Route, Rules, current
from .._reducers import arrays, frozen, storage
from .sending import encode

_ALIGNMENT = 64
_SMALLEST_ARRAY = 4 << 10  # A smaller one stays in the pickle.
_LEAST_TO_COLLECT = 8 << 20  # A full collection takes tens of milliseconds.


class Packing:
    """Pickles one value, and notes where in the version's bytes each storage and large array belongs."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._end = 0
        # By the id of a storage or array: that object, its offset, and it or its copy on the CPU.
        self._placed: dict[int, tuple[object, int, Any]] = {}

    def encode(self, value: object) -> Message:
        rules = Rules()
        rules.reducers = {numpy.ndarray: self._reduce_array, frozen.Memory: self._reduce_frozen}
        return encode(value, self._route._replace(copy_storage=self._reduce_storage), rules, "value")

    def parts(self) -> list[tuple[int, int, int]]:
        """The offset, address and length of each. The addresses are valid while this object lives."""
        return [
            (offset, source.data_ptr(), source.nbytes())
            if isinstance(source, UntypedStorage)
            else (offset, source.ctypes.data, source.nbytes)
            for _, offset, source in self._placed.values()
        ]

    def _place(self, obj: Any, length: int) -> int:
        if id(obj) not in self._placed:
            self._placed[id(obj)] = obj, self._end, obj.cpu() if isinstance(obj, UntypedStorage) else obj
            self._end += length + -length % _ALIGNMENT
        return self._placed[id(obj)][1]

    def _reduce_storage(self, source: UntypedStorage) -> Reduced:
        length = source.nbytes()
        return make_storage, (self._place(source, length), length)

    def _reduce_array(self, array: numpy.ndarray) -> Any:
        is_simple = array.flags.forc and array.dtype.kind in "biufc" and frozen.is_writable(array)
        if not is_simple or array.nbytes < _SMALLEST_ARRAY:
            return arrays.reduce_array(array)
        offset = current().effect(self._place, array, array.nbytes)
        return make_array, (array.shape, array.dtype, offset, array.strides)

    def _reduce_frozen(self, memory: frozen.Memory) -> Reduced:
        """Frozen memory never changes, so a version refers to it if it lies in the same heap."""
        block = storages.block_of(memory.storage)
        if block is None or block.heap is not (self._route.heap or family.home()):
            return frozen.reduce_memory(memory)
        return make_frozen, (current().issue(block), memory.strategy)


class _Thread(threading.local):
    private: Any = None  # The bytes of the version that this thread is loading.
    made: dict[int, UntypedStorage]


_thread = _Thread()


def load(data: Any, private: Any) -> Any:
    outer = vars(_thread).copy()
    try:
        _thread.private, _thread.made = private, {}
        # The value outlasts this call, and a tensor from inference mode could not be written to elsewhere.
        with torch.inference_mode(False):
            return pickle.loads(data)
    finally:
        vars(_thread).clear()
        vars(_thread).update(outer)


def make_storage(offset: int, length: int) -> UntypedStorage:
    """A storage may be in several pickles of one message, such as that of a hook. It is made only once."""
    if (made := _thread.made.get(offset)) is None:
        made = _thread.made[offset] = storages.private_storage(_thread.private, offset, length)
    return made


def make_array(shape: tuple[int, ...], dtype: Any, offset: int, strides: tuple[int, ...]) -> numpy.ndarray:
    return numpy.ndarray(shape, dtype, _thread.private, offset, strides)


def make_frozen(ticket: bytes, strategy: str) -> frozen.Memory:
    return frozen.make_memory(storage.make_storage(ticket), strategy)


class Leftovers:
    """Frees a reader's old versions that only a reference cycle keeps, as in a model with `parametrize`.

    Python's collector counts objects and not bytes, so by itself it would let hundreds of them pile up.
    """

    def __init__(self) -> None:
        self._loaded: list[tuple[weakref.ref[memoryview], int]] = []  # the bytes of each, and their number
        self._in_use = 0  # the bytes that the last collection has left

    def collect_before(self, newest: memoryview | None) -> None:
        # The caller may still have the last version in a variable, so that one does not count yet.
        left = self._bytes_left()
        self._in_use = min(self._in_use, left)
        if left > max(_LEAST_TO_COLLECT, self._in_use * 3 // 2):
            gc.collect()
            self._in_use = self._bytes_left()
        if newest is not None:
            self._loaded.append((weakref.ref(newest), newest.nbytes))

    def _bytes_left(self) -> int:
        self._loaded[:-1] = older = [each for each in self._loaded[:-1] if each[0]() is not None]
        return sum(length for _, length in older)
