"""One pickling: where it goes, by which rules, and what it has pinned.

Whatever a reducer does beyond reading its object is an effect, such as moving a storage or issuing a ticket.
Each effect goes through a method of `Message`. A trial run (trial.py) is a message whose methods do nothing,
so no reducer has to know of it.
"""

from __future__ import annotations

import contextlib
import pickle
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .._config import options
from .._heap import family
from .._system import interrupts
from .._system.extension import native
from ..errors import TorchShareError, TorchShareWarning
from . import Reduced, Reducer

if TYPE_CHECKING:
    from .._native import Heap, Hold, Pins

# What a reducer returns in a trial run, in the place of the result of an effect.
SKIPPED: Reduced = object, ()


class Rules:
    """What one pickling does beyond the registered kinds. These send functions and classes by name."""

    protocol = pickle.DEFAULT_PROTOCOL
    reducers: Mapping[type, Reducer] = {}  # These come before all others, for objects of exactly that class.
    override: Callable[[Any], Any] | None = None  # A subclass may define pickle's `reducer_override` here.

    def sends_by_value(self, definition: Any) -> bool:
        """Whether this function or class goes with its code, so that the receiver need not import it."""
        return False

    def parts_sent(self) -> Iterator[tuple[str, Any]]:
        """Yields what the functions and classes so far have taken along, each with a path for an error."""
        return iter(())


BY_NAME = Rules()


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
    outlive_sender: bool = False  # GPU memory in the message must stay valid after the sender has ended.
    rules: type[Rules] | None = None  # The rules that the receiver needs, if it cannot import by name.
    heap: Heap | None = None  # Where storages move to, if that is not the sender's own heap.
    # If this is set, no storage is shared or moved. It reduces each one to a copy that loads on the CPU.
    copy_storage: Callable[[Any], Reduced] | None = None

    @property
    def shares(self) -> bool:
        """Whether the receiver gets the sender's own memory."""
        return not self.remote and self.copy_storage is None

    @property
    def takes_copies(self) -> bool:
        """Whether large data other than tensors may be copied into a block, in place of going in the pipe.

        That is safe only on a queue's own pipe, whose bytes the program never sees.
        """
        return self.cargo is not None and self.channel is not None


BARE = Route(bare=True)


class Message:
    """The state of one pickling. Most messages hold no tensor, so each field is made on first use."""

    rules = BY_NAME
    table: Any = None  # The pickler's dispatch table, or None if the pickler is not ours.
    whole: Message | None = None  # The message that this one is a part of.
    known: Mapping[int, Any] = {}  # By id, the objects that the receiver has from earlier parts.
    undo: list[Callable[[], object]] | None = None
    trailer: Any = None  # See trailer.py.
    is_piece = False  # It is a piece of its trailer, and does not append one.
    trial: Any = None  # See `trial.failure_of`.
    copied = 0  # The number of bytes that travel in blocks, but that stock Python would write to the pipe.

    # Reducers leave these notes for the reducers of other objects.
    modules: set[int] | None = None  # The ids of the Modules that have been pickled so far.
    hook_tables: dict[int, Any] | None = None  # See _reducers/hooks.py.
    detached: frozenset[int] | set[int] = frozenset()  # The ids of non-leaf tensors that may go detached.
    # The sending thread's values for each `threading.local`, by the id of the local.
    thread_values: dict[int, dict[str, Any]] | None = None

    def __init__(self, route: Route = BARE, pins: Pins | None = None) -> None:
        self.route = route
        self.pins = pins  # None if nobody will commit this message, as in another library's pickler.
        self.data = b""  # The pickle, once it is complete.

    @property
    def remote(self) -> bool:
        return self.route.remote

    @property
    def protocol(self) -> int:
        return pickle.DEFAULT_PROTOCOL if self.table is None else self.table.protocol

    def effect(self, action: Callable[..., Any], *arguments: Any, instead: Any = None) -> Any:
        """Returns `action(*arguments)`. A trial run returns `instead`, and does not call it."""
        return action(*arguments)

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

    def leave_out(self, what: str, cause: object, remedy: str) -> None:
        """Warn that the message goes on without `what`. In strict mode, raise an error instead."""
        self.effect(leave_out, what, cause, remedy)

    def on_failure(self, callback: Callable[[], object]) -> None:
        whole = self.whole or self
        whole.undo = whole.undo or []
        whole.undo.append(callback)

    def part(self, rules: Rules, known: Mapping[int, Any]) -> Message:
        """A message for a pickle that travels inside this one."""
        part = Message(self.route, self.pins)
        part.whole = self.whole or self
        part.continue_from(self, rules, known)
        return part

    def continue_from(self, outer: Message, rules: Rules, known: Mapping[int, Any]) -> None:
        self.rules, self.known = rules, known
        self.thread_values, self.detached = outer.thread_values, set(outer.detached)

    def commit(self) -> None:
        """Hand the tickets to the channel. Call this before the bytes go where torchshare cannot follow."""
        self.undo = None
        if self.pins is not None:
            self.pins.commit()

    def __reduce__(self) -> Reduced:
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
                with interrupts.suppress(TorchShareError):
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
    """`Message.leave_out`, for a receiver."""
    reason = f"{type(cause).__name__}: {cause}" if isinstance(cause, BaseException) else str(cause)
    if options.strict:
        raise TorchShareError(f"{what} cannot cross, and strict mode is on ({reason}). {remedy}")
    warnings.warn(f"{what} is left out ({reason}). {remedy}", TorchShareWarning, stacklevel=2)
