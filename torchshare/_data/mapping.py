"""A frozen mapping: its keys and its values as two frozen sequences, and an index of the keys.

The index is an array of two rows: the keys' hashes in ascending order, and the position of each in the
sequences. A look-up bisects the hashes, and decodes only the keys whose hash is equal.
"""

from __future__ import annotations

import copy
from array import array
from bisect import bisect_left
from collections import ChainMap, UserDict, defaultdict
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy

from .._pickling import Reduced
from .._pickling.by_value import ByValue
from .._pickling.pickler import Inside
from .._reducers.frozen import Memory
from .._system import progress
from .hashing import NeverEqual, NoStableHash, stable_hash
from .items import Frozen
from .sequence import FrozenSequence, Writer

_ENTRY_BYTES = 8


class FrozenMapping(Frozen, Mapping[Any, Any]):
    """A read-only dict in shared memory, from `freeze`. Each access decodes a private copy of the value."""

    def __init__(self, keys: FrozenSequence, values: FrozenSequence, index: Memory, blank: Any) -> None:
        self._keys, self._values, self._index = keys, values, index
        self._blank = blank  # If the original has a default for missing keys, an emptied copy of it.
        rows = index.shared().data[: 2 * len(keys) * _ENTRY_BYTES].cast("q")
        self._hashes, self._positions = rows[: len(keys)], rows[len(keys) :]

    def _find(self, key: object) -> int | None:
        """The position of `key` in the sequences, or None."""
        own_hash = hash(key)  # an unhashable key raises, as it does in a dict
        try:
            wanted = stable_hash(key)
        except NeverEqual:
            return None
        except NoStableHash:
            if own_hash in (object.__hash__(key), id(key)):
                # The key is hashed by its address, as a tensor is, so it cannot equal any stored key.
                return None
            # The object may still equal a key, as a UserString does, so it is compared with each of them.
            matches = (at for at, other in enumerate(self._keys) if hash(other) == own_hash and other == key)
            return next(matches, None)
        hashes = self._hashes
        for entry in range(bisect_left(hashes, wanted), len(hashes)):
            if hashes[entry] != wanted:
                break
            if self._keys[self._positions[entry]] == key:
                return self._positions[entry]
        return None

    def __getitem__(self, key: Any) -> Any:
        position = self._find(key)
        return self._default_for(key) if position is None else self._values[position]

    def _default_for(self, key: Any) -> Any:
        """What the original gives for a missing key. It is not stored."""
        if self._blank is None:
            raise KeyError(key)
        missing = type(self._blank).__missing__
        if missing is defaultdict.__missing__:
            return copy.copy(self._blank)[key]
        return missing(_Original(self), key)

    def get(self, key: Any, default: Any = None) -> Any:
        position = self._find(key)
        return default if position is None else self._values[position]

    def __contains__(self, key: object) -> bool:
        return self._find(key) is not None

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._keys)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def items(self) -> ItemsView[Any, Any]:
        return _Items(self)

    def __repr__(self) -> str:
        return f"<frozen mapping of {len(self):,} items>"

    def __reduce__(self) -> Reduced:
        """Ordinary pickling, as for a file, gives a dict, which loads without torchshare."""
        make = (dict, ()) if self._blank is None else (copy.copy, (self._blank,))
        return *make, None, None, iter(self.items())


class _Original(ChainMap[Any, Any]):
    """The `self` for the original's `__missing__`. It has the attributes and items, and drops writes."""

    def __init__(self, frozen: FrozenMapping) -> None:
        super().__init__({}, frozen)  # type: ignore[arg-type]
        self._blank = frozen._blank
        if isinstance(self._blank, UserDict):
            self.data = self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._blank, name)

    def __len__(self) -> int:
        return sum(map(len, self.maps))


# These two views read the sequences in order. The standard views would look up each key.
class _Values(ValuesView[Any]):
    _mapping: FrozenMapping

    def __iter__(self) -> Iterator[Any]:
        return iter(self._mapping._values)


class _Items(ItemsView[Any, Any]):
    _mapping: FrozenMapping

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self._mapping._keys, self._mapping._values, strict=True)

    def __contains__(self, item: Any) -> bool:
        return item[0] in self._mapping and super().__contains__(item)


def _reduce(frozen: FrozenMapping) -> Reduced:
    blank = None if frozen._blank is None else Inside(frozen._blank, ByValue())  # It may hold a lambda.
    return FrozenMapping, (frozen._keys, frozen._values, frozen._index, blank)


ForkingPickler.register(FrozenMapping, _reduce)


def freeze_mapping(data: Mapping[Any, Any]) -> FrozenMapping:
    hashes, blank = array("q"), _blank_of(data)
    with (
        Writer("the key {!r}") as keys,
        Writer("the value of the key {!r}") as values,
        progress.shown(data.items(), len(data), "freeze") as source,
    ):
        for key, value in source:
            hashes.append(_hash_to_store(key))
            keys.append(key, key)
            values.append(value, key)
        return FrozenMapping(keys.finish(), values.finish(), _index_of(numpy.asarray(hashes)), blank)


def _blank_of(data: Mapping[Any, Any]) -> Any:
    """Returns an emptied copy of `data` if it has a default for missing keys, and else None."""
    if not (isinstance(data, dict | UserDict) and hasattr(type(data), "__missing__")):
        return None
    blank = copy.copy(data)
    blank.clear()
    return blank


def _hash_to_store(key: object) -> int:
    try:
        return stable_hash(key)
    except NoStableHash as error:
        raise TypeError(
            f"freeze() cannot index the key {key!r}, since the hash of {error.args[0].__name__} may differ "
            "between processes. Use strings, numbers or tuples of them as keys."
        ) from None
    except NeverEqual:
        raise TypeError(
            f"freeze() cannot index the key {key!r}, since a NaN or NaT never equals a copy of itself. "
            "Leave the key out, or use None for the missing value."
        ) from None


def _index_of(hashes: numpy.ndarray) -> Memory:
    order = numpy.argsort(hashes)
    index = Memory.allocate(2 * len(hashes) * _ENTRY_BYTES)
    rows = numpy.ndarray((2, len(hashes)), numpy.int64, index.shared())
    rows[0], rows[1] = hashes[order], order
    return index
