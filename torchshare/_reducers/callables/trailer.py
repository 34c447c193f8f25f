"""The trailer of a message: the hooks that hooks.py has put off, each a pickle of its own."""

import io
import pickle
from collections import OrderedDict
from typing import Any, NamedTuple

from ..._pickling import message as _message
from ..._pickling.message import Message
from ...errors import TorchShareError
from .. import Reduced, devices
from . import salvage
from .hooks import ARRIVED, REMEDY, Slot, reduce_table


def _trailer(message: Message, known: dict[int, Any]) -> "Trailer":
    """Pickle the message's pending hooks. `known` has the objects that the message holds already, by id."""
    from ..rehearsal import Sink
    from .code import ValuePickler

    buffer = io.BytesIO()
    pickler = ValuePickler(buffer, pickle.DEFAULT_PROTOCOL, known)
    outer_table, message.table = message.table, pickler.dispatch_table
    message.table[OrderedDict] = reduce_table
    pieces, trial = [], None
    try:
        for noted, key, hook, slot in message.hooks.pending:
            # The list grows during this loop if a hook holds a tensor that has hooks of its own.
            what = noted.describe(key, hook)
            # The trial pickler remembers what it has pickled, so an object that many hooks share is tried
            # once. After a failure it also remembers objects that it did not finish, so it is replaced.
            trial = trial or ValuePickler(Sink(), pickle.DEFAULT_PROTOCOL, known)
            with devices.trying_exports():
                error = None if noted.required else trial.rehearse(hook)
            if error is not None:
                trial = None
                _message.leave_out(what, error, REMEDY)
            pickler.dump((noted.table, key, slot))
            pickler.dump(hook if error is None else None)
            pieces.append(None if noted.required else what)
    finally:
        message.table = outer_table
        message.hooks.pending = []
    return Trailer(buffer.getvalue(), pieces, pickler.borrowed)


class Trailer(NamedTuple):
    data: bytes  # There are two pickles for each hook: where it belongs, and the hook itself.
    pieces: list[str | None]  # A description of each hook for warnings, or None if it is required.
    borrowed: list[Any]  # The objects of the message that the hooks refer to.

    def __reduce__(self) -> Reduced:
        return load_trailer, tuple(self)


def load_trailer(data: bytes, pieces: list[str | None], borrowed: list[Any]) -> None:
    loader = salvage.Loader(data, borrowed)
    loaded = [(what, loader.load(), loader.load()) for what in pieces]
    for what, place, hook in loaded:
        if (error := loader.failure_in([hook])) is not None:
            if what is None:
                raise error
            has_remedy = isinstance(error, TorchShareError)
            _message.leave_out(
                what, error, "" if has_remedy else "Make what it needs importable in the receiver."
            )
            hook = None
        if loader.failure_in([place]) is None:
            _fill(*place, hook=hook)


def _fill(table: OrderedDict[Any, Any], key: Any, slot: Slot, *, hook: Any) -> None:
    slot.hook = hook
    if slot.then is not None and hook is not None:
        slot.then(hook)
    if table.get(key) is not slot:
        return
    if hook is None:
        del table[key]
    else:
        table[key] = hook
        getattr(table, ARRIVED, set()).add(key)


def append_trailer(pickler: pickle.Pickler, buffer: io.BytesIO, message: Message) -> None:
    """Continue the pickle that `pickler` has just written with the trailer, as one pickle."""
    # Each STOP is overwritten, not removed, so that the length recorded for its frame stays right. The first
    # becomes NONE. The two POPs then drop the trailer's result and that None, and leave the message's object.
    known = {identity: obj for identity, (_, obj) in pickler.memo.copy().items()}
    follower = _trailer(message, known)
    _replace_stop(buffer, pickle.NONE)
    pickle.Pickler.dump(pickler, follower)
    _replace_stop(buffer, pickle.POP + pickle.POP + pickle.STOP)


def _replace_stop(buffer: io.BytesIO, opcodes: bytes) -> None:
    buffer.seek(-1, io.SEEK_END)
    buffer.write(opcodes)
