"""How each peer is used. Each opens a channel for one kind of message, in the way that suits it best."""

import atexit
import importlib
import itertools
from collections.abc import Callable, Iterable
from multiprocessing import resource_tracker
from typing import Any, NamedTuple

import numpy
import torch
import torch.multiprocessing

from ..cases import MIB
from ..processes import FORK, import_torchshare
from .payloads import Payload

DEPTH = 4  # how many messages a queue holds
IN_FLIGHT = DEPTH + 2  # the queue's messages, the producer's and the consumer's

_MODULES = {"faster-fifo": "faster_fifo", "spdl": "spdl.pipeline", "tensordict": "tensordict"}


class Channel(NamedTuple):
    put: Callable[[int], object]  # makes the message with this stamp, and sends it
    get: Callable[[], Any]


def installed(peers: Iterable[str]) -> list[str]:
    """Leaves out the peers whose library is missing. It imports the others, so that no trial has to."""
    found = []
    for peer in peers:
        try:
            importlib.import_module(_MODULES.get(peer, "torch"))
            found.append(peer)
        except ImportError as error:
            print(f"{peer} is left out: {error}")
    return found


def as_it_is(payload: Payload, put: Callable[[Any], object], get: Callable[[], Any]) -> Channel:
    make = payload.make
    return Channel(lambda stamp: put(make(stamp)), get)


def has_tensors(payload: Payload) -> bool:
    return isinstance(payload.parts(0)[0], torch.Tensor)


def message_bytes(payload: Payload) -> int:
    return sum(getattr(part, "nbytes", 0) for part in payload.parts(0))


def _as_arrays(payload: Payload, queue: Any) -> Channel:
    """Sends arrays that view the tensors, and turns them back into tensors without another copy."""
    if not has_tensors(payload):
        return as_it_is(payload, queue.put, queue.get)
    return Channel(
        lambda stamp: queue.put([part.numpy() for part in payload.parts(stamp)]),
        lambda: payload.join([torch.from_numpy(array) for array in queue.get()]),
    )


def stock(payload: Payload) -> Channel:
    """`multiprocessing.Queue` on stock torch, whose default strategy is `file_descriptor`."""
    queue = FORK.Queue(DEPTH)
    return as_it_is(payload, queue.put, queue.get)


def file_system(payload: Payload) -> Channel:
    torch.multiprocessing.set_sharing_strategy("file_system")
    return stock(payload)


def after_the_import(payload: Payload) -> Channel:
    import_torchshare()
    return stock(payload)


def torchshare_queue(payload: Payload) -> Channel:
    queue = import_torchshare().Queue(DEPTH)
    return as_it_is(payload, queue.put, queue.get)


def numpy_arrays(payload: Payload) -> Channel:
    return _as_arrays(payload, FORK.Queue(DEPTH))


def faster_fifo(payload: Payload) -> Channel:
    from faster_fifo import Queue

    return _as_arrays(payload, Queue(MIB + DEPTH * message_bytes(payload), maxsize=DEPTH))


def shared_buffers(payload: Payload) -> Channel:
    """Buffers of fixed shapes are shared beforehand. The producer fills the next set and sends its number."""
    sets = [[torch.as_tensor(part).share_memory_() for part in payload.parts(0)] for _ in range(IN_FLIGHT)]
    copy: Any = torch.Tensor.copy_
    if not has_tensors(payload):
        sets, copy = [[buffer.numpy() for buffer in buffers] for buffers in sets], numpy.copyto
    messages, numbers = list(map(payload.join, sets)), itertools.cycle(range(IN_FLIGHT))
    queue = FORK.Queue(DEPTH)

    def put(stamp: int) -> None:
        number = next(numbers)
        for buffer, part in zip(sets[number], payload.parts(stamp), strict=True):
            copy(buffer, part)
        queue.put(number)

    return Channel(put, lambda: messages[queue.get()])


def tensordict(payload: Payload) -> Channel:
    """The buffers are consolidated into one shared storage, under torch's `file_system` strategy."""
    from tensordict import TensorDict

    torch.multiprocessing.set_sharing_strategy("file_system")
    queue, names = FORK.Queue(DEPTH), [str(index) for index in range(len(payload.parts(0)))]

    def put(stamp: int) -> None:
        parts = TensorDict(dict(zip(names, payload.parts(stamp), strict=True)), [])
        queue.put(parts.consolidate(share_memory=True, metadata=True))

    return Channel(put, lambda: payload.join(list(map(queue.get().get, names))))


CHANNELS = {
    "torchshare": after_the_import,
    "torchshare.Queue": torchshare_queue,
    "stock": stock,
    "file_system": file_system,
    "numpy": numpy_arrays,
    "faster-fifo": faster_fifo,
    "buffers": shared_buffers,
    "tensordict": tensordict,
}


def spdl_source(payload: Payload) -> Callable[[], Any]:
    """SPDL has no queue. It runs a generator in a process of its own, which fills a pool of segments."""
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    # A trial is killed when it is done. So the segments lose their names as soon as both sides have mapped
    # them, and need no resource tracker.
    resource_tracker.register = resource_tracker.unregister = lambda *_: None
    pool = SharedMemorySegmentPool(message_bytes(payload) + (64 << 10), IN_FLIGHT)
    source = iterate_in_subprocess(
        lambda: map(payload.parts, itertools.count()), buffer_size=DEPTH, mp_context="fork", arena=pool
    )
    pool.unlink()
    parts = iter(source)
    atexit.register(lambda: (source, parts))  # This keeps them alive, since SPDL is slow to stop a source.
    return lambda: payload.join(next(parts))
