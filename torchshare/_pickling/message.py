"""One pickling: where it goes, which blocks it has pinned, and whether it is only a rehearsal."""

from __future__ import annotations

import contextlib
import pickle
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from .._config import options
from .._heap import family
from .._system.extension import native
from ..errors import TorchShareError, TorchShareWarning

if TYPE_CHECKING:
    from .._native import Hold, Pins


class Route(NamedTuple):
    """What a sender knows about a channel."""

    channel: bytes | None = None  # The channel's name in the heap, if its receiving end is known.
    remote: bool = False  # The peer is on another host.
    # For a queue's own pipe, the kind of item that it carries, as a key of `envelope.CARGOES`. None for a
    # pipe that the program uses directly.
    cargo: str | None = None
    # For a child's start-up data, the objects that must stay alive until the child has started.
    kept: list[object] | None = None
    bare: bool = False  # There is no channel: the program has called ForkingPickler, and gets the bytes.

    @property
    def takes_copies(self) -> bool:
        """Whether large data other than tensors may be copied into a block, in place of going in the pipe.

        That is safe only on a queue's own pipe, whose bytes the program never sees.
        """
        return self.cargo is not None and self.channel is not None


BARE = Route(bare=True)


class Message:
    """The state of one pickling. Most messages hold no tensor, so each field is made on first use."""

    dry = False  # True in a rehearsal: a trial pickling that must have no side effect.
    table: Any = None  # The pickler's dispatch table, or None if the pickler is not ours.
    whole: Message | None = None  # The message that this one is nested in.
    undo: list[Callable[[], object]] | None = None
    copied = 0  # The number of bytes that travel in blocks, but that stock Python would write to the pipe.
    modules: set[int] | None = None  # The ids of the Modules that have been pickled so far.
    hooks: Any = None  # See _reducers/callables/hooks.py.
    detached: frozenset[int] | set[int] = frozenset()  # The ids of non-leaf tensors that may go detached.
    # The sending thread's values for each `threading.local`, by the id of the local.
    thread_values: dict[int, dict[str, Any]] | None = None
    # The pickler that `rehearsal.failure_of` reuses, which remembers the objects that have passed.
    rehearsal: Any = None

    def __init__(self, route: Route = BARE, pins: Pins | None = None) -> None:
        self.route = route
        self.pins = pins  # None if nobody will commit this message, as in another library's pickler.
        self.data = b""  # The pickle, once it is complete.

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
        """Hand the tickets to the channel. Call this before the bytes go where torchshare cannot follow."""
        self.undo = None
        if self.pins is not None:
            self.pins.commit()

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets a Message be pickled itself, so that it loads as the object that it holds.

        A queue's feeder thread that was started before the import runs the stock code, which pickles whatever
        `put` has given it.
        """
        self.commit()
        return pickle.loads, (self.data,)

    def cancel(self) -> None:
        """Release what the message has pinned, unless it was committed."""
        if self.pins is None or self.pins.cancel():
            while self.undo:
                with contextlib.suppress(TorchShareError):
                    # An error in undoing must not hide the error that caused the cancellation.
                    self.undo.pop()()


def make_reachable(pins: Pins) -> None:
    """Let a receiver outside the family reach the tickets' heaps, if /proc hides this process's files."""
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
        # After an interrupt, this may run only when the generator is collected. By then the thread may be
        # working on another message, which must stay in place.
        if thread.message is message:
            thread.message = outer


def leave_out(what: str, cause: object, remedy: str) -> None:
    """Warn that the message goes on without `what`. In strict mode, raise an error instead."""
    reason = f"{type(cause).__name__}: {cause}" if isinstance(cause, BaseException) else str(cause)
    if options.strict:
        raise TorchShareError(f"{what} cannot cross, and strict mode is on ({reason}). {remedy}")
    warnings.warn(f"{what} is left out ({reason}). {remedy}", TorchShareWarning, stacklevel=2)
