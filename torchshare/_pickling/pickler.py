"""The one pickler, and the one routine that dumps."""

import io
import pickle
from collections.abc import Callable
from typing import Any

from . import Reduced
from .kinds import Table
from .message import Message, Rules, current, thread

_dump = pickle.Pickler.dump


class Pickler(pickle.Pickler):
    """Pickles by the registered kinds and the message's rules.

    `borrow` is pickle's `persistent_id`, for a part of a message that refers to objects of other parts.
    """

    def __init__(self, file: Any, message: Message, borrow: Callable[[Any], Any] | None = None) -> None:
        rules = message.rules
        super().__init__(file, rules.protocol)
        self.dispatch_table = message.table = table = Table(rules.reducers)
        table.protocol = rules.protocol
        if rules.override is not None:
            self.reducer_override = rules.override  # type: ignore[method-assign]
        if borrow is not None:
            self.persistent_id = borrow  # type: ignore[method-assign]


def dump(obj: object, message: Message, pickler: pickle.Pickler, file: Any) -> None:
    """Pickle `obj` as `message`, with a pickler that has the message's table and writes to `file`.

    The file must be an `io.BytesIO`, since a trailer rewrites the pickle's last byte.
    """
    outer = thread.message
    try:
        thread.message = message
        _dump(pickler, obj)
        if message.trailer is not None and not message.is_piece:
            message.effect(message.trailer.append_to, message, pickler, file)
    finally:
        thread.message = outer


class Inside:
    """Arrives as `obj`, which is pickled by rules of its own, and apart from the rest of the message."""

    def __init__(self, obj: object, rules: Rules) -> None:
        self.obj, self.rules = obj, rules

    def dumps(self) -> bytes:
        """The pickle of the object. What it pins belongs to the message that this thread is pickling."""
        part, file = current().part(self.rules, {}), io.BytesIO()
        dump(self.obj, part, Pickler(file, part), file)
        return file.getvalue()

    def __reduce__(self) -> Reduced:
        return pickle.loads, (self.dumps(),)
