"""One copy of a table, a graph or a model for each host of a torch.distributed job."""

import contextlib
import multiprocessing
import os
import pickle
import socket
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from ._reducers.by_value import ByValue
from .errors import TorchShareError, WorkerError

__all__ = ["per_host"]

_T = TypeVar("_T")


class _Parcel(NamedTuple):
    """What a host's first rank sends to each of the others."""

    message: bytes
    authkey: bytes  # torch's own transport hands descriptors only to processes that know it


def per_host(build: Callable[[], _T]) -> _T:
    """Call `build()` on the first rank of each host, and return its result to every rank there.

    All tensors in the result are the same memory on those ranks. Everything else in it is copied. Every
    rank must make this call, and `build` must return within the process group's time-out. In a program
    of one process, no process group is needed.

    Raises:
        WorkerError: On every rank, if `build` raised on any host or its result could not be passed on.
    """
    if not callable(build):
        raise TypeError(f"per_host() takes a function that builds the data, not {type(build).__name__}.")
    rank, neighbours = _neighbourhood()
    result: Any = None
    cause = failure = None
    try:
        result = _build_and_send(build, neighbours[1:]) if rank == neighbours[0] else _receive(neighbours[0])
    except (Exception, SystemExit) as error:
        cause, failure = error, f"rank {rank} raised {error!r} in per_host()\n\n{traceback.format_exc()}"
    # This also keeps each sender alive until its neighbours hold the memory.
    if failures := [text for text in _gather(failure) if text]:
        raise WorkerError(failure or failures[0]) from cause
    return result


def _neighbourhood() -> tuple[int, list[int]]:
    """This rank, and all ranks of its host."""
    if not _in_group() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise TorchShareError("per_host() needs the process group: call init_process_group() first.")
    rank = dist.get_rank() if _in_group() else 0
    hosts = _gather(_host())
    return rank, [other for other, host in enumerate(hosts) if host == hosts[rank]]


def _torchrun_node() -> int | None:
    return int(os.environ["GROUP_RANK"]) if "GROUP_RANK" in os.environ else None


def _host() -> object:
    """Under torchrun, the node. Otherwise, whatever processes must have in common to share memory."""
    if (node := _torchrun_node()) is not None:
        return node
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot, os.readlink("/proc/self/ns/pid"), os.readlink("/proc/self/ns/net"), os.geteuid()
    except OSError:
        return socket.gethostname()


def _build_and_send(build: Callable[[], _T], receivers: list[int]) -> _T:
    waiting = list(receivers)
    try:
        result = build()
        if not receivers:
            _open(_pack(result))  # sending is what moves the tensors
        while waiting:
            parcel = _pack(result)
            dist.send_object_list([parcel], waiting.pop())
        return result
    finally:
        for receiver in waiting:
            dist.send_object_list([None], receiver)


def _receive(sender: int) -> Any:
    parcels: list[_Parcel | None] = [None]
    dist.recv_object_list(parcels, sender)
    return parcels[0] and _open(parcels[0])


def _pack(result: Any) -> _Parcel:
    return _Parcel(
        bytes(ForkingPickler.dumps(ByValue(result))), bytes(multiprocessing.current_process().authkey)
    )


def _open(parcel: _Parcel) -> Any:
    with _authkey(parcel.authkey):
        return pickle.loads(parcel.message)


@contextlib.contextmanager
def _authkey(key: bytes) -> Iterator[None]:
    process = multiprocessing.current_process()
    own, process.authkey = process.authkey, key
    try:
        yield
    finally:
        process.authkey = own


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _gather(value: Any) -> list[Any]:
    if not _in_group():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
