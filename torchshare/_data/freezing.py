"""`freeze()`: chooses the frozen form of a value, or advises what to do if it cannot be frozen."""

import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

import numpy
import torch

from .._reducers import frozen
from . import progress
from .mapping import FrozenMapping, freeze_mapping
from .sequence import FrozenSequence, freeze_items

_A = TypeVar("_A", bound=numpy.ndarray)
_K = TypeVar("_K")
_T = TypeVar("_T")

_STRINGS = (str, bytes, bytearray, memoryview)
_PIECE_BYTES = 1 << 22


@overload
def freeze(data: _A) -> _A: ...
@overload
def freeze(data: Mapping[_K, _T]) -> Mapping[_K, _T]: ...
@overload
def freeze(data: Sequence[_T] | Iterator[_T]) -> Sequence[_T]: ...
def freeze(data: Any) -> Any:
    """Return a read-only form of `data` that is one copy for all processes, and is sent without copying.

    A NumPy array gives a read-only array. A list, a tuple or an iterator gives a `Sequence`, and a mapping
    gives a `Mapping` in the same order. Each access to the `Sequence` or `Mapping` decodes a private copy of
    one item. An iterator is consumed one item at a time, without first being made into a list.

    Raises:
        TypeError: If `data`, or a key of it, is of a kind that cannot be frozen.
        TorchShareError: If an item cannot be pickled, or the memory is full.
    """
    if isinstance(data, FrozenSequence | FrozenMapping):
        return data
    if isinstance(data, numpy.ndarray):
        return _freeze_array(data)
    if isinstance(data, Mapping):
        return freeze_mapping(data)
    if isinstance(data, Sequence | Iterator) and not isinstance(data, _STRINGS):
        return freeze_items(data)
    raise TypeError(
        "freeze() takes a NumPy array, a list, a tuple, an iterator or a mapping, "
        f"not {type(data).__name__}. {_remedy(data)}"
    )


def _freeze_array(array: numpy.ndarray) -> numpy.ndarray:
    if isinstance(array, numpy.memmap):
        array = array.view(numpy.ndarray)
    if array.dtype.hasobject:
        raise TypeError(
            f"freeze() cannot share an array of dtype {array.dtype}, whose items point to private memory. "
            "Use freeze(array.tolist())."
        )
    if type(array) not in frozen.ARRAY_CLASSES:
        raise TypeError(
            f"freeze() would lose what {type(array).__name__} adds to an array. Freeze its parts one by one: "
            "freeze(numpy.asarray(array)) keeps the data alone."
        )
    if frozen.memory_of(array) is not None:
        return array
    memory = frozen.Memory.allocate(array.nbytes)
    try:
        strides = _fill(memory, numpy.asarray(array))
    except BaseException as error:
        # A notebook keeps the traceback of a Ctrl-C, and the frames in that traceback would keep the shared
        # memory allocated.
        del memory
        traceback.clear_frames(error.__traceback__)
        raise
    return frozen.make_view(memory, type(array), array.shape, array.dtype, 0, strides)


def _fill(memory: frozen.Memory, array: numpy.ndarray) -> tuple[int, ...]:
    """Copy `array` in pieces, so that the progress shows and Ctrl-C works. Returns the copy's strides."""
    copy = numpy.ndarray(array.shape, array.dtype, memory.writable(), order="F" if array.flags.fnc else "C")
    source, target = (array.T, copy.T) if array.flags.fnc else numpy.atleast_1d(array, copy)
    step = max(1, len(source) * _PIECE_BYTES // max(1, array.nbytes))
    starts = range(0, len(source), step)
    with progress.shown(starts, len(starts), "pieces") as shown:
        for start in shown:
            target[start : start + step] = source[start : start + step]
    return copy.strides


def _remedy(data: object) -> str:
    if isinstance(data, torch.Tensor | torch.nn.Module):
        return "torchshare.share(data) makes it one copy for all processes."
    if isinstance(data, str):
        return "To keep it as one item, use freeze([text]). For its lines, use freeze(text.splitlines())."
    if isinstance(data, _STRINGS):
        return "Use freeze(numpy.frombuffer(data, numpy.uint8))."
    if hasattr(type(data), "itertuples"):
        return "Freeze its rows as frame.to_dict('records'), or a column as frame[name].to_numpy()."
    if isinstance(data, Iterable):
        return "To freeze what it yields, use freeze(iter(data))."
    return "Freeze the large lists and arrays inside it, or keep it as one item with freeze([data])."
