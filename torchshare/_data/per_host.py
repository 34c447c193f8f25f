"""`per_host()`: one copy of a value for each host, within a torch.distributed job or by name."""

import contextlib
import os
import socket
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from .._system import allocator, interrupts
from ..errors import TorchShareError, WorkerError
from . import snapshot
from .named import share_by_name

_T = TypeVar("_T")


def per_host(build: Callable[[], _T], *, name: str | None = None) -> _T:
    """Call `build()` in one process of each host, and return its result to all the others there.

    All tensors and frozen data in the result are the same memory in those processes. The rest is copied.

    With `name`, the processes are all programs of this user that give that name, however they were started.
    One builds while the others wait, and if it raises or dies, another builds. The name lives while any
    process that got it lives. A second call in one process returns the same object.

    Without `name`, they are the ranks of the process group. Every rank must make this call, and `build` must
    return within the group's time-out. In a program of one process, no process group is needed.

    Raises:
        WorkerError: Without `name`, on every rank, if `build` raised on any host or its result could not be
            passed on. With `name`, the process that called `build` gets its error as it is.
    """
    if not callable(build):
        raise TypeError(f"per_host() takes a function that builds the data, not {type(build).__name__}.")
    if name is not None:
        return share_by_name(build, name)
    with contextlib.ExitStack() as parcels:
        return _share_in_group(build, parcels)


def _share_in_group(build: Callable[[], _T], parcels: contextlib.ExitStack) -> _T:
    rank, neighbours = _neighbourhood()
    result: Any = None
    cause = failure = None
    try:
        first = neighbours[0]
        result = _build_and_send(build, neighbours[1:], parcels) if rank == first else _receive(first)
    except (Exception, SystemExit) as error:
        cause, failure = error, f"rank {rank} raised {error!r} in per_host()\n\n{traceback.format_exc()}"
    # Gathering the failures also keeps each sender alive until the other ranks of its host hold the memory.
    try:
        failures = [text for text in _gather(failure) if text]
    finally:
        if cause is not None:
            interrupts.reraise(cause)
    if failures:
        raise WorkerError(failure or failures[0]) from cause
    return result


def _neighbourhood() -> tuple[int, list[int]]:
    """This rank, and all ranks of its host."""
    if not _in_group() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise TorchShareError(
            "per_host() needs the process group: call init_process_group() first, or give a name."
        )
    rank = dist.get_rank() if _in_group() else 0
    hosts = _gather(_host())
    return rank, [other for other, host in enumerate(hosts) if host == hosts[rank]]


def _torchrun_node() -> int | None:
    return int(os.environ["GROUP_RANK"]) if "GROUP_RANK" in os.environ else None


def _host() -> object:
    """Returns a value that is equal for ranks that can share memory. Under torchrun, that is the node."""
    if (node := _torchrun_node()) is not None:
        return node
    with interrupts.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot, os.readlink("/proc/self/ns/pid"), os.readlink("/proc/self/ns/net"), os.geteuid()
    return socket.gethostname()


def _build_and_send(build: Callable[[], _T], receivers: list[int], parcels: contextlib.ExitStack) -> _T:
    waiting = list(receivers)
    try:
        result = build()
        # Even with no receiver, this moves the result's tensors to shared memory.
        taken = snapshot.take(result, for_others=bool(receivers))
        while waiting:
            parcel = parcels.enter_context(snapshot.packed(taken))
            dist.send_object_list([parcel], waiting.pop())
        allocator.return_freed_memory()
        return result
    finally:
        for receiver in waiting:
            dist.send_object_list([None], receiver)


def _receive(sender: int) -> Any:
    parcels: list[snapshot.Parcel | None] = [None]
    dist.recv_object_list(parcels, sender)
    return parcels[0] and parcels[0].open().load()


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _gather(value: Any) -> list[Any]:
    if not _in_group():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
