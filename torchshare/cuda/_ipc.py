"""Torch's own route, for memory from its allocator.

Each send makes a counter in shared memory, set to one. While a counter is above zero, the sender's torch
keeps the memory even if the storage is dropped. So every parcel is counted down exactly once: by the storage
that it becomes, or here if it becomes none.
"""

import functools
import weakref
from typing import NamedTuple

import torch

from .. import _message
from ..errors import TorchShareError
from . import _allocation, _driver, _identity
from ._identity import Place


class Export(NamedTuple):
    """What `_share_cuda_` returns and `_new_shared_cuda` takes, after the device."""

    handle: bytes
    nbytes: int
    offset: int
    counter_file: bytes
    counter_offset: int
    event: bytes
    event_recorded: bool


class Parcel(NamedTuple):
    place: Place
    gpu: str
    export: Export


# Both by the identity of the storage.
_sent = _identity.Storages()
_received = _identity.Storages()


def carries(storage: torch.UntypedStorage) -> bool:
    """Whether `storage` has been sent or received on this route, so that another process may use it."""
    return any(table.get(storage._cdata) is not None for table in (_sent, _received))


def gpu_of(storage: torch.UntypedStorage) -> str:
    return _visible_gpus()[storage.device.index]


def send(storage: torch.UntypedStorage) -> Parcel:
    if _received.get(storage._cdata) is not None:
        raise TorchShareError(
            "Cannot send a CUDA tensor that was itself received through torch's IPC. Send tensor.clone(), or "
            "call torchshare.cuda.share on it in the process that made it: then any holder can send it on."
        )
    gpu = gpu_of(storage)
    with _identity.lock:
        export = Export(*storage._share_cuda_()[1:])
        _message.current().on_failure(lambda: _count_down(export))
        place = Place(_allocation.process_name(), storage.data_ptr(), export.nbytes)
        _sent.add(storage._cdata, storage)
        _identity.by_place.add(place, storage)
    return Parcel(place, gpu, export)


def receive(parcel: Parcel) -> torch.UntypedStorage:
    taken_over = False
    try:
        device = device_of(parcel.gpu)
        with _identity.lock:
            storage = _identity.by_place.get(parcel.place)
            if storage is None:
                storage = _open(parcel, device)
                taken_over = True
                _received.add(storage._cdata, storage)
                _identity.by_place.add(parcel.place, storage)
                return storage
        _wait_for_sender(parcel, device)
        return storage
    finally:
        if not taken_over:
            _count_down(parcel.export)


def device_of(gpu: str) -> torch.device:
    """The device that has the UUID `gpu` in this process."""
    _driver.refuse_if_forked("receive a CUDA tensor")
    return torch.device("cuda", _driver.ordinal_of(gpu, _visible_gpus()))


@functools.cache
def _visible_gpus() -> list[str]:
    # Asks torch and not the driver: this route also serves ROCm, and installations without the extension.
    if not torch.cuda.is_available():
        return []
    torch.cuda.init()  # until then, torch counts devices by other means than the runtime's
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]


def _is_own(parcel: Parcel) -> bool:
    return parcel.place.owner == _allocation.process_name()


def _open(parcel: Parcel, device: torch.device) -> torch.UntypedStorage:
    if _is_own(parcel):
        # CUDA does not open a handle in the process that made it. The storage is gone, but the counter
        # has kept its memory where it was.
        place = parcel.place
        storage = torch._C._construct_storage_from_data_pointer(place.start, device, place.nbytes)
        weakref.finalize(storage, _count_down, parcel.export)
        return storage  # type: ignore[return-value]
    try:
        return torch.UntypedStorage._new_shared_cuda(device.index, *parcel.export)
    except RuntimeError as error:
        raise TorchShareError(
            "Cannot receive a CUDA tensor through torch's IPC. The likely cause is that its sender has "
            f"ended: keep it alive, or have it call torchshare.cuda.share first. Torch says: {error}"
        ) from error


def _wait_for_sender(parcel: Parcel, device: torch.device) -> None:
    # Opening a storage waits for the writes that were pending when it was sent. One that is open already
    # must wait too, and on the host, since the event may be destroyed once the parcel is counted down.
    if parcel.export.event_recorded and not _is_own(parcel):
        torch.cuda.Event.from_ipc_handle(device, parcel.export.event).synchronize()


def _count_down(export: Export) -> None:
    torch.UntypedStorage._release_ipc_counter_cuda(export.counter_file, export.counter_offset)
