"""A hash of a key that is the same in every process, and equal for keys that Python calls equal.

Python's own hash of a number has both properties. Its hash of a string depends on PYTHONHASHSEED, and its
hash of None or of a class depends on an address. Such keys get a different hash here, and so do tuples that
contain them. The hash of a date or a duration may come from a string's, so these are hashed by their fields.
"""

import dataclasses
import datetime
import decimal
import enum
import fractions
import numbers
import pathlib
import types
import uuid
import zlib
from typing import Any

import numpy

# The functions that are known to hash a number by its value alone.
_NUMBER_HASHES = {
    cls.__hash__
    for cls in (int, float, complex, decimal.Decimal, fractions.Fraction, *numpy.sctypeDict.values())
    if issubclass(cls, numbers.Number | numpy.bool_) and cls is not numpy.timedelta64
}
_MICROSECOND = datetime.timedelta(microseconds=1)
_MAY_BE_NAN = (numbers.Number, numpy.datetime64, datetime.datetime)  # pandas.NaT is a datetime.
_NONE = 0x4E6F6E65


class NoStableHash(Exception):
    """The key's class defines equality in a way that this module does not know. `args[0]` is the class."""


class NeverEqual(Exception):
    """The key is or contains a value, such as NaN, that does not equal a copy of itself."""


def stable_hash(key: Any) -> int:
    cls = type(key)
    if cls is int:
        return hash(key)
    if isinstance(key, str) and (cls is str or _compares_natively(cls)):
        return zlib.crc32(str.encode(key, "utf-8", "surrogatepass"))
    if isinstance(key, tuple) and _compares_natively(cls):
        return hash(tuple(map(stable_hash, key)))
    if isinstance(key, bytes | memoryview) and _compares_natively(cls):
        return zlib.crc32(bytes(key))
    if isinstance(key, frozenset) and _compares_natively(cls):
        return hash(frozenset(map(stable_hash, key)))
    if isinstance(key, _MAY_BE_NAN) and key != key:
        raise NeverEqual
    if cls.__hash__ in _NUMBER_HASHES:
        return hash(key)
    return _NONE if key is None else stable_hash(_stand_in(key))


def _compares_natively(cls: type) -> bool:
    """False for a subclass with an `__eq__` of its own, such as a string that ignores case."""
    return not isinstance(cls.__eq__, types.FunctionType)


def _stand_in(key: Any) -> object:
    """Returns a simpler key to hash in place of `key`. Equal keys have equal stand-ins."""
    if isinstance(key, numpy.datetime64):
        return key.astype("datetime64[us]").item()
    if isinstance(key, numpy.timedelta64):
        return key.astype("timedelta64[us]").astype(numpy.int64)
    if isinstance(key, datetime.timedelta):
        return _microseconds(key.days, key.seconds, key.microseconds)
    if isinstance(key, datetime.datetime):
        seconds = (key.hour * 60 + key.minute) * 60 + key.second
        # In one time zone, Python ignores which of two repeated hours is meant.
        offset = (key.replace(fold=0) if key.fold else key).utcoffset() or datetime.timedelta()
        return _microseconds(key.toordinal(), seconds, key.microsecond) - offset // _MICROSECOND
    if isinstance(key, datetime.date):
        return _microseconds(key.toordinal(), 0, 0)
    if isinstance(key, numbers.Rational) and not isinstance(type(key).__hash__, types.FunctionType):
        return fractions.Fraction(int(key.numerator), int(key.denominator))  # such as gmpy2's numbers
    if isinstance(key, pathlib.PurePath):
        return str(key).lower()  # Windows paths ignore case
    if isinstance(key, uuid.UUID):
        return key.int
    if isinstance(key, enum.Enum) and _compares_natively(type(key)):
        return key.name
    if isinstance(key, type):
        return key.__name__
    if dataclasses.is_dataclass(key) and _has_generated_equality(type(key)):
        return tuple(getattr(key, field.name) for field in _compared_fields(type(key)))
    raise NoStableHash(type(key))


def _microseconds(days: int, seconds: int, microseconds: int) -> int:
    return (days * 86_400 + seconds) * 1_000_000 + microseconds


def _has_generated_equality(cls: type) -> bool:
    code = getattr(cls.__eq__, "__code__", None)
    return code is not None and code.co_filename == "<string>"


def _compared_fields(cls: type) -> list[dataclasses.Field[Any]]:
    """Returns the fields that `__eq__` compares, which are those of the class that defines `__eq__`.

    A subclass with `eq=False` may add fields, but the `__eq__` that it inherits ignores them.
    """
    owner = next(base for base in cls.__mro__ if "__eq__" in vars(base))
    return [field for field in dataclasses.fields(owner) if field.compare]
