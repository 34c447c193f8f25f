"""A hook that is registered again, after it has arrived with its tensor, replaces the one that arrived.

Stock torch drops a tensor's hooks, so programs register them again in a worker, and expect each to run once.
"""

import functools
import gc
import types
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from .._compat.layouts import buffers
from .._pickling import ATOMS
from .._pickling.trailer import ARRIVED
from .hooks import TENSOR_TABLES

_DEPTH = 4  # Hooks that differ only below this many levels of what they hold count as the same.


def count_as_arrived(tensor: Tensor) -> None:
    """Treat the hooks that a forked worker has inherited like those that any other worker is sent."""
    for name in TENSOR_TABLES:
        if table := getattr(tensor, name):
            setattr(table, ARRIVED, set(table))


def replace_arrived(table: OrderedDict[Any, Any], key: Any) -> None:
    """Remove the hook that arrived, if `table[key]`, which has just been registered, is the same."""
    arrived = getattr(table, ARRIVED)
    candidates = [old for old in table if old in arrived and _same(table[old], table[key], _DEPTH)]
    if not candidates:
        return
    old = next((old for old in candidates if table[old] == table[key]), candidates[0])
    keys = list(table)
    later = keys[keys.index(old) + 1 : -1]
    del table[old]
    arrived.remove(old)
    # The new hook takes the old one's place, unless that would put it before one that was registered here.
    if arrived.issuperset(later):
        for each in later:
            table[each] = table.pop(each)  # Autograd does not see the order that move_to_end() gives.


def _same(first: Any, second: Any, depth: int) -> bool:
    """Whether two hooks have the same code and the same settings.

    A hook that went by value is a new object in the receiver, and so is all that it holds. Numbers, strings
    and tensors are its settings. A list, dict or set is taken for a record of its calls, which may differ.
    """
    if first is second:
        return True
    if type(first).__qualname__ != type(second).__qualname__:
        return False
    if type(first) in ATOMS:
        return first == second
    if isinstance(first, Tensor):
        return _same_values(first, second)
    if isinstance(first, types.FunctionType) and (first.__code__, first.__qualname__) != (
        second.__code__,
        second.__qualname__,
    ):
        return False
    ours, theirs = _held_by(first), _held_by(second)
    return depth == 0 or all(
        _same(ours[name], theirs[name], depth - 1) for name in ours.keys() & theirs.keys()
    )


def _same_values(first: Tensor, second: Tensor) -> bool:
    form = [(each.shape, each.dtype, each.layout, each.device) for each in (first, second)]
    return form[0] == form[1] and all(map(torch.equal, buffers(first.detach()), buffers(second.detach())))


def _held_by(obj: Any) -> dict[Any, Any]:
    if isinstance(obj, tuple):
        return {"length": len(obj), **dict(enumerate(obj))}
    if isinstance(obj, functools.partial):
        return {0: obj.func, 1: obj.args, 2: tuple(sorted(obj.keywords.items()))}
    if isinstance(obj, types.MethodType):
        return {0: obj.__func__, 1: obj.__self__}
    if isinstance(obj, types.BuiltinFunctionType | type | types.ModuleType):
        return {0: obj.__name__, 1: getattr(obj, "__self__", None)}
    if isinstance(obj, types.FunctionType):
        cells = dict(enumerate(obj.__closure__ or ()))
        filled = {place: cell.cell_contents for place, cell in cells.items() if gc.get_referents(cell)}
        return filled | {"defaults": obj.__defaults__, "keywords": tuple((obj.__kwdefaults__ or {}).items())}
    return getattr(obj, "__dict__", {})
