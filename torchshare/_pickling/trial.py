"""Trial runs of pickling, which change nothing.

A pickler cannot take back what it has written, nor a reducer what it has moved. So anything that may have to
be left out is tried first.
"""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from .._system import interrupts
from .message import Message, Rules
from .pickler import Pickler, dump


class Trial(Message):
    """A message that has no effects, and whose bytes go to `write`. It skips the objects in `outer.known`."""

    def __init__(
        self,
        outer: Message,
        rules: Rules,
        known: Mapping[int, Any] | None = None,
        *,
        write: Callable[[Any], object] = id,
    ) -> None:
        super().__init__(outer.route)
        self.continue_from(outer, rules, outer.known if known is None else known)
        self.skipped: dict[int, Any] = {}  # By id, the known objects that the trial has met.
        self._file = SimpleNamespace(write=write)
        self._start_afresh()

    def _start_afresh(self) -> None:
        known, skipped = self.known, self.skipped

        def borrow(obj: object) -> int | None:
            if id(obj) not in known:
                return None
            skipped[id(obj)] = obj
            return 0

        self.pickler = Pickler(self._file, self, borrow if known else None)

    def failure_of(self, obj: object) -> Exception | None:
        """What pickling `obj` would raise. What has passed is not tried again when it comes up later."""
        try:
            dump(obj, self, self.pickler, self._file)
        except Exception as error:
            interrupts.reraise(error)
            self._start_afresh()  # The pickler remembers objects that it has not finished.
            return error.with_traceback(None)
        return None

    def part(self, rules: Rules, known: Mapping[int, Any]) -> Message:
        return Trial(self, rules, known)

    def effect(self, action: Callable[..., Any], *arguments: Any, instead: Any = None) -> Any:
        return instead

    def issue(self, hold: Any) -> bytes:
        return b""


def failure_of(obj: object, message: Message) -> Exception | None:
    """What would be raised by pickling `obj`, which may be left out, into `message`."""
    if message.trial is None:
        message.trial = Trial(message, message.rules)
    return message.trial.failure_of(obj)
