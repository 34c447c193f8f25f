"""The heaps of this process: its family's, where it allocates, and others from which it has received blocks.

A forked child inherits them. A spawn or forkserver child gets its family's heap as a descriptor among its
start-up data. Any other program has a family of its own.
"""

from __future__ import annotations

import atexit
import os
import sys
from multiprocessing import current_process
from typing import TYPE_CHECKING, Any

import torch

from .. import _config
from .._compat import probes, storages
from .._config import options
from .._system import extension, forks, interrupts
from .._system.extension import native
from ..errors import TorchShareError
from . import foreign

if TYPE_CHECKING:
    from .._native import Heap, Hold

# A starting child finds its parent's start-up data in this attribute of current_process().
START = "_torchshare_start"

_lock = forks.lock()
_home: Heap | None = None
_obstacle: str | None = None  # why this process cannot have a heap
_others: dict[int, Heap] = {} if extension.missing else native.other_heaps
_seat: int | None = None


def home() -> Heap | None:
    """The heap that this process allocates from, or None where it uses torch's transport."""
    if _home is None:
        _settle()
    return _home if options.transport == "heap" else None


def why_no_heap() -> str | None:
    if home() is not None:
        return None
    return "TORCHSHARE_TRANSPORT=torch is set" if options.transport == "torch" else _obstacle


def start() -> None:
    """Make or join the family's heap now, so that every child has it."""
    # A fork server must not make a heap. It belongs to no family, and each of its children joins the family
    # that its start-up data names.
    if not any("from multiprocessing.forkserver import main" in word for word in sys.orig_argv[1:]):
        home()
    join_parent()


def join_parent() -> None:
    """Take over the options and the heap that a parent sent with this process's start-up data."""
    global _home, _seat
    with _lock:
        data = vars(current_process()).pop(START, None)
        if data is None:
            return
        variables, seat, *shelf = data
        _config.adopt(variables)
        if seat is None:
            return
        _seat, *shelf = descriptors = [passed.detach() for passed in (seat, *shelf)]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if _find_obstacle() is None:
            with interrupts.suppress(TorchShareError):
                # If the heap cannot be attached, loading one of its tickets reports the reason.
                heap = native.attach(_seat)
                heap.set_memory_check(options.check_memory)
                if shelf:
                    heap.adopt_shelf(*shelf)
                if _home is not None:
                    _others[_home.id] = _home
                _home = heap


def leave_seat() -> None:
    """Give up the seat once the start-up arguments are loaded. Any ticket left on it can then be freed."""
    global _seat
    if _seat is not None:
        os.close(_seat)
        _seat = None


def _settle() -> None:
    global _home, _obstacle
    with _lock:
        join_parent()
        if _home is not None or _obstacle is not None or options.transport != "heap":
            return
        _obstacle = _find_obstacle()
        if _obstacle is not None:
            return
        try:
            heap = native.create()
            heap.set_limits(options.max_bytes, options.max_idle_bytes)
            heap.set_memory_check(options.check_memory)
        except TorchShareError as error:
            _obstacle = str(error)
        else:
            _home = heap


def _find_obstacle() -> str | None:
    if extension.missing:
        return extension.missing
    if not os.path.isdir("/proc/self/fd"):
        return "/proc is not mounted"
    if reason := probes.why_not("heap"):
        return reason
    if storages.swap is None:
        return f"torch {torch.__version__} cannot move a storage in place"
    return None


def redeem(ticket: bytes) -> Hold:
    hold = _home.redeem(ticket) if _home is not None else None
    if hold is None:
        hold = _heap_of(ticket).redeem(ticket)
        assert hold is not None
    return hold


def redeem_into(ticket: bytes, buffer: Any) -> None:
    """Copy the ticket's block into a contiguous buffer of the same length, and end the ticket.

    This works in a process that has little address space left, or has closed its descriptors.
    """
    if _home is None or not _home.redeem_into(ticket, buffer):
        _heap_of(ticket).redeem_into(ticket, buffer)


def cancel_unread(message: Any) -> None:
    """End the tickets that a failed load has left unread in the bytes of a message."""
    for heap in heaps():
        heap.cancel_all_in(message)


def cannot_read() -> TorchShareError:
    return TorchShareError(
        f"This message holds a tensor in torchshare's heap, which this process cannot read: "
        f"{extension.missing}. Or set TORCHSHARE_TRANSPORT=torch for the sender."
    )


def _heap_of(ticket: bytes) -> Heap:
    if extension.missing:
        raise cannot_read()
    origin = foreign.Origin(*native.origin(ticket))
    with _lock:
        heap = _attached(origin.heap)
        if heap is None:
            forget_abandoned()
            heap = _others[origin.heap] = foreign.attach(origin, _home)
            heap.watch()
        return heap


def _attached(identity: int) -> Heap | None:
    return _home if _home is not None and _home.id == identity else _others.get(identity)


def heaps() -> list[Heap]:
    return [heap for heap in (_home, *_others.values()) if heap is not None]


def make_reachable(heap: Heap) -> None:
    """Let a receiver outside the family attach `heap` without /proc, while this process lives."""
    identity = heap.id
    foreign.offer(identity, heap.life(), lambda: _attached(identity))


def forget_abandoned() -> None:
    """Let go of other families' heaps that nobody needs any more."""
    if _others:
        native.forget_abandoned(True)


def sweep_after_child() -> None:
    """Free the blocks of a child that has ended, and return the idle memory to the kernel.

    A child ends without releasing its blocks, and the program may do nothing more that would cause a sweep.
    """
    if _home is not None:
        with interrupts.suppress(TorchShareError):
            _home.sweep_and_drain()
            native.forget_abandoned(False)


@atexit.register
def _keep_nothing_idle() -> None:
    """At exit, stop keeping idle memory if only guests (members from other families) will be left.

    The blocks that the interpreter is about to drop then go back to the kernel.
    """
    with interrupts.suppress(TorchShareError):
        if _home is not None and not _home.has_family() and _home.stats()["guests"]:
            _home.sweep_and_drain()
