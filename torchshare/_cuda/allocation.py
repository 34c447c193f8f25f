"""GPU memory that torchshare allocates (the native route), and how it crosses to another process.

Pickling an allocation waits for the device and issues a ticket, which holds the allocation in the sender.
Loading the message hands the ticket back over the sender's socket, in exchange for the descriptor if the
receiver has not mapped the allocation yet. From then on the receiver does not need the sender.

All storages in an allocation share one `Allocation` object, which the pickler's memo pickles only once in a
message. So sending a model costs one exchange for each allocation, not one for each parameter.
"""

import contextlib
import itertools
import os
import secrets
import struct
import weakref
from typing import Any, NamedTuple

from .._pickling import message as _message
from .._system import forks, handover
from ..errors import MessageExpired, TorchShareError
from . import driver as _driver

_REQUEST = struct.Struct("Q16s?")  # the ticket's number, the allocation's id, whether to send the descriptor


class Ticket(NamedTuple):
    sender: str
    number: int
    id: bytes
    gpu: str
    size: int


class Allocation:
    """Keeps one allocation mapped in this process."""

    def __init__(self, mapped: _driver.Mapped) -> None:
        self.handle, self.id, self.device, self.address, self.size = mapped

    def __reduce__(self) -> tuple[Any, ...]:
        message = _message.current()
        if message.dry:
            return object, ()
        gpu = _driver.devices()[self.device].uuid
        _driver.native().synchronize(self.device)
        # Export the descriptor while pickling, so that a failure is raised in the sender.
        _driver.native().descriptor(self.handle)
        handover.offer(_name, _provide)
        number = next(_numbers)
        message.on_failure(lambda: _unread.pop(number, None))
        _unread[number] = self
        return _arrive, (Ticket(_name, number, self.id, gpu, self.size),)


_objects: weakref.WeakValueDictionary[bytes, Allocation] = weakref.WeakValueDictionary()
_unread: dict[int, Allocation] = {}
_numbers = itertools.count()
_name = ""


def process_name() -> str:
    """Return a name that no other process has, not even one that gets the same pid later."""
    return _name


def create(device: int, size: int) -> Allocation:
    return _object_for(_driver.native().create(secrets.token_bytes(16), device, size))


def find(id: bytes) -> Allocation | None:
    mapped = _driver.native().find(id)
    return _object_for(mapped) if mapped else None


def containing(address: int) -> Allocation | None:
    mapped = _driver.extension.containing(address) if _driver.extension else None
    return _object_for(mapped) if mapped else None


def renew(allocation: Allocation) -> None:
    """Make a message that is being pickled wait for the device again when it next meets this allocation.

    The next look-up gives another `Allocation` object, which the pickler's memo does not know.
    """
    _objects.pop(allocation.id, None)


def _object_for(mapped: _driver.Mapped) -> Allocation:
    allocation = Allocation(mapped)
    return _objects.setdefault(allocation.id, allocation)


def _provide(request: bytes) -> int | None:
    number, id, wants_descriptor = _REQUEST.unpack(request)
    allocation = _unread.pop(number, None) or find(id)  # a message may be loaded more than once
    if allocation is None or not wants_descriptor:
        return None
    return os.dup(_driver.native().descriptor(allocation.handle))


def _arrive(ticket: Ticket) -> Allocation:
    try:
        _driver.refuse_if_forked("receive a CUDA tensor")
        device = _driver.ordinal_of(ticket.gpu, [device.uuid for device in _driver.devices()])
    except TorchShareError:
        _hand_back(ticket)
        raise
    if known := find(ticket.id):
        _hand_back(ticket)
        return known
    descriptor = _exchange(ticket)
    try:
        return _object_for(_driver.native().attach(ticket.id, device, ticket.size, descriptor))
    finally:
        os.close(descriptor)


def _hand_back(ticket: Ticket) -> None:
    if ticket.sender == _name:
        _unread.pop(ticket.number, None)
        return
    with contextlib.suppress(OSError):  # a sender that has ended holds nothing
        handover.fetch(ticket.sender, _REQUEST.pack(ticket.number, ticket.id, False))


def _exchange(ticket: Ticket) -> int:
    try:
        descriptor = handover.fetch(ticket.sender, _REQUEST.pack(ticket.number, ticket.id, True))
    except ConnectionError as error:
        raise MessageExpired(
            "Cannot receive a CUDA tensor: its sender has ended. GPU memory is handed over when the message "
            "is read, so keep the sender alive until then; the tensor outlives it afterwards."
        ) from error
    except OSError as error:
        raise TorchShareError(f"Cannot fetch a CUDA tensor from its sender: {error}.") from error
    if descriptor is None:
        raise MessageExpired(
            "Cannot receive a CUDA tensor: this message was loaded before, and its sender has released the "
            "memory since. Send the tensor once for each receiver."
        )
    return descriptor


def _become_new_process() -> None:
    global _name
    _name = f"gpu-{secrets.token_hex(16)}"
    _unread.clear()


_become_new_process()
forks.in_child(_become_new_process)
