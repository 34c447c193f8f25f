"""A value as it was built, which any process can load, and can pass on without running the user's code."""

import contextvars
import pickle
import socket
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import numpy
from torch import UntypedStorage

from .._heap import storages
from .._reducers import Reduced
from .._reducers.callables.by_value import ByValue
from .._reducers.frozen import Memory
from ..errors import TorchShareError
from .encoding import encode_and_hold

_loading: contextvars.ContextVar[list[UntypedStorage]] = contextvars.ContextVar("storages")


class Snapshot(NamedTuple):
    """A pickled value and its storages. Both are in shared memory, so they take no private memory."""

    message: Memory
    # Every storage that the message refers to. The message can be loaded many times. A ticket allows that in
    # any process that holds its block, so blocks are named by tickets, and are listed here to be held.
    # Torch's handles load only once, so the message refers to any other storage by its index in this list.
    storages: list[UntypedStorage]

    def load(self) -> Any:
        token = _loading.set(self.storages)
        try:
            return pickle.loads(numpy.asarray(self.message).data)
        finally:
            _loading.reset(token)


def take(value: object) -> Snapshot:
    """Take a snapshot of `value`, which moves its tensors to shared memory."""
    from .._reducers.callables.code import ValuePickler

    listed: list[UntypedStorage] = []

    def reduce_storage(storage: UntypedStorage) -> Reduced:
        listed.append(storage.share_memory_() if storage.device.type == "cpu" else storage)
        return make_storage, (len(listed) - 1,)

    def make_pickler(file: Any, protocol: int) -> ValuePickler:
        pickler = ValuePickler(file, protocol, {})
        pickler.dispatch_table.update(
            {UntypedStorage: reduce_storage, Connection: _refuse, socket.socket: _refuse}
        )
        return pickler

    data, blocks = encode_and_hold(ByValue(value, make_pickler))
    message = Memory.allocate(len(data))
    message.writable()[:] = numpy.frombuffer(data, numpy.uint8)
    return Snapshot(message, [*listed, *map(storages.storage_of, blocks)])


def make_storage(place: int) -> UntypedStorage:
    return _loading.get()[place]


def _refuse(end: object) -> NoReturn:
    raise TorchShareError(
        f"A {type(end).__name__} can be handed to one process only, so it cannot be shared by name. "
        "Wrap it in torchshare.Local(factory), which builds one in each process."
    )
