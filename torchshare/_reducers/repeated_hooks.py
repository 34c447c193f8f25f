"""A hook that is registered again, after it has arrived with its tensor, replaces the one that arrived.

Stock torch drops a tensor's hooks, so programs register them again in a worker, and expect each to run once.
"""

import dis
import functools
import gc
import types
from collections import OrderedDict
from typing import Any

import numpy
import torch
from torch import Tensor

from .._compat.layouts import buffers
from .._pickling import ATOMS
from .._pickling.trailer import ARRIVED
from .hooks import TENSOR_TABLES

_DEPTH = 4  # Hooks that differ only below this many levels of what they hold count as the same.
_ITEMS = "[]"
_FILLING = frozenset({"append", "extend", "insert", "add", "update", "setdefault"})


def count_as_arrived(tensor: Tensor) -> None:
    """Treat the hooks that a forked worker has inherited like those that any other worker is sent."""
    for name in TENSOR_TABLES:
        if table := getattr(tensor, name):
            setattr(table, ARRIVED, set(table))


def replace_arrived(table: OrderedDict[Any, Any], key: Any) -> None:
    """Remove the hook that arrived, if `table[key]`, which has just been registered, is the same."""
    arrived = getattr(table, ARRIVED)
    candidates = [old for old in table if old in arrived and _same(table[old], table[key], _DEPTH, set())]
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


def _same(first: Any, second: Any, depth: int, changed: set[str]) -> bool:
    """Whether a hook that has arrived and a new one have the same code and the same settings.

    A hook that went by value is a new object in the receiver, and so is all that it holds. That is a setting,
    unless the hook's code changes it: then it is a record of the calls, and may differ. `changed` has the
    names of those.
    """
    if first is second:
        return True
    if type(first).__qualname__ != type(second).__qualname__:
        return False
    if type(first) in ATOMS:
        return first == second
    if isinstance(first, Tensor):
        return _same_values(first, second)
    if isinstance(first, numpy.ndarray | numpy.generic):
        return first.shape == second.shape and first.tobytes() == second.tobytes()
    if isinstance(first, types.FunctionType) and _text_of(first.__code__) != _text_of(second.__code__):
        return False
    if isinstance(first, list | dict | set):
        if not second or _ITEMS in changed:  # An empty one has recorded nothing yet.
            return True
        if len(first) != len(second) or (isinstance(first, dict | set) and set(first) != set(second)):
            return False
    changed = changed | _changed_by(second)
    ours, theirs = _held_by(first), _held_by(second)
    names = ours.keys() & theirs.keys() if depth else ()
    return all(_same(ours[name], theirs[name], depth - 1, changed) for name in names if name not in changed)


def _text_of(code: types.CodeType) -> tuple[Any, ...]:
    """What is equal for code that is written out twice."""
    constants = [_text_of(each) if type(each) is types.CodeType else repr(each) for each in code.co_consts]
    return code.co_name, code.co_code, code.co_names, code.co_freevars, constants


def _changed_by(hook: Any) -> set[str]:
    """The variables and attributes that a call assigns, and `_ITEMS` if it changes a container."""
    function = hook if isinstance(hook, types.FunctionType | types.MethodType) else type(hook).__call__
    code = getattr(function, "__code__", None)
    steps = list(dis.get_instructions(code)) if code else []
    changed = {step.argval for step in steps if step.opname in ("STORE_DEREF", "STORE_ATTR")}
    fills = any(step.opname == "STORE_SUBSCR" for step in steps) or (code and _FILLING & set(code.co_names))
    return changed | {_ITEMS} if fills else changed


def _same_values(first: Tensor, second: Tensor) -> bool:
    form = [(each.shape, each.dtype, each.layout, each.device) for each in (first, second)]
    return form[0] == form[1] and all(map(torch.equal, buffers(first.detach()), buffers(second.detach())))


def _held_by(obj: Any) -> dict[Any, Any]:
    if isinstance(obj, dict):
        return obj
    if isinstance(obj, tuple | list):
        return {"length": len(obj), **dict(enumerate(obj))}
    if isinstance(obj, functools.partial):
        return {0: obj.func, 1: obj.args, 2: tuple(sorted(obj.keywords.items()))}
    if isinstance(obj, types.MethodType):
        return {0: obj.__func__, 1: obj.__self__}
    if isinstance(obj, types.BuiltinFunctionType | type | types.ModuleType):
        return {0: obj.__name__, 1: getattr(obj, "__self__", None)}
    if isinstance(obj, types.FunctionType):
        cells = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
        filled = {name: cell.cell_contents for name, cell in cells if gc.get_referents(cell)}
        return filled | {0: obj.__defaults__, 1: tuple((obj.__kwdefaults__ or {}).items())}
    return getattr(obj, "__dict__", {})
