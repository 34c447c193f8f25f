"""Sends GPU memory from torch's allocator by torch's own route, CUDA IPC.

The functions of `torch.multiprocessing.reductions` export and open the memory. They are looked up at each
call, because other libraries replace them. A `Shipment` adds two things that they lack: the GPU's UUID, and
the memory's address, so that the sender can load its own message.

Each export makes a counter in shared memory, set to one. While a counter is above zero, the sender's torch
keeps the memory even if the storage is dropped. Torch counts down the counter of each export that it opens.
This module counts down that of an export which never reaches torch's rebuilding function.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions

from .._compat import cuda as torch_ipc
from .._compat.layouts import buffers
from .._pickling import message as _message
from ..errors import TorchShareError
from . import allocation as _allocation
from . import driver as _driver
from . import identity as _identity
from .identity import Place

_FINALIZER = "_torchshare_finalizer"


class Gpu(NamedTuple):
    uuid: str
    ordinal: int  # in the sender


class Shipment(NamedTuple):
    place: Place
    gpu: Gpu
    rebuild: Callable[..., Tensor]
    arguments: tuple[Any, ...]


def carries(storage: UntypedStorage) -> bool:
    """Whether another process may have `storage` by this route, or another library may use its memory."""
    if _allocation.containing(storage.data_ptr()) is not None:
        return False
    return _identity.find(_place_of(storage)) is not None or torch_ipc.has_other_users(storage)


def reduce_tensor(tensor: Tensor) -> tuple[Any, ...]:
    """Return exactly what torch reduces `tensor` to. If the message fails, the export is counted down."""
    with _identity.lock:
        reduced = reductions.reduce_tensor(tensor)
    for buffer in buffers(tensor):
        _keep_if_taken_back(buffer.untyped_storage())
    _message.current().on_failure(functools.partial(_count_down, reduced[1]))
    return reduced


def try_export(storage: UntypedStorage) -> None:
    """Raise what a send of `storage` would raise. Nothing stays pinned."""
    _count_down(reductions.reduce_tensor(as_bytes(storage))[1])


def send(storage: UntypedStorage) -> Shipment:
    rebuild, arguments = reduce_tensor(as_bytes(storage))
    place = _place_of(storage)
    with _identity.lock:
        _identity.remember(place, storage)
    return Shipment(place, gpu_of(storage), rebuild, arguments)


def receive(shipment: Shipment) -> UntypedStorage:
    try:
        device = device_of(shipment.gpu)
    except TorchShareError:
        _count_down(shipment.arguments)
        raise
    arguments = shipment.arguments
    if export := torch_ipc.export_in(arguments):
        if shipment.place.owner == _allocation.process_name():
            return _take_back(shipment.place, device, export)
        if isinstance(export.device, int):
            arguments = export._replace(device=device.index)
    try:
        return shipment.rebuild(*arguments).untyped_storage()
    except RuntimeError as error:
        raise TorchShareError(
            "Cannot receive a CUDA tensor through torch's IPC. The likely causes are that its sender has "
            "ended (keep it alive, or have it call torchshare.cuda.share first), or that this process does "
            f"not see GPU-{shipment.gpu.uuid} (add it to CUDA_VISIBLE_DEVICES). Torch says: {error}"
        ) from error


def receive_copy(shipment: Shipment) -> UntypedStorage:
    """Return a private copy. Wait until the copy is complete, because the sender may end right afterwards."""
    original = as_bytes(receive(shipment))
    copy = original.clone()
    torch.cuda.synchronize(copy.device)
    return copy.untyped_storage()


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(
        storage, 0, (storage.nbytes(),), (1,)
    )


def gpu_of(storage: UntypedStorage) -> Gpu:
    return Gpu(_visible_gpus()[storage.device.index], storage.device.index)


def device_of(gpu: Gpu) -> torch.device:
    """Return the device with the GPU's UUID here. If there is none, use the sender's ordinal, like torch."""
    _driver.refuse_if_forked("receive a CUDA tensor")
    matches = [ordinal for ordinal, uuid in enumerate(_visible_gpus()) if uuid == gpu.uuid]
    return torch.device("cuda", matches[0] if matches and gpu.ordinal not in matches else gpu.ordinal)


@functools.cache
def _visible_gpus() -> list[str]:
    # Ask torch and not the driver, because this route also serves ROCm and installations without the
    # extension.
    if not torch.cuda.is_available():
        return []
    torch.cuda.init()  # Before this call, torch counts the devices without asking the CUDA runtime.
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [str(getattr(properties, "uuid", "unknown")) for properties in found]


def _place_of(storage: UntypedStorage) -> Place:
    return Place(_allocation.process_name(), storage.data_ptr(), storage.nbytes())


def _take_back(place: Place, device: torch.device, export: torch_ipc.Export) -> UntypedStorage:
    """Return the storage for a shipment that this process itself has sent.

    CUDA does not open a handle in the process that made it, so the storage is found by its address.
    """
    storage = _identity.find(place)
    if storage is not None:
        torch_ipc.count_down(export)
        return storage
    # The storage has been dropped, but the counter has kept its memory where it was. The new storage is not
    # remembered, because on older torch a weak reference to it would keep its finalizer from running.
    storage = torch_ipc.storage_at(place.start, device, place.nbytes)
    vars(storage)[_FINALIZER] = weakref.finalize(storage, torch_ipc.count_down, export)
    return storage


def _keep_if_taken_back(storage: UntypedStorage) -> None:
    """If `_take_back` made `storage`, keep its memory until this process ends.

    Such a storage does not own its memory, so sending it again does not make torch keep the memory for the
    receiver. Without the finalizer, the counter of the first export stays above zero and keeps it instead.
    """
    if finalizer := vars(storage).pop(_FINALIZER, None):
        finalizer.detach()


def _count_down(arguments: tuple[Any, ...]) -> None:
    if export := torch_ipc.export_in(arguments):
        torch_ipc.count_down(export)
        return
    for argument in arguments:  # torch reduces a sparse tensor to the arguments of each of its buffers
        if type(argument) is tuple:
            _count_down(argument)
