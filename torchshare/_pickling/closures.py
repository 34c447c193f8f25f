"""What a function that goes by value may hold: cells, bound methods, weak references and caches."""

import functools
import gc
import types
import weakref
from typing import Any

import cloudpickle

from . import Reduced, Reducer
from .message import current

CachedFunction: Any = type(functools.cache(len))


def reduce_method(method: Any) -> Reduced:
    """Reduce a bound method to its owner and its name, or else to its owner and its function.

    The name does not lead back to the same function if the method is private, comes from super(), or was
    patched in.
    """
    owner, name = method.__self__, getattr(method.__func__, "__name__", "")
    if getattr(owner, name, None) == method and name not in getattr(owner, "__dict__", ()):
        return getattr, (owner, name)
    return make_method, (method.__func__, owner)


def make_method(function: Any, owner: object) -> types.MethodType:
    return types.MethodType(function, owner)


def reduce_weak_reference(reference: weakref.ref[Any]) -> Reduced:
    # The target must be in the message. Otherwise nothing would own it in the receiver, and the reference
    # would be dead at once.
    if id(reference()) not in current().known or reference.__callback__ is not None:
        raise TypeError("cannot pickle a weak reference to an object that is not in the message")
    return weakref.ref, (reference(),)


def reduce_cell(cell: types.CellType) -> Reduced:
    # The content is set as state, after the cell is made. That way closures that share a variable still share
    # it in the receiver, and a closure can refer to itself.
    try:
        return make_cell, (), (cell.cell_contents,), None, None, fill_cell
    except ValueError:
        return make_cell, ()


def make_cell() -> types.CellType:
    return types.CellType()


def fill_cell(cell: types.CellType, state: tuple[Any]) -> None:
    cell.cell_contents = state[0]


def reduce_cached_function(function: Any) -> Reduced:
    """Reduce what `functools.lru_cache` returns. It arrives with an empty cache."""
    state = {name: value for name, value in vars(function).items() if name != "cache_parameters"}
    return make_cached_function, (function.__wrapped__, function.cache_parameters()), state


def make_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def calls_cached_by(function: Any) -> list[tuple[tuple[Any, ...], dict[str, Any], Any]]:
    """The arguments and the result of each call in the cache of a function from `functools.lru_cache`."""
    held, typed = gc.get_referents(function), function.cache_parameters()["typed"]
    size = function.cache_info().currsize
    tables = [
        each for each in held if type(each) is dict and each is not vars(function) and len(each) == size
    ]
    calls = []
    for key in list(tables[-1]) if tables else ():
        # A key has the positional arguments, a mark, the keywords and their values, and then any types.
        parts = key if type(key) is tuple else (key,)
        marks = [at for at, part in enumerate(parts) if type(part) is object and id(part) in map(id, held)]
        args = parts[: marks[0] if marks else len(parts) // (1 + typed)]
        count = (len(parts) - 1 - len(args) * (1 + typed)) // (2 + typed) if marks else 0
        pairs = parts[len(args) + 1 :][: 2 * count]
        kwargs = dict(zip(pairs[::2], pairs[1::2], strict=True))
        calls.append((args, kwargs, function(*args, **kwargs)))
    return calls


def reduce_with_cache(function: Any, calls: list[Any]) -> Reduced:
    """A cached function often holds the program's one instance of something, so it keeps its results."""
    results: list[Any] = []
    arguments = function.__wrapped__, function.cache_parameters(), results
    return _make_cached, arguments, (calls, results), None, None, _fill_cache


def _make_cached(inner: Any, parameters: dict[str, Any], results: list[Any]) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return results.pop() if results else inner(*args, **kwargs)

    return functools.update_wrapper(functools.lru_cache(**parameters)(call), inner)


def _fill_cache(function: Any, state: tuple[list[Any], list[Any]]) -> None:
    calls, results = state
    for args, kwargs, result in calls:
        results.append(result)
        function(*args, **kwargs)
        results.clear()


def reduce_cached_property(descriptor: "functools.cached_property[Any]") -> Reduced:
    # On Python 3.11 the descriptor has a lock, which the constructor makes anew.
    state = {name: value for name, value in vars(descriptor).items() if name != "lock"}
    return functools.cached_property, (descriptor.func,), state


# Cloudpickle's own reducers are the first map of its table. It would send an open file as a copy of its
# content, so its reducers for files are left out.
REDUCERS: dict[type, Reducer] = {
    **{
        cls: each
        for cls, each in cloudpickle.Pickler.dispatch_table.maps[0].items()
        if cls.__module__ != "_io"
    },
    types.CellType: reduce_cell,
    types.MethodType: reduce_method,
    functools.cached_property: reduce_cached_property,
    weakref.ref: reduce_weak_reference,
}
