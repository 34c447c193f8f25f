"""Frozen arrays, and the matrices, frames and tables that are made of them.

Such an object is pickled without its NumPy arrays and Arrow buffers. Those are copied into one piece of
frozen memory, and the pickle is loaded over read-only views of it. The result is an ordinary object of its
class, and sending it sends those views.
"""

import io
import itertools
import pickle
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import numpy

from .._pickling.message import Message, Rules
from .._pickling.pickler import Pickler, dump
from .._reducers import frozen
from .._system import interrupts, progress
from ..errors import TorchShareError
from . import items

_ALIGNMENT = 64
_PIECE_BYTES = 1 << 22
_CLASSES = {
    "scipy.sparse": ("spmatrix", "sparray"),
    "pandas": ("DataFrame", "Series", "Index"),
    "pyarrow": ("Table", "RecordBatch", "ChunkedArray", "Array"),
}


def is_made_of_arrays(data: object) -> bool:
    """A library that the program has not imported cannot have made `data`, so none is imported here."""
    return any(_is_instance(data, module, name) for module, names in _CLASSES.items() for name in names)


def _is_instance(data: object, module: str, name: str) -> bool:
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def freeze_array(array: numpy.ndarray) -> numpy.ndarray:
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
    return _freeze_parts([array])[0]


def freeze_object(data: Any) -> Any:
    if _is_instance(data, "scipy.sparse", "spmatrix") or _is_instance(data, "scipy.sparse", "sparray"):
        data = _ready_to_read(data)
    file, message = io.BytesIO(), Message(items.ROUTE._replace(remote=False))
    message.rules = rules = _Splitting()
    try:
        dump(data, message, Pickler(file, message), file)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        interrupts.reraise(error)
        raise TorchShareError(f"freeze() cannot pickle this {type(data).__name__}: {error}") from error
    file.seek(0)
    joiner = _Joiner(file)
    joiner.parts = _freeze_parts(rules.parts)
    return joiner.load()


def _ready_to_read(matrix: Any) -> Any:
    """Many of SciPy's methods first sort a matrix's entries in place, which a frozen one would refuse."""
    if matrix.format in ("lil", "dok"):
        raise TypeError(
            f"freeze() cannot share a matrix in {matrix.format.upper()} format, which keeps its entries as "
            "Python objects. Use freeze(matrix.tocsr())."
        )
    if matrix.format in ("csr", "csc", "bsr") and not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _part(place: int) -> Any:
    """A placeholder that the pickle names. `_Joiner` replaces it by a look-up of the frozen part."""
    raise pickle.UnpicklingError("This pickle can be loaded only together with its parts.")


class _Splitting(Rules):
    """The rules that leave out an object's arrays and Arrow buffers, and collect them in `parts`."""

    protocol = pickle.HIGHEST_PROTOCOL

    def __init__(self) -> None:
        self.parts: list[Any] = []

    def override(self, obj: Any) -> Any:
        obj = obj.view(numpy.ndarray) if type(obj) is numpy.memmap else obj
        is_array = type(obj) in frozen.ARRAY_CLASSES and not obj.dtype.hasobject
        if is_array or _is_instance(obj, "pyarrow", "Buffer"):
            self.parts.append(obj)
            return _part, (len(self.parts) - 1,)
        if _is_instance(obj, "pandas.core.arrays.arrow", "ArrowExtensionArray"):
            return frozen.reduce_arrow_column(obj)
        if _is_instance(obj, "pyarrow", "Array") and _is_small_slice(obj):
            return sys.modules["pyarrow"].concat_arrays([obj]).__reduce__()
        return NotImplemented


def _is_small_slice(array: Any) -> bool:
    """A slice of an Arrow array pickles with all of its parent's buffers."""
    size = sum(each.size for each in array.buffers() if each is not None and not _is_frozen(each))
    return size > _ALIGNMENT**2 and size > 2 * array.nbytes


class _Joiner(pickle.Unpickler):
    parts: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        is_placeholder = (module, name) == (__name__, _part.__name__)
        return self.parts.__getitem__ if is_placeholder else super().find_class(module, name)


def _freeze_parts(parts: list[Any]) -> list[Any]:
    """Returns the frozen form of each array or Arrow buffer. One that is frozen already stays as it is."""
    thawed = [part for part in parts if not _is_frozen(part)]
    try:
        copies = iter(_copies_of(thawed) if thawed else ())
    except BaseException as error:
        # A notebook keeps the traceback of a Ctrl-C, and the frames in that traceback would keep the shared
        # memory allocated.
        traceback.clear_frames(error.__traceback__)
        raise
    return [part if _is_frozen(part) else next(copies) for part in parts]


def _is_frozen(part: Any) -> bool:
    return (frozen.memory_of(part) if isinstance(part, numpy.ndarray) else frozen.span_of(part)) is not None


def _copies_of(parts: list[Any]) -> list[Any]:
    sources = [numpy.asarray(p) if isinstance(p, numpy.ndarray) else numpy.frombuffer(p, "u1") for p in parts]
    *offsets, total = itertools.accumulate((s.nbytes + -s.nbytes % _ALIGNMENT for s in sources), initial=0)
    memory = frozen.Memory.allocate(total)
    targets = [
        numpy.ndarray(
            source.shape, source.dtype, memory.shared(), offset, order="F" if source.flags.fnc else "C"
        )
        for source, offset in zip(sources, offsets, strict=True)
    ]
    # The copy is made in pieces, so that the progress shows and Ctrl-C works.
    pieces = [piece for pair in zip(sources, targets, strict=True) for piece in _pieces(*pair)]
    with progress.shown(pieces, len(pieces), "freeze", "pieces") as shown:
        for source, target in shown:
            target[...] = source
    return [
        frozen.make_view(memory, type(part), part.shape, part.dtype, offset, target.strides)
        if isinstance(part, numpy.ndarray)
        else frozen.make_arrow_buffer(memory, offset, part.size)
        for part, target, offset in zip(parts, targets, offsets, strict=True)
    ]


def _pieces(source: numpy.ndarray, target: numpy.ndarray) -> Iterator[tuple[numpy.ndarray, numpy.ndarray]]:
    source, target = (source.T, target.T) if source.flags.fnc else numpy.atleast_1d(source, target)
    step = max(1, len(source) * _PIECE_BYTES // max(1, source.nbytes))
    for start in range(0, len(source), step):
        yield source[start : start + step], target[start : start + step]
