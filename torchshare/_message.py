"""One pickling: where it goes, what it has pinned, and whether it is real."""

from __future__ import annotations

import contextlib
import pickle
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ._config import options
from ._heap import family
from ._system.extension import native
from .errors import TorchShareError, TorchShareWarning

if TYPE_CHECKING:
    from ._native import Hold, Pins


class Route(NamedTuple):
    """What a channel tells about itself."""

    channel: bytes | None = None  # Its name in the heap, if its receiving end is known.
    remote: bool = False  # The peer is on another host.
    # What a queue's own pipe carries: a key of `envelope.CARGOES`. None for a pipe that the program has.
    cargo: str | None = None
    kept: list[object] | None = None  # Holds objects until a child has started.
    bare: bool = False  # There is no channel: the program has called ForkingPickler, and gets the bytes.

    @property
    def takes_copies(self) -> bool:
        """Whether large data that is no tensor may go through a block, since nobody sees the pipe's bytes."""
        return self.cargo is not None and self.channel is not None


BARE = Route(bare=True)


class Message:
    """Most messages hold no tensor, so each field is made when it is first needed."""

    dry = False  # A rehearsal, which must have no side effect.
    table: Any = None  # The pickler's dispatch table, or None if the pickler is not ours.
    whole: Message | None = None  # The message that this one is nested in.
    undo: list[Callable[[], object]] | None = None
    copied = 0  # The bytes that travel in blocks, but that stock Python would write to the pipe.
    modules: set[int] | None = None  # The ids of the modules so far.
    hooks: Any = None  # See _reducers/callables/hooks.py.
    detached: frozenset[int] | set[int] = frozenset()  # The ids of non-leaf tensors that may go detached.
    thread_values: dict[int, dict[str, Any]] | None = None  # Those of each threading.local, by its id.
    rehearsal: Any = None  # A dry pickler, which remembers what it has found sendable.

    def __init__(self, route: Route = BARE, pins: Pins | None = None, data: bytes = b"") -> None:
        self.route = route
        self.pins = pins  # None if nobody will commit this message, as in another library's pickler.
        self.data = data  # The pickle, once it is complete.

    @property
    def remote(self) -> bool:
        return self.route.remote

    def issue(self, hold: Hold) -> bytes:
        """A ticket for `hold` on this message's channel."""
        if self.pins is not None:
            return self.pins.pin(hold)
        pins = native.new_pins(self.route.channel, None, None)
        ticket = pins.pin(hold)
        if not native.is_dumpable():
            make_reachable(pins)
        pins.commit()
        return ticket

    def on_failure(self, callback: Callable[[], object]) -> None:
        whole = self.whole or self
        whole.undo = whole.undo or []
        whole.undo.append(callback)

    def part(self, *, dry: bool) -> Message:
        """A message for a pickle that is nested in this one."""
        part = Message(self.route)
        part.dry, part.thread_values = dry or self.dry, self.thread_values
        if not part.dry:
            part.whole, part.pins = self.whole or self, self.pins
        part.detached = set(self.detached)
        return part

    def commit(self) -> None:
        """Leave the tickets to a reader, before the bytes go where torchshare cannot follow them."""
        self.undo = None
        if self.pins is not None:
            self.pins.commit()

    def __reduce__(self) -> tuple[Any, ...]:
        """A feeder thread that is older than the import pickles whatever `put` has given it."""
        self.commit()
        return pickle.loads, (self.data,)

    def cancel(self) -> None:
        """Release what the message has pinned, unless it was committed."""
        if self.pins is None or self.pins.cancel():
            while self.undo:
                with contextlib.suppress(TorchShareError):  # The reason for the failure matters more.
                    self.undo.pop()()


def make_reachable(pins: Pins) -> None:
    """Let a receiver outside the family find the tickets' heaps, for a process that /proc does not show."""
    for heap in {hold.heap for hold in pins.holds()}:
        family.make_reachable(heap)


class _Thread(threading.local):
    # Pickle gives a reducer nothing but its object, so a reducer in Python finds its message here.
    message: Message | None = None


thread = _Thread()


def current() -> Message:
    return thread.message or Message()


@contextlib.contextmanager
def during(message: Message) -> Iterator[Message]:
    outer = thread.message
    try:
        thread.message = message
        yield message
    finally:
        # After an interrupt this may run late, when the generator is collected.
        if thread.message is message:
            thread.message = outer


def leave_out(what: str, cause: object, remedy: str) -> None:
    """Tell the user that a message goes on without something, or in strict mode refuse that."""
    reason = f"{type(cause).__name__}: {cause}" if isinstance(cause, BaseException) else str(cause)
    if options.strict:
        raise TorchShareError(f"{what} cannot cross, and strict mode is on ({reason}). {remedy}")
    warnings.warn(f"{what} is left out ({reason}). {remedy}", TorchShareWarning, stacklevel=2)
