"""Hooks of tensors and modules.

Torch keeps hooks in OrderedDicts that their owners and handles refer to. In a message such a dict holds
a slot for each hook, and the hooks follow in a trailer after the message's object. By then every object of
the message is known, so a hook that closes over one of them gets the receiver's. Each hook is a pickle of
its own within the trailer, so one that cannot be loaded takes neither the message nor other hooks with it.
A module's hook that is sure to load needs no trailer. It stays in its place, so a `__setstate__` can use it.
"""

import contextlib
import functools
import operator
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ..._compat.torch_names import DisableTorchFunctionSubclass, RemovableHandle
from ..._config import options
from ..._pickling import message as _message
from ..._pickling.message import Message
from ...errors import TorchShareError, TorchShareWarning
from .. import ATOMS, plain

REMEDY = (
    "Register it in the receiver instead, and mark it with torch.utils.hooks.unserializable_hook; "
    "or wrap what it cannot take along in torchshare.Local(factory)."
)
# The kinds of entry that a table can hold. A Local's factory and a tensor's attributes are not hooks, but
# they travel in the same way.
TENSOR_HOOK, MODULE_HOOK, FACTORY, ATTRIBUTE = "tensor hook", "module hook", "factory", "attribute"
_TENSOR_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
ARRIVED = "_torchshare_arrived"


class Noted(NamedTuple):
    table: OrderedDict[Any, Any]
    owner: str
    kind: str

    @property
    def required(self) -> bool:
        """Whether the message fails if this hook cannot go. Otherwise the hook is left out."""
        return self.kind == FACTORY

    def describe(self, key: Any, hook: Any) -> str:
        if self.kind == ATTRIBUTE:
            return f"The attribute {key!r} of {self.owner}"
        return f"The hook {name_of(hook)} on {self.owner}"


class Slot:
    """Stands in for a hook until the trailer is loaded, so that a `__setstate__` can remove or copy it."""

    hook: Any
    then: Callable[[Any], object] | None = None  # It is called with the hook once that has arrived.
    # The module and name of the hook, if it has them. With these it can be called before the trailer is
    # loaded.
    name: tuple[str, str] | None = None

    def __init__(self, hook: Any) -> None:
        if type(hook) is types.FunctionType and plain.has_name(hook):
            self.name = hook.__module__, hook.__qualname__

    def __reduce_ex__(self, protocol: Any) -> Any:
        if getattr(self, "hook", None) is not None:
            # A `__setstate__` has copied this slot, so it was never replaced by its hook. Pickle the hook
            # itself.
            return operator.getitem, ([self.hook], 0)
        return super().__reduce_ex__(protocol)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "hook"):
            if self.name and (function := plain.lookup(*self.name)):
                return function(*args, **kwargs)
            raise TorchShareError(
                "A hook, or the factory of a Local, was called while its message was still being loaded. "
                "They arrive last: move the call out of __setstate__, to the first use."
            )
        return None if self.hook is None else self.hook(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> "Slot":
        return self


class Pending(NamedTuple):
    """A hook that is still to be pickled."""

    noted: Noted
    key: Any
    hook: Any
    slot: Slot


class Hooks:
    """The hook tables of one message."""

    def __init__(self) -> None:
        self.noted: dict[int, Noted] = {}
        self.pending: list[Pending] = []


def note(table: Any, owner: str, message: Message, kind: str) -> None:
    """Notes that `table` holds hooks. If the pickler comes to it, they are put off until the trailer."""
    if message.table is None or type(table) is not OrderedDict:
        return
    if message.hooks is None:
        message.hooks = Hooks()
    message.table[OrderedDict] = reduce_table
    message.hooks.noted.setdefault(id(table), Noted(table, owner, kind))


def reduce_table(table: OrderedDict[Any, Any]) -> Any:
    message = _message.current()
    hooks = message.hooks
    noted = hooks and hooks.noted.get(id(table))
    if not noted:
        return table.__reduce__()
    items = list(table.items())
    entries = []
    for key, hook in items:
        if noted.kind == MODULE_HOOK and not _is_marked(hook) and plain.is_plain(hook, message.modules or ()):
            entries.append((key, hook))
        elif noted.kind in (FACTORY, ATTRIBUTE) or travels(hook):
            entries.append((key, slot := Slot(hook)))
            hooks.pending.append(Pending(noted, key, hook, slot))
    last_id = max((key for key, _ in items if type(key) is int), default=-1)
    return make_table, (last_id,), None, None, iter(entries)


def make_table(last_id: int) -> OrderedDict[Any, Any]:
    # Move the counter of hook ids past the ids that arrive. Otherwise a hook that is registered in this
    # process could get the id of one that arrived, and replace it.
    RemovableHandle.next_id = max(RemovableHandle.next_id, last_id + 1)
    return OrderedDict()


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
    message = _message.current()
    if options.hooks:
        note(handle.hooks_dict_ref(), "its owner", message, TENSOR_HOOK)
    return handle.__reduce_ex__(message.table.protocol)


def of_tensor(tensor: Tensor, message: Message) -> dict[str, Any] | None:
    if not options.hooks:
        return None
    tables = {name: table for name in _TENSOR_TABLES if (table := getattr(tensor, name))}
    if not tables or not tensor.is_leaf:
        return None
    owner = (
        "a nested tensor" if tensor.is_nested else f"a {type(tensor).__name__} of shape {[*tensor.size()]}"
    )
    if message.table is None:
        if any(travels(hook) for table in tables.values() for hook in table.values()):
            remedy = "Send the tensor through multiprocessing, or register the hook again in the receiver."
            _message.leave_out(f"A hook on {owner}", "this pickler is not ForkingPickler", remedy)
        return None
    for table in tables.values():
        note(table, owner, message, TENSOR_HOOK)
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


def warn_if_arrived(table: Any, hook: Any) -> None:
    """Warns if `hook` has arrived already. Stock torch drops hooks, so workers often register them again."""
    if any(key in table and _same(table[key], hook) for key in getattr(table, ARRIVED, ())):
        warnings.warn(
            f"The hook {name_of(hook)} arrived with this tensor, and will now run twice. Remove this second "
            "registration, or call torchshare.configure(hooks=False) in the sender.",
            TorchShareWarning,
            stacklevel=3,
        )


def _same(first: Any, second: Any) -> bool:
    # A function that went by value is a new object in the receiver, so compare its code.
    codes = [getattr([*_layers(hook)][-1], "__code__", None) or type(hook) for hook in (first, second)]
    return (
        codes[0] == codes[1] and name_of(first) == name_of(second) and _settings(first) == _settings(second)
    )


def _settings(hook: Any) -> list[Any]:
    """Returns the simple values bound in a hook, which tell apart two hooks made by the same function."""
    values = [*hook.args, *hook.keywords.values()] if type(hook) is functools.partial else []
    for cell in getattr(hook, "__closure__", None) or ():
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    return [
        value for value in (*values, *(getattr(hook, "__defaults__", None) or ())) if type(value) in ATOMS
    ]
