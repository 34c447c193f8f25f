"""Checks that the names that a feature needs are there, and remembers why a feature is off."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from .names import NEEDS, Field, Name

_reported: dict[str, str] = {}


def works(feature: str) -> bool:
    return why_not(feature) is None


def why_not(feature: str) -> str | None:
    """Returns the reason why a feature is off, or None if it can be used."""
    return _reported.get(feature) or _first_fault(feature)


def report(feature: str, reason: str | None) -> None:
    """Records why a feature's patches could not be applied. A reason of None clears the record."""
    if reason is None:
        _reported.pop(feature, None)
    else:
        _reported[feature] = reason


def failures() -> dict[str, str]:
    """Returns the reason for each feature that is off. This runs the probes that have not run yet."""
    features = [feature for feature in {**NEEDS, **_reported} if _has_its_libraries(feature)]
    return {feature: reason for feature in features if (reason := why_not(feature))}


def _has_its_libraries(feature: str) -> bool:
    """Whether the feature's libraries are installed. If one is not, the feature is unused, not broken."""
    libraries = {need.module.partition(".")[0] for need in NEEDS.get(feature, ())}
    return all(
        sys.modules[name] if name in sys.modules else importlib.util.find_spec(name) for name in libraries
    )


def find(module: str, attribute: str, default: Any = None) -> Any:
    """Returns an attribute of a module, which may be a dotted path, or `default` if there is none."""
    try:
        return functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return default


@functools.cache
def _first_fault(feature: str) -> str | None:
    return next(filter(None, map(_fault, NEEDS.get(feature, ()))), None)


_ABSENT = object()


@functools.cache
def _fault(need: Name | Field) -> str | None:
    if isinstance(need, Field):
        owner = find(need.module, need.owner)
        methods = _methods(owner) if isinstance(owner, type) else ()
        found = any(need.name in code.co_names or need.name in code.co_consts for code in methods)
        return None if found else f"{need} is missing"
    value = find(need.module, need.attribute, _ABSENT)
    if value is _ABSENT:
        return f"{need} is missing"
    if need.arguments is not None and not _takes(value, need.arguments):
        return f"{need} no longer takes {need.arguments} argument(s)"
    return None


def _methods(cls: type) -> Iterator[CodeType]:
    """The code of the class's methods, as they were before anybody wrapped them."""
    for base in cls.__mro__[:-1]:
        for method in vars(base).values():
            if type(method) is FunctionType and type(stock := inspect.unwrap(method)) is FunctionType:
                yield stock.__code__


def _takes(function: Any, count: int) -> bool:
    """Whether `function` accepts `count` positional arguments. One written in C is assumed to."""
    if not inspect.isfunction(getattr(function, "__func__", function)):
        return callable(function)
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True
