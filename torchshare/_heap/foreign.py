"""Reaching the heap of another family, from what a ticket says about it."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, NamedTuple

from .._system import interrupts
from .._system.extension import native
from ..errors import MessageExpired, TorchShareError

if TYPE_CHECKING:
    from .._native import Heap


class Origin(NamedTuple):
    """What a ticket says about its heap and its sender."""

    heap: int
    pid: int  # only a hint: in another PID namespace it is another process, or none
    descriptor: int
    life: int


def attach(origin: Origin, home: Heap | None) -> Heap:
    """Attach the heap through its sender, our family's shelf, or any process that still has it open."""
    pid = origin.pid
    try:
        with contextlib.closing(_descriptors(origin, home)) as candidates:
            for candidate in candidates:
                heap = native.attach(candidate, True)
                if heap.id == origin.heap:
                    return heap
    except OSError as error:
        interrupts.reraise(error)
        raise TorchShareError(
            f"Cannot open the shared heap of process {pid}: {error}. Close some files, or raise `ulimit -n`."
        ) from error
    raise MessageExpired(
        f"The shared memory of this message cannot be reached. Its sender (pid {pid}) and the sender's "
        "whole family have exited, or they run as another user, in another container or on another host. "
        "Keep the sender alive until the message is read, or send a copy, such as tensor.numpy()."
    )


def offer(identity: int, life: int, find: Callable[[], Heap | None]) -> None:
    """Hand the heap's descriptor, over a socket, to any process of this user that asks for it.

    This is for a sender that is not dumpable, since /proc hides the descriptors of such a process.
    """
    from .._system import handover

    def provide(_: bytes) -> int | None:
        heap = find()
        return None if heap is None else heap.reopen()

    handover.offer(_name(identity, life), provide)


def _name(identity: int, life: int) -> str:
    return f"{identity:016x}-{life}"


def _descriptors(origin: Origin, home: Heap | None) -> Generator[int, None, None]:
    """Yields descriptors that may be the heap's. Each is closed when the next one is asked for."""
    from .._system import handover

    identity = origin.heap
    yield from _open_if_heap(f"/proc/{origin.pid}/fd/{origin.descriptor}", identity)
    if home is not None and (shelved := home.shelved(identity)) is not None:
        yield from _closing(shelved)
    with _unless_out_of_files():
        if (handed := handover.fetch(_name(identity, origin.life), b"heap")) is not None:
            yield from _closing(handed)
    for process in filter(str.isdigit, os.listdir("/proc")):
        with _unless_out_of_files():
            for number in os.listdir(f"/proc/{process}/fd"):
                yield from _open_if_heap(f"/proc/{process}/fd/{number}", identity)


def _open_if_heap(path: str, identity: int) -> Iterator[int]:
    # Pids and descriptor numbers are reused, so `path` may change to another file at any moment. O_PATH holds
    # on to the file without really opening it, which matters for a pipe or a device. Then the name is checked
    # again.
    name = f"/memfd:torchshare-{identity:016x}"
    with _unless_out_of_files():
        if os.readlink(path).startswith(name):
            for pinned in _closing(os.open(path, os.O_PATH)):
                if os.readlink(f"/proc/self/fd/{pinned}").startswith(name):
                    yield pinned


def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _unless_out_of_files() -> Iterator[None]:
    """Ignores OS errors, as from a process that has ended or denies access, except a lack of descriptors."""
    try:
        yield
    except OSError as error:
        interrupts.reraise(error)
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
