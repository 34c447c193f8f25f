"""A frozen list: the pickles of its items, packed into chunks of shared memory.

A chunk of n items starts with n + 1 offsets of 8 bytes, and the pickles follow. Each chunk is allocated once
its items are known, so nothing is copied again as the list grows.
"""

from __future__ import annotations

import io
import itertools
import operator
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy

from .._diagnose import add_path
from .._pickling import Reduced
from .._pickling.by_value import ByValue
from .._pickling.message import Message, current
from .._pickling.pickler import Inside
from .._reducers.frozen import Memory
from .._system import interrupts, progress
from ..errors import TorchShareError
from . import items

_OFFSET_BYTES = 8
_SMALLEST_CHUNK = 256 << 10
# A chunk's size is this fraction of the size of all earlier chunks together. A chunk's items are first
# gathered in private memory, so a small fraction keeps the peak memory low. Letting the chunks grow keeps
# their number small.
_GROWTH = 1 / 8


class Chunk(NamedTuple):
    memory: Memory
    length: int  # in items


class FrozenSequence(items.Frozen, Sequence[Any]):
    """A read-only list in shared memory, from `freeze`. Each access decodes a private copy of the item."""

    def __init__(self, chunks: list[Chunk], definitions: items.Definitions, positions: range) -> None:
        self._chunks, self._definitions = chunks, definitions
        self._positions = positions  # A slice shares all the chunks, and this says which items are its own.
        self._decode = items.decoder(definitions)
        self._firsts = [0, *itertools.accumulate(chunk.length for chunk in chunks)]
        self._views = [_views_of(chunk, first) for chunk, first in zip(chunks, self._firsts, strict=False)]

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        try:
            position = self._positions[index]
        except IndexError:
            raise IndexError(f"index {index} is out of range for {len(self)} frozen items") from None
        except TypeError:
            raise TypeError(f"frozen items take an integer or a slice, not {type(index).__name__}") from None
        if type(position) is range:
            return FrozenSequence(self._chunks, self._definitions, position)
        first, offsets, pickles = self._views[bisect_right(self._firsts, position) - 1]
        position -= first
        return self._decode(pickles[offsets[position] : offsets[position + 1]])

    def __iter__(self) -> Iterator[Any]:
        # This is a generator, not map(). If loading an item raised StopIteration, map() would silently end
        # the iteration.
        return (self[index] for index in range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FrozenSequence | list | tuple):
            return NotImplemented
        return self is other or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __repr__(self) -> str:
        return f"<frozen sequence of {len(self):,} items>"

    def __reduce__(self) -> Reduced:
        """Ordinary pickling, as for a file, gives a plain list, which loads without torchshare."""
        return list, (), None, iter(self)


def _views_of(chunk: Chunk, first: int) -> tuple[int, memoryview, memoryview]:
    whole, split = chunk.memory.shared().data, (chunk.length + 1) * _OFFSET_BYTES
    return first, whole[:split].cast("Q"), whole[split:]


def _reduce(frozen: FrozenSequence) -> Reduced:
    definitions: Any = frozen._definitions
    if not all(map(current().rules.sends_by_value, definitions.values())):
        # They may have come from another script than the one that the receiver has run.
        definitions = Inside(definitions, ByValue())
    return FrozenSequence, (frozen._chunks, definitions, frozen._positions)


ForkingPickler.register(FrozenSequence, _reduce)


class Writer:
    """Makes a frozen sequence item by item. As a context manager, it frees its memory on a failure."""

    def __init__(self, label: str) -> None:
        self._label = label  # how an error names an item, with {!r} for its index or key
        self._chunks: list[Chunk] = []
        self._written = 0
        self._limit = _SMALLEST_CHUNK
        self._pickles = io.BytesIO()
        self._offsets = array("Q", [0])
        self._encoder = items.Encoder(self._pickles)

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *_: object) -> None:
        # Drop the chunks: the traceback of a failure refers to this writer, and may be kept for a long time.
        self._chunks = []

    def append(self, item: object, place: object) -> None:
        try:
            self._encoder.encode(item)
        except MemoryError:
            raise
        except Exception as error:
            interrupts.reraise(error)
            add_path(error, item, Message(items.ROUTE), f"data[{place!r}]")
            what = self._label.format(place)
            raise TorchShareError(
                f"freeze() cannot pickle {what}: {type(error).__name__}: {error}"
            ) from error
        end = self._pickles.tell()
        self._offsets.append(end)
        if end >= self._limit:
            self.flush()

    def flush(self) -> None:
        """Move the items that have gathered into a chunk."""
        length, size = len(self._offsets) - 1, self._offsets[-1]
        if length == 0:
            return
        split = (length + 1) * _OFFSET_BYTES
        memory = Memory.allocate(split + size)
        target = memory.shared()
        target[:split] = numpy.frombuffer(self._offsets, numpy.uint8)
        self._pickles.seek(0)
        self._pickles.readinto(target[split:].data)
        self._pickles.seek(0)
        self._pickles.truncate()
        del self._offsets[1:]
        self._chunks.append(Chunk(memory, length))
        self._written += size
        self._limit = max(_SMALLEST_CHUNK, int(self._written * _GROWTH))

    def finish(self) -> FrozenSequence:
        self.flush()
        length = sum(chunk.length for chunk in self._chunks)
        return FrozenSequence(self._chunks, self._encoder.definitions, range(length))


def freeze_items(data: Iterable[Any]) -> FrozenSequence:
    with Writer("item {!r}") as writer, progress.shown(data, operator.length_hint(data), "freeze") as source:
        for index, item in enumerate(source):
            writer.append(item, index)
        return writer.finish()
