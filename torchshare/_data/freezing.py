"""`freeze()`: chooses the frozen form of a value, or advises what to do if it cannot be frozen."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

import numpy
import torch

from . import arrays
from .mapping import FrozenMapping, freeze_mapping
from .sequence import FrozenSequence, freeze_items

_A = TypeVar("_A", bound=numpy.ndarray)
_K = TypeVar("_K")
_T = TypeVar("_T")

_STRINGS = (str, bytes, bytearray, memoryview)


@overload
def freeze(data: _A) -> _A: ...
@overload
def freeze(data: Mapping[_K, _T]) -> Mapping[_K, _T]: ...
@overload
def freeze(data: Sequence[_T] | Iterator[_T]) -> Sequence[_T]: ...
@overload
def freeze(data: _T) -> _T: ...
def freeze(data: Any) -> Any:
    """Return a read-only form of `data` that is one copy for all processes, and is sent without copying.

    A NumPy array, a SciPy sparse matrix, a pandas frame or series and an Arrow table keep their type, and
    their arrays become read-only. A list, a tuple or an iterator gives a `Sequence`, and a mapping gives a
    `Mapping` in the same order. Each access to the `Sequence` or `Mapping` decodes a private copy of one
    item. An iterator is consumed one item at a time, without first being made into a list.

    Raises:
        TypeError: If `data`, or a key of it, is of a kind that cannot be frozen.
        TorchShareError: If an item cannot be pickled, or the memory is full.
    """
    if isinstance(data, FrozenSequence | FrozenMapping):
        return data
    if isinstance(data, numpy.ndarray):
        return arrays.freeze_array(data)
    if arrays.is_made_of_arrays(data):
        return arrays.freeze_object(data)
    if isinstance(data, Mapping):
        return freeze_mapping(data)
    if isinstance(data, Sequence | Iterator) and not isinstance(data, _STRINGS):
        return freeze_items(data)
    raise TypeError(
        "freeze() takes a NumPy array, a SciPy matrix, a pandas frame, an Arrow table, a list, a tuple, an "
        f"iterator or a mapping, not {type(data).__name__}. {_remedy(data)}"
    )


def _remedy(data: object) -> str:
    if isinstance(data, torch.Tensor | torch.nn.Module):
        return "torchshare.share(data) makes it one copy for all processes."
    if isinstance(data, str):
        return "To keep it as one item, use freeze([text]). For its lines, use freeze(text.splitlines())."
    if isinstance(data, _STRINGS):
        return "Use freeze(numpy.frombuffer(data, numpy.uint8))."
    if hasattr(type(data), "to_arrow"):
        return "Use freeze(data.to_arrow())."
    if isinstance(data, Iterable):
        return "To freeze what it yields, use freeze(iter(data))."
    return "Freeze the large lists and arrays inside it, or keep it as one item with freeze([data])."
