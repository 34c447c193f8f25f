"""What a tensor carries besides its data: its `__dict__`, slots, or a subclass's own state."""

import functools
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from .._pickling import ATOMS, plain, trial
from .._pickling.message import Message
from .._pickling.trailer import Slot, put_off
from . import hooks

REMEDY = "Delete it before sending, make it picklable, or wrap it in torchshare.Local(factory)."


class _WithLate(NamedTuple):
    now: dict[str, Any]
    late: OrderedDict[str, Any]  # These attributes are sent in the message's trailer, as hooks are.


def state_of(tensor: Tensor, message: Message, *, essential: bool) -> Any:
    """Returns the state for `set_state`.

    An attribute that cannot be pickled is left out with a warning, unless the state is `essential`.
    """
    tensor._clear_non_serializable_cached_data()
    if essential or has_own_state(type(tensor)):
        return tensor.__getstate__()
    return message.effect(_what_can_go, tensor, message)


def _what_can_go(tensor: Tensor, message: Message) -> Any:
    """The attributes that can be pickled. Each of the others is left out with a warning."""
    kept = [{n: v for n, v in group.items() if _can_go(tensor, n, v, message)} for group in _groups(tensor)]
    if type(tensor) in (Tensor, Parameter) and message.table is not None:
        # Stock torch drops the attributes of a Tensor or Parameter, so one that fails to load must not fail
        # the message. Any attribute that is not sure to load therefore goes in the trailer.
        late = OrderedDict((name, value) for name, value in kept[0].items() if not plain.is_plain(value))
        if late:
            hooks.note(late, message, functools.partial(_late_entry, type(tensor)))
            return _WithLate({name: value for name, value in kept[0].items() if name not in late}, late)
    return tuple(kept) if any(kept) else None


def _late_entry(cls: type, message: Message, table: OrderedDict[str, Any], name: str) -> Slot:
    return put_off(message, table, name, _describe(cls, name), REMEDY)


def _describe(cls: type, name: str) -> str:
    return f"The attribute {name!r} of a {cls.__name__}"


def optional(tensor: Tensor) -> dict[str, Any]:
    """The attributes that a send would leave out rather than fail."""
    if has_own_state(type(tensor)):
        return {}
    named, slots = _groups(tensor)
    return named | slots


def set_state(tensor: Tensor, state: Any) -> None:
    if type(state) is _WithLate:
        vars(tensor).update(state.now)
        for name, slot in state.late.items():
            slot.then = functools.partial(vars(tensor).__setitem__, name)
    elif type(tensor).__setstate__ is not Tensor.__setstate__:
        tensor.__setstate__(state)
    elif state is not None:
        torch._utils._set_obj_state(tensor, state)


def has_own_state(cls: type[Tensor]) -> bool:
    return cls.__getstate__ is not object.__getstate__ or cls.__setstate__ is not Tensor.__setstate__


def _groups(tensor: Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
    state: Any = tensor.__getstate__()
    named, slots = state if isinstance(state, tuple) else (state, None)
    return dict(named or {}), slots or {}


def _can_go(tensor: Tensor, name: str, value: object, message: Message) -> bool:
    if type(value) in ATOMS:
        return True
    error = trial.failure_of(value, message)
    if error is not None:
        message.leave_out(_describe(type(tensor), name), error, REMEDY)
    return error is None
