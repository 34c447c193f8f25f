"""Hooks of tensors and modules.

Torch keeps hooks in OrderedDicts that their owners and handles refer to. The reducer of an owner notes its
tables of hooks, and when the pickler comes to such a table, its hooks are put off until the trailer.
A module's hook that is sure to load needs no trailer. It stays in its place, so a `__setstate__` can use it.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from .._compat.torch_names import DisableTorchFunctionSubclass, RemovableHandle
from .._config import options
from .._pickling import plain
from .._pickling.message import Message, current
from .._pickling.trailer import ARRIVED, Slot, put_off

_REMEDY = (
    "Register it in the receiver instead, and mark it with torch.utils.hooks.unserializable_hook; "
    "or wrap what it cannot take along in torchshare.Local(factory)."
)
TENSOR_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")

# Takes a message, a table and a key. Returns what to pickle for that entry, or None if it stays behind.
Entry = Callable[[Message, OrderedDict[Any, Any], Any], Any]


def note(table: Any, message: Message, entry: Entry) -> None:
    """Have `entry` say what is sent for each entry of `table`, if the pickler comes to that."""
    if message.table is None or type(table) is not OrderedDict:
        return
    if message.hook_tables is None:
        message.hook_tables = {}
        message.table[OrderedDict] = reduce_table
    message.hook_tables.setdefault(id(table), (table, entry))


def reduce_table(table: OrderedDict[Any, Any]) -> Any:
    message = current()
    _, entry = (message.hook_tables or {}).get(id(table), (None, None))
    if entry is None:
        # This is what `table.__reduce__()` gives, which would swallow a signal handler's exception.
        return OrderedDict, (), vars(table) or None, None, iter(table.items())
    keys = list(table)
    entries = [(key, sent) for key in keys if (sent := entry(message, table, key)) is not None]
    last_id = max((key for key in keys if type(key) is int), default=-1)
    return make_table, (last_id,), None, None, iter(entries)


def make_table(last_id: int) -> OrderedDict[Any, Any]:
    # Move the counter of hook ids past the ids that arrive. Otherwise a hook that is registered in this
    # process could get the id of one that arrived, and replace it.
    RemovableHandle.next_id = max(RemovableHandle.next_id, last_id + 1)
    return OrderedDict()


def hook_entry(owner: str, message: Message, table: OrderedDict[Any, Any], key: Any) -> Slot | None:
    if not travels(table[key]):
        return None
    return put_off(message, table, key, f"The hook {name_of(table[key])} on {owner}", _REMEDY)


def module_hook_entry(owner: str, message: Message, table: OrderedDict[Any, Any], key: Any) -> Any:
    if not _is_marked(hook := table[key]) and plain.is_plain(hook, message.modules or ()):
        return hook
    return hook_entry(owner, message, table, key)


def travels(hook: Any) -> bool:
    owners = (getattr(layer, "__module__", None) or "" for layer in _layers(hook))
    return not _is_marked(hook) and not any(owner.startswith("torch.distributed.") for owner in owners)


def _is_marked(hook: Any) -> bool:
    return any(hasattr(layer, "__torch_unserializable__") for layer in _layers(hook))


def _layers(hook: Any) -> Iterator[Any]:
    yield hook
    while isinstance(hook, functools.partial | Slot):
        hook = hook.func if isinstance(hook, functools.partial) else getattr(hook, "hook", None)
        yield hook


def name_of(hook: Any) -> str:
    *_, function = _layers(hook)
    return getattr(function, "__qualname__", type(function).__qualname__)


def reduce_handle(handle: RemovableHandle) -> Any:
    """Notes the handle's table as a table of hooks.

    A handle may come before its owner in a message, and both must still arrive with the same table.
    """
    message = current()
    if options.hooks:
        note(handle.hooks_dict_ref(), message, functools.partial(hook_entry, "its owner"))
    return handle.__reduce_ex__(message.protocol)


def of_tensor(tensor: Tensor, message: Message) -> dict[str, Any] | None:
    if not options.hooks:
        return None
    tables = {name: table for name in TENSOR_TABLES if (table := getattr(tensor, name))}
    if not tables or not tensor.is_leaf:
        return None
    owner = (
        "a nested tensor" if tensor.is_nested else f"a {type(tensor).__name__} of shape {[*tensor.size()]}"
    )
    if message.table is None:
        if any(travels(hook) for table in tables.values() for hook in table.values()):
            remedy = "Send the tensor through multiprocessing, or register the hook again in the receiver."
            message.leave_out(f"A hook on {owner}", "this pickler is not ForkingPickler", remedy)
        return None
    for table in tables.values():
        note(table, message, functools.partial(hook_entry, owner))
    return tables


def added_to(reduced: Any, tensor: Tensor, message: Message) -> Any:
    """Adds the tensor's hooks to `reduced`, the result of a subclass's own `__reduce_ex__`."""
    with DisableTorchFunctionSubclass():
        tables = of_tensor(tensor, message)
    return with_tables(reduced, tables, _set_on_subclass)


def _set_on_subclass(tensor: Tensor, tables: dict[str, Any]) -> None:
    with DisableTorchFunctionSubclass():
        set_on_tensor(tensor, tables)


def with_tables(reduced: Any, tables: dict[str, Any] | None, fill: Callable[[Any, Any], None]) -> Any:
    """Extends an object's reduce value, so that loading calls `fill(obj, tables)` after setting its state."""
    if not tables or isinstance(reduced, str):
        return reduced
    make, arguments, state, items, entries, setter = (*reduced, None, None, None, None)[:6]
    return make, arguments, (state, setter, tables, fill), items, entries, set_with_tables


def set_with_tables(obj: Any, state: tuple[Any, Any, Any, Any]) -> None:
    own, setter, tables, fill = state
    if own is not None:
        (setter or type(obj).__setstate__)(obj, own)
    fill(obj, tables)


def set_on_tensor(tensor: Tensor, tables: dict[str, Any] | None) -> None:
    for name, table in (tables or {}).items():
        setattr(table, ARRIVED, set())
        setattr(tensor, name, table)
