"""GPU memory that torchshare allocates (the native route), and how it crosses to another process.

Pickling an allocation waits for the device and issues a ticket, which holds the allocation in the sender.
Loading the message hands the ticket back over the sender's socket, in exchange for the descriptor if the
receiver has not mapped the allocation yet. From then on the receiver does not need the sender.

All storages in an allocation share one `Allocation` object, which the pickler's memo pickles only once in a
message. So sending a model costs one exchange for each allocation, not one for each parameter.
"""

import itertools
import os
import struct
from typing import NamedTuple

from .._pickling import Reduced
from .._pickling.message import SKIPPED, Message, current
from .._system import forks, handover, interrupts
from .._system.weak import WeakValues
from ..errors import MessageExpired, TorchShareError
from . import driver

_REQUEST = struct.Struct("Q16s?")  # the ticket's number, the allocation's id, whether to send the descriptor


class Ticket(NamedTuple):
    sender: str
    number: int
    id: bytes
    gpu: str
    size: int


class Allocation:
    """Keeps one allocation mapped in this process."""

    def __init__(self, mapped: driver.Mapped) -> None:
        self.handle, self.id, self.device, self.address, self.size = mapped

    def __reduce__(self) -> Reduced:
        message = current()
        return message.effect(self._issue_ticket, message, instead=SKIPPED)

    def _issue_ticket(self, message: Message) -> Reduced:
        gpu = driver.devices()[self.device].uuid
        driver.native().synchronize(self.device)
        # Export the descriptor while pickling, so that a failure is raised in the sender.
        driver.native().descriptor(self.handle)
        handover.offer(_name, _provide)
        number = next(_numbers)
        message.on_failure(lambda: _unread.pop(number, None))
        _unread[number] = self
        return _arrive, (Ticket(_name, number, self.id, gpu, self.size),)


_objects: WeakValues[Allocation] = WeakValues()
_unread: dict[int, Allocation] = {}
_numbers = itertools.count()
_name = ""


def process_name() -> str:
    """Return a name that no other process has, not even one that gets the same pid later."""
    return _name


def create(device: int, size: int) -> Allocation:
    return _object_for(driver.native().create(os.urandom(16), device, size))


def find(id: bytes) -> Allocation | None:
    mapped = driver.native().find(id)
    return _object_for(mapped) if mapped else None


def containing(address: int) -> Allocation | None:
    mapped = driver.extension.containing(address) if driver.extension else None
    return _object_for(mapped) if mapped else None


def contains(address: int) -> bool:
    return driver.extension is not None and driver.extension.containing(address) is not None


def renew(allocation: Allocation) -> None:
    """Make a message that is being pickled wait for the device again when it next meets this allocation.

    The next look-up gives another `Allocation` object, which the pickler's memo does not know.
    """
    _objects.pop(allocation.id)


def _object_for(mapped: driver.Mapped) -> Allocation:
    allocation = Allocation(mapped)
    return _objects.setdefault(allocation.id, allocation)


def _provide(request: bytes) -> int | None:
    number, id, wants_descriptor = _REQUEST.unpack(request)
    allocation = _unread.pop(number, None) or find(id)  # a message may be loaded more than once
    if allocation is None or not wants_descriptor:
        return None
    return os.dup(driver.native().descriptor(allocation.handle))


def _arrive(ticket: Ticket) -> Allocation:
    try:
        driver.refuse_if_forked("receive a CUDA tensor")
        device = driver.ordinal_of(ticket.gpu, [device.uuid for device in driver.devices()])
    except TorchShareError:
        _hand_back(ticket)
        raise
    if known := find(ticket.id):
        _hand_back(ticket)
        return known
    descriptor = _exchange(ticket)
    try:
        return _object_for(driver.native().attach(ticket.id, device, ticket.size, descriptor))
    finally:
        os.close(descriptor)


def _hand_back(ticket: Ticket) -> None:
    if ticket.sender == _name:
        _unread.pop(ticket.number, None)
        return
    with interrupts.suppress(OSError):  # a sender that has ended holds nothing
        handover.fetch(ticket.sender, _REQUEST.pack(ticket.number, ticket.id, False))


def _exchange(ticket: Ticket) -> int:
    try:
        descriptor = handover.fetch(ticket.sender, _REQUEST.pack(ticket.number, ticket.id, True))
    except ConnectionError as error:
        interrupts.reraise(error)
        raise MessageExpired(
            "Cannot receive a CUDA tensor: its sender has ended. GPU memory is handed over when the message "
            "is read, so keep the sender alive until then; the tensor outlives it afterwards."
        ) from error
    except OSError as error:
        interrupts.reraise(error)
        raise TorchShareError(f"Cannot fetch a CUDA tensor from its sender: {error}.") from error
    if descriptor is None:
        raise MessageExpired(
            "Cannot receive a CUDA tensor: this message was loaded before, and its sender has released the "
            "memory since. Send the tensor once for each receiver."
        )
    return descriptor


def _become_new_process() -> None:
    global _name
    _name = f"gpu-{os.urandom(16).hex()}"
    _unread.clear()


_become_new_process()
forks.in_child(_become_new_process)
