"""torchshare.Latest: a value that one process replaces and others read.

A version is a message whose storages are not shared but copied, one after another, into a single block. It
lies in a queue that keeps only its newest message (NEWEST in csrc/queue/queue.h), so it is as safe against a
kill as any other. A reader maps the block copy-on-write, and loads the pickle over that mapping.
"""

from __future__ import annotations

import operator
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from .._heap import family
from .._pickling import Reduced
from .._pickling.message import Message, current
from .._system import forks
from .._system.extension import native
from .._system.weak import WeakValues
from ..errors import TorchShareError
from . import loading, versions
from .filed_latest import InFile
from .heap_queue import refuse_to_save, route_to
from .versions import Packing

if TYPE_CHECKING:
    from .._native import Hold

_T = TypeVar("_T")

_NOTHING = -1, None
_LARGEST = 2**63 - 1


class _InHeap:
    """The versions of a Latest. `InFile` has the same methods, for a process that has no heap."""

    def __init__(self, hold: Hold) -> None:
        self.hold, self.route = hold, route_to(hold)
        self._queue = native.open_queue(hold, ForkingPickler, loading)
        self._spares: list[object] = []
        self.version, self.wait = self._queue.version, self._queue.wait_for_version

    def publish(self, message: Message, parts: list[tuple[int, int, int]]) -> int:
        if message.pins and any(hold.heap is not self.hold.heap for hold in message.pins.holds()):
            raise TorchShareError(
                "This value holds a queue or a Latest of another program, which could end before the version "
                "does. Leave it out, and give it a name of its own with per_host()."
            )
        # The block's ticket and then its length go after the pickle's end, where the loader does not look.
        ticket = message.issue(self.hold.heap.gather(parts)) if parts else b""
        message.data += ticket + bytes([len(ticket)])
        return self._queue.publish(message)

    def read(self) -> tuple[int, Any, Any, object]:
        """The newest version's number, pickle and private bytes, and what to keep while it loads."""
        version, data, holds = self._queue.peek()
        body = memoryview(data)
        ticket = bytes(body[-1 - body[-1] : -1])
        block = self.hold.heap.redeem(ticket) if ticket else None
        return version, data, block and block.private_view(self._spares), holds


class Latest(Generic[_T]):
    """A value that any process can replace, and that readers get whole, with no lock and no copy.

    `value` is version 0. The object works with every start method, and can be sent in a message. Any process
    may be killed at any moment: a `publish` has then happened entirely or not at all.
    """

    __module__ = "torchshare"

    def __init__(self, value: _T) -> None:
        heap = family.home()
        self._open(InFile.create() if heap is None else native.create_queue(heap, native.KEEPS_NEWEST))
        self.publish(value)

    def _open(self, place: Hold | InFile) -> None:
        self._versions: Any = place if isinstance(place, InFile) else _InHeap(place)
        self._newest = self._versions.version
        self._loaded: tuple[int, Any] = _NOTHING
        self._old = versions.Leftovers()
        _alive[id(self)] = self

    def publish(self, value: _T) -> int:
        """Make a copy of `value` the newest version, and return its number.

        If `value` cannot be sent, this raises, and the old version stays.
        """
        packing = Packing(self._versions.route)
        message = packing.encode(value)
        try:
            return self._versions.publish(message, packing.parts())
        except BaseException:
            message.cancel()
            raise

    def get(self) -> _T:
        """The newest version. It is the same object until there is a newer one.

        Its tensors are on the CPU. What this process writes to them, no other process sees.
        """
        version, value = self._loaded
        newest = self._newest  # Python calls this faster from a variable.
        return value if version == newest() else self._load()

    def _load(self) -> _T:
        version, data, private, _holds = self._versions.read()
        private = None if private is None else memoryview(private)
        value = versions.load(data, private)
        if version > self._loaded[0]:  # Another thread may have been faster.
            self._loaded = version, value
            self._old.collect_before(private)
        return self._loaded[1]

    @property
    def version(self) -> int:
        """The number of the newest version."""
        return self._newest()

    def wait(self, version: int, timeout: float | None = None) -> int:
        """Wait for a version above `version`, and return its number. Raises `TimeoutError` if none comes."""
        if operator.index(version) >= 0 and not self._versions.wait(min(version, _LARGEST), timeout):
            raise TimeoutError(f"No version above {version} was published within {timeout} s.")
        return self._newest()

    def __repr__(self) -> str:
        return f"<{type(self).__module__}.{type(self).__qualname__} version={self.version}>"

    def __getstate__(self) -> object:
        """The attributes that a subclass or the program has added."""
        return {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}

    def __reduce__(self) -> Reduced:
        refuse_to_save("Latest")
        return _reduce_latest(self)

    @classmethod
    def _arrive(cls, place: bytes | InFile) -> Self:
        latest = cls.__new__(cls)
        latest._open(family.redeem(place) if isinstance(place, bytes) else place)
        return latest


_OWN_ATTRIBUTES = "_versions", "_newest", "_loaded", "_old", "__orig_class__"
_alive: WeakValues[Latest[Any]] = WeakValues()


def _reduce_latest(latest: Latest[Any]) -> Reduced:
    message, place = current(), latest._versions
    if message.remote:
        raise TorchShareError("A torchshare.Latest cannot go to another host. Send its get() instead.")
    place = place if isinstance(place, InFile) else message.issue(place.hold)
    return type(latest)._arrive, (place,), latest.__getstate__()


def _forget_parents_values() -> None:
    """A forked child loads its own, since the parent may have written to the value that it had got."""
    for latest in _alive.values():
        latest._loaded = _NOTHING


ForkingPickler.register(Latest, _reduce_latest)
forks.in_child(_forget_parents_values)
