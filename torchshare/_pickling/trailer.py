"""The trailer of a message, for hooks and other parts that must not take the message with them if they fail.

Such a part is an entry of an OrderedDict. In the message, a slot stands in its place. The parts follow the
message's object, each as a pickle of its own, and with their code by value. By then every object of the
message is known, so a hook that closes over one of them gets the receiver's.

These pickles are the pieces of the trailer. A piece may refer to an object of the message or of an earlier
piece. What several parts have in common gets a piece before all of them, so that none depends on another.
"""

import io
import operator
import pickle
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from .._heap import family
from .._system import imports, interrupts
from ..errors import TorchShareError
from . import Reduced
from .message import Message, Rules, leave_out
from .namespaces import MAIN, has_name, lookup
from .pickler import Pickler, dump
from .trial import Trial

ARRIVED = "_torchshare_arrived"  # If a table has this attribute, the keys of what arrives are added to it.

# A reference names an object by the number of its piece, times this, plus its place in that piece's memo. The
# message is piece 0, and its places are those in the list of borrowed objects.
_PLACES = 1 << 32


class Slot:
    """Stands in for a part until the trailer is loaded, so that a `__setstate__` can remove or copy it."""

    hook: Any
    then: Callable[[Any], object] | None = None  # It is called with the part once that has arrived.
    # The module and name of a function, if it has them. With these it can be called before the trailer is
    # loaded.
    name: tuple[str, str] | None = None

    def __init__(self, hook: Any) -> None:
        if type(hook) is types.FunctionType and has_name(hook):
            self.name = hook.__module__, hook.__qualname__

    def __reduce_ex__(self, protocol: Any) -> Any:
        if getattr(self, "hook", None) is not None:
            # A `__setstate__` has copied this slot, so it was never replaced by its hook. Pickle the hook
            # itself.
            return operator.getitem, ([self.hook], 0)
        return super().__reduce_ex__(protocol)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "hook"):
            if self.name and (function := lookup(*self.name)):
                return function(*args, **kwargs)
            raise TorchShareError(
                "A hook, or the factory of a Local, was called while its message was still being loaded. "
                "They arrive last: move the call out of __setstate__, to the first use."
            )
        return None if self.hook is None else self.hook(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> "Slot":
        return self


class Part(NamedTuple):
    table: OrderedDict[Any, Any]
    key: Any
    value: Any
    slot: Slot
    what: str | None  # How a warning names it. With None it cannot be left out, and fails the message.
    remedy: str


def put_off(message: Message, table: OrderedDict[Any, Any], key: Any, what: str | None, remedy: str) -> Slot:
    """Send `table[key]` in the message's trailer. Returns what to pickle in its place."""
    if message.trailer is None:
        message.trailer = Trailer()
    part = Part(table, key, table[key], Slot(table[key]), what, remedy)
    message.trailer.parts.append(part)
    return part.slot


class Trailer:
    def __init__(self) -> None:
        self.parts: list[Part] = []  # those that are still to be pickled
        self._known: dict[int, Any] = {}
        self._references: dict[int, int] = {}  # by the id of the object
        self._borrowed: list[Any] = []
        self._pieces: list[bytes] = []
        self._entries: list[tuple[Any, ...]] = []

    def append_to(self, message: Message, pickler: pickle.Pickler, file: io.BytesIO) -> None:
        """Continue the pickle that `pickler` has just written with the trailer, as one pickle."""
        with imports.lock:
            from .by_value import ByValue
        rules = ByValue()
        rules.reducers = {**rules.reducers, **message.rules.reducers}
        self._known = _objects_of(pickler)
        while self.parts:  # There are more if a part holds a tensor that has hooks of its own.
            parts, self.parts = self.parts, []
            self._add(parts, message, rules)
        message.trailer = None
        # Each STOP is overwritten, not removed, so that the length recorded for its frame stays right. The
        # first becomes NONE. The two POPs then drop the trailer's result and that None.
        _replace_stop(file, pickle.NONE)
        pickle.Pickler.dump(pickler, self)
        _replace_stop(file, pickle.POP + pickle.POP + pickle.STOP)

    def __reduce__(self) -> Reduced:
        return load_trailer, (self._borrowed, self._pieces, self._entries)

    def _add(self, parts: list[Part], message: Message, rules: Rules) -> None:
        errors, common = _try(parts, message, rules, dict(self._known))
        for obj in common:
            if id(obj) not in self._known:
                self._add_piece(obj, message, rules)
        for part, error in zip(parts, errors, strict=True):
            if error is None or part.what is None:
                piece = self._add_piece(part.value, message, rules)
            else:
                piece = None
                message.leave_out(part.what, error, part.remedy)
            place = self._refer_to(part.table), part.key, self._refer_to(part.slot)
            self._entries.append((part.what, place, piece))

    def _add_piece(self, obj: object, message: Message, rules: Rules) -> int:
        part, file = message.part(rules, self._known), io.BytesIO()
        part.trailer, part.is_piece = self, True
        pickler = Pickler(file, part, self._refer_to)
        dump(obj, part, pickler, file)
        self._pieces.append(file.getvalue())
        number = len(self._pieces)
        for identity, (place, each) in pickler.memo.copy().items():
            if _has_identity(each):
                self._known[identity], self._references[identity] = each, number * _PLACES + place
        return number

    def _refer_to(self, obj: object) -> int | None:
        if id(obj) in self._known and id(obj) not in self._references:
            self._references[id(obj)] = len(self._borrowed)
            self._borrowed.append(obj)
        return self._references.get(id(obj))


def _try(parts: list[Part], message: Message, rules: Rules, known: dict[int, Any]) -> tuple[Any, list[Any]]:
    """Returns the error of each part or None, and the objects that a part has in common with another."""
    errors, common = [], dict[int, Any]()
    for part in parts:
        trial = Trial(message, rules, known)
        errors.append(trial.failure_of(part.value))
        if errors[-1] is None:
            common |= trial.skipped
            known |= _objects_of(trial.pickler)
    return errors, list(common.values())


def _objects_of(pickler: pickle.Pickler) -> dict[int, Any]:
    return {identity: obj for identity, (_, obj) in pickler.memo.copy().items() if _has_identity(obj)}


def _has_identity(obj: object) -> bool:
    """Whether pickling `obj` a second time would make a difference to the receiver."""
    if type(obj) is types.FunctionType or issubclass(type(obj), type):
        return obj.__module__ in MAIN or not has_name(obj)
    return type(obj) not in (str, bytes, types.CodeType, types.ModuleType)


def _replace_stop(file: io.BytesIO, opcodes: bytes) -> None:
    file.seek(-1, io.SEEK_END)
    file.write(opcodes)


class _Loader(pickle.Unpickler):
    memos: list[Any]  # for each piece so far: its objects by their place, or the error of its load

    def persistent_load(self, reference: int) -> Any:
        return _find(self.memos, reference)


def _find(memos: list[Any], reference: int) -> Any:
    memo = memos[reference // _PLACES]
    if isinstance(memo, Exception):
        raise memo
    return memo[reference % _PLACES]


def load_trailer(borrowed: list[Any], pieces: list[bytes], entries: list[tuple[Any, ...]]) -> None:
    memos: list[Any] = [borrowed]
    values: dict[int | None, Any] = {}
    for number, data in enumerate(pieces, 1):
        loader = _Loader(io.BytesIO(data))
        loader.memos = memos
        try:
            values[number] = loader.load()
            memos.append(loader.memo.copy())
        except Exception as error:
            interrupts.reraise(error)
            family.cancel_unread(data)
            memos.append(error.with_traceback(None))
    for what, (table, key, slot), piece in entries:
        if any(isinstance(memos[reference // _PLACES], Exception) for reference in (table, slot)):
            continue  # Its owner belongs to a part that is left out.
        if piece is not None and piece not in values:
            if what is None:
                raise memos[piece]
            has_remedy = isinstance(memos[piece], TorchShareError)
            leave_out(
                what, memos[piece], "" if has_remedy else "Make what it needs importable in the receiver."
            )
        _fill(_find(memos, table), key, _find(memos, slot), values.get(piece))


def _fill(table: OrderedDict[Any, Any], key: Any, slot: Slot, value: Any) -> None:
    slot.hook = value
    if slot.then is not None and value is not None:
        slot.then(value)
    if table.get(key) is not slot:
        return
    if value is None:
        del table[key]
    else:
        table[key] = value
        getattr(table, ARRIVED, set()).add(key)
