"""Finds the tensors in a message that a queue or a pool will pickle on another thread.

The sending thread moves their storages at once. If the other thread did, it could swap memory that the
sending thread is computing with. The scan is bounded and runs no user code. It opens only lists, tuples and
dicts, and the attributes of modules and other objects that pickle in the default way. So it finds nothing
that will not be sent.
"""

import abc
import collections
import copyreg
import sys
import threading
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
from torch import Tensor, UntypedStorage
from torch.nn import Module, RNNBase

from .._heap import family
from .._pickling.kinds import reducer_of_kind, registered
from .._reducers import live, module, storage, tensor
from .._reducers.local import Local
from .._system import interrupts
from .._system.extension import native
from ..errors import TorchShareError

SKIP, REPORT, OPEN_ITEMS, OPEN_ATTRIBUTES, MEASURE, NAMED = range(6)
PLAIN = 8  # It is added to the action of a class whose pickling runs no code of the program.
BUDGET = 1 << 17  # The most objects that one scan looks at.

# What a scan has reached through lists, tuples and dicts alone, and what it has reached through an attribute.
Found = tuple[Sequence[Any], Sequence[Any]]

_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")
# These pickle all of their items or attributes.
_TRANSPARENT = (object, tuple, list, dict, collections.OrderedDict, collections.defaultdict, Module, RNNBase)
_NUMBER_DTYPES = [
    numpy.dtype(code) for code in "?" + numpy.typecodes["AllInteger"] + numpy.typecodes["AllFloat"]
]
_NUMPY_NUMBERS = {dtype.type for dtype in _NUMBER_DTYPES}
# The classes of what NumPy puts into the pickle of an array or a number: its own functions, and the dtype.
# Each comes with the reducer that NumPy has registered for it, or with None.
ARRAY_PARTS: dict[type, Any] = dict.fromkeys([types.BuiltinFunctionType, *map(type, _NUMBER_DTYPES)])
ARRAY_PARTS[type(numpy.dtype)] = copyreg.dispatch_table.get(type(numpy.dtype))
_HEAP_TYPE = 1 << 9
_MAX_CLASSES = 1024


class _Actions(dict[Any, int]):
    """The action for each class. For the name of a module: whether what it defines can be named at once."""

    def __missing__(self, key: Any) -> int:
        is_class = isinstance(key, type)
        action = _action_for(key) if is_class else SKIP
        if not _is_imported(key.__module__ if is_class else key):
            return action  # It is not remembered, since the import will end.
        if len(self) >= _MAX_CLASSES:  # classes made at run time must be able to die
            self.clear()
        self[key] = action = action | PLAIN * (not is_class or _is_plain(key, action))
        return action


def _is_imported(name: Any) -> bool:
    """Pickle imports the module of whatever it names, and would wait for a thread that is importing it."""
    found = sys.modules.get(name) if type(name) is str else None
    if found is None or getattr(getattr(found, "__spec__", None), "_initializing", False):
        return False
    return "." not in name or _is_imported(name.rpartition(".")[0])


def _action_for(cls: type) -> int:
    if issubclass(cls, Tensor | UntypedStorage | threading.local):
        return REPORT
    if cls is numpy.ndarray:
        return MEASURE
    if cls in (types.FunctionType, type):
        return NAMED
    if cls in registered or cls in copyreg.dispatch_table or issubclass(cls, type | types.ModuleType | Local):
        return SKIP
    if any(_pickles_its_own_way(base) for base in cls.__mro__):
        return SKIP
    if issubclass(cls, tuple | list | dict):
        return OPEN_ITEMS
    return OPEN_ATTRIBUTES if cls.__flags__ & _HEAP_TYPE and cls.__dictoffset__ else SKIP


def _pickles_its_own_way(cls: type) -> bool:
    if cls in _TRANSPARENT or module.is_parametrized(cls):
        return False
    methods = vars(cls).keys() & _PICKLING
    return bool(methods - {"__getnewargs__"} if "_fields" in vars(cls) else methods)


def _is_plain(cls: Any, action: int) -> bool:
    if cls in (Tensor, collections.OrderedDict) or action in (MEASURE, NAMED) or cls in _NUMPY_NUMBERS:
        return True
    return (
        (action == OPEN_ATTRIBUTES or (action == OPEN_ITEMS and issubclass(cls, tuple)))
        and type(cls) in (type, abc.ABCMeta)
        and cls.__getattribute__ in (object.__getattribute__, tuple.__getattribute__)
        and not hasattr(cls, "__getattr__")
        and not any(vars(base).get("__slots__") for base in cls.__mro__)
        and reducer_of_kind(cls) is None
    )


def scan_in_python(root: object, actions: Mapping[type, int], budget: int) -> Found:
    """Does what csrc/python/scan.cpp does, for when the extension is missing."""
    found: tuple[list[Any], list[Any]] = [], []
    opened: list[tuple[Any, bool]] = [((root,), False)]
    seen: dict[int, object] = {}
    for items, indirect in opened:
        for item in items:
            budget -= 1
            if budget < 0:
                break
            action = actions[type(item)] & ~PLAIN
            if action == REPORT:
                found[indirect].append(item)
            elif action in (OPEN_ITEMS, OPEN_ATTRIBUTES) and id(item) not in seen:
                seen[id(item)] = item
                behind = action == OPEN_ATTRIBUTES
                content = object.__getattribute__(item, "__dict__") if behind else item
                opened.append((_items(content, budget), indirect or behind))
    return found


def _items(container: Any, most: int) -> Sequence[Any]:
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)] if dict.__len__(container) < most else ()
    base: Any = list if isinstance(container, list) else tuple
    return base.__getitem__(container, slice(most))


actions = _Actions()
scan = scan_in_python if native is None else native.scan


def prepare(found: Found, carrier: Any, *, refuse: bool, waits: bool) -> Any:
    """Moves the storages that a scan has found, and returns what to pickle in the place of `carrier`.

    That is `carrier` itself, or a wrapper with this thread's values of any `threading.local` that was found.

    With `refuse`, a tensor in lists, tuples and dicts that cannot be sent raises. All other failures are
    left for the pickling to meet again. A message that `waits` behind others is moved only into the heap:
    torch's transport would spend a descriptor on each storage of the whole backlog.
    """
    heap = family.home()
    move = not waits or heap is not None
    thread_locals = []
    for group, may_raise in (found[0], refuse), (found[1], False):
        for item in group:
            try:
                if isinstance(item, Tensor):
                    ours = tensor.is_ours(type(item))
                    if ours and (heap is None or not native.share_if_plain(heap, item)):
                        tensor.share_ahead(item, may_raise, move)
                elif isinstance(item, threading.local):
                    thread_locals.append(item)
                elif move and item.device.type == "cpu" and not storage.goes_elsewhere():
                    storage.make_shared(item)
            except RuntimeError as error:  # Any other than ours is a failure of torch's transport.
                interrupts.reraise(error)
                if may_raise and isinstance(error, TorchShareError):
                    raise
    return live.WithThreadValues(carrier, thread_locals) if thread_locals else carrier
