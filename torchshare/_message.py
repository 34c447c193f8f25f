"""The send in progress on this thread: where it goes, what it has pinned, and whether it is real."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ._config import options
from ._extension import native
from ._heap import family
from .errors import TorchShareError, TorchShareWarning

if TYPE_CHECKING:
    from ._native import Hold

Undo = list[tuple[Callable[..., object], tuple[Any, ...]]]


class Route(NamedTuple):
    """What a channel tells about itself."""

    channel: bytes | None = None  # its name in the heap, if its receiving end is known
    remote: bool = False  # the peer is on another host
    # Given a failure and the object, returns what to send in its place, or None to let it be raised.
    recover: Callable[[Exception, Any], object] | None = None
    kept: list[object] | None = None  # holds objects until a child has started
    bare: bool = False  # no channel: the program has called ForkingPickler itself, and gets the bytes


class Message:
    """One pickling. Most messages hold no tensor, so each field is made when it is first needed."""

    route = Route(bare=True)
    dry = False  # a rehearsal, which must have no side effect
    table: Any = None  # the pickler's dispatch table; None if the pickler is not ours
    undo: Undo | None = None
    reachable: object = None  # the last heap that any receiver is known to be able to attach
    modules: set[int] | None = None  # the ids of the modules so far
    hooks: Any = None  # see _reducers/hooks.py
    detached: frozenset[int] | set[int] = frozenset()  # ids of non-leaf tensors that may go detached
    thread_values: dict[int, dict[str, Any]] | None = None  # of each threading.local, by its id
    rehearsal: Any = None  # a dry pickler, which remembers what it has found sendable

    @property
    def remote(self) -> bool:
        return self.route.remote

    def issue(self, hold: Hold) -> bytes:
        """A ticket for `hold` on this message's channel. It is cancelled if the send fails."""
        heap = hold.heap
        if heap is not self.reachable:
            if not native.is_dumpable():
                family.make_reachable(heap)
            self.reachable = heap
        ticket = hold.issue(self.route.channel)
        if self.undo is None:
            self.undo = []
        self.undo.append((heap.cancel, (ticket,)))
        return ticket

    def on_failure(self, callback: Callable[[], object]) -> None:
        if self.undo is None:
            self.undo = []
        self.undo.append((callback, ()))

    def part(self, *, dry: bool) -> Message:
        """A message for a pickle that is nested in this one."""
        part = Message()
        part.route, part.dry, part.thread_values = self.route, dry or self.dry, self.thread_values
        part.detached = set(self.detached)
        if not part.dry:
            part.undo = self.undo = self.undo or []
        return part


class _Thread(threading.local):
    route: Route | None = None  # of the next message
    message: Message | None = None
    undo: Undo | None = None  # of the last message, which may yet fail to be written


thread = _Thread()


def current() -> Message:
    return thread.message or Message()


@contextlib.contextmanager
def during(message: Message) -> Iterator[Message]:
    outer, thread.message = thread.message, message
    try:
        yield message
    finally:
        thread.message = outer


def cancel(undo: Undo | None) -> None:
    """Release what a message that will never be read has pinned."""
    while undo:
        callback, arguments = undo.pop()
        with contextlib.suppress(TorchShareError):  # the reason for the failure matters more
            callback(*arguments)


def leave_out(what: str, cause: object, remedy: str) -> None:
    """Tell the user that a message goes on without something, or in strict mode refuse that."""
    reason = f"{type(cause).__name__}: {cause}" if isinstance(cause, BaseException) else str(cause)
    if options.strict:
        raise TorchShareError(f"{what} cannot cross, and strict mode is on ({reason}). {remedy}")
    warnings.warn(f"{what} is left out ({reason}). {remedy}", TorchShareWarning, stacklevel=2)
