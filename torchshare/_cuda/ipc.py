"""Sends GPU memory from torch's allocator by torch's own route, CUDA IPC.

Torch exports and opens the memory. A message adds two things that torch's export lacks: the GPU's UUID, and
the memory's address, so that the sender can load its own message. If a library has replaced
`reductions.reduce_tensor`, that function makes the export, and the one that it returns opens it.

Each export makes a counter in shared memory, set to one. While a counter is above zero, the sender's torch
keeps the memory even if the storage is dropped. Torch counts down the counter of each export that it opens.
This module counts down that of an export which is never opened.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing import reductions

from .._compat import cuda as torch_cuda
from .._compat.cuda import Export
from .._pickling import Reduced
from .._pickling.message import SKIPPED, Message
from .._system import interrupts
from ..errors import TorchShareError
from . import allocations, driver, gpus, identity
from .identity import Place

_Rebuild = Callable[..., Tensor] | None  # A library's function that opens its export.

_FINALIZER = "_torchshare_finalizer"
_RECEIVED = "Attempted to send CUDA tensor received from another process"  # Torch's own words.


def reduce_tensor(tensor: Tensor, storages: list[UntypedStorage], message: Message) -> Reduced:
    """Return exactly what torch reduces `tensor` to. `storages` are those of its buffers."""
    for storage in storages:
        _refuse_unsendable(storage)
    return message.effect(_send_tensor, tensor, message, instead=SKIPPED)


def _send_tensor(tensor: Tensor, message: Message) -> Reduced:
    with identity.lock:
        reduced = reductions.reduce_tensor(tensor)
    message.on_failure(functools.partial(torch_cuda.count_down, reduced[1]))
    return reduced


def send(storage: UntypedStorage, message: Message) -> tuple[Any, ...]:
    """Return the arguments of `receive`."""
    _refuse_unsendable(storage)
    return message.effect(_send, storage, message, instead=())


def _send(storage: UntypedStorage, message: Message) -> tuple[Any, ...]:
    place = allocations.process_name(), storage.data_ptr(), storage.nbytes()
    with identity.lock:
        rebuild, exported = _export(storage)
        message.on_failure(functools.partial(torch_cuda.count_down, exported))
        identity.remember(place, storage)
    return place, gpus.name_of(storage.device.index), rebuild, exported


def receive(place: Place, gpu: gpus.Name, rebuild: _Rebuild, exported: Export) -> UntypedStorage:
    try:
        device = gpus.device_of(gpu)
        if place[0] == allocations.process_name():
            return _take_back(place, device, exported)
        if rebuild is None:
            return torch_cuda.open_export(exported, device.index)
        return rebuild(*torch_cuda.with_ordinal(exported, device.index)).untyped_storage()
    except RuntimeError as error:
        torch_cuda.count_down(exported)
        interrupts.reraise(error)
        if isinstance(error, TorchShareError):
            raise
        raise TorchShareError(
            "Cannot receive a CUDA tensor through torch's IPC. The likely causes are that its sender has "
            "ended (keep it alive, or have it call torchshare.cuda.share first), or that this process does "
            f"not see GPU-{gpu[0]} (add it to CUDA_VISIBLE_DEVICES). Torch says: {error}"
        ) from error


def _refuse_unsendable(storage: UntypedStorage) -> None:
    """Raise what an export would, and change nothing, so that a trial run finds the error too."""
    driver.refuse_if_forked("send a CUDA tensor")
    if storage.resizable() and _allocator_exports():
        return
    if _FINALIZER in vars(storage):  # It does not own its memory, so an export would not keep that.
        raise _cannot_send_on()
    try:  # Only an export tells whether torch can export memory that is not from its usual allocator.
        torch_cuda.count_down(_export(storage)[1])
    except RuntimeError as error:
        if _RECEIVED in str(error):
            raise _cannot_send_on() from None
        raise


@functools.cache
def _allocator_exports() -> bool:
    return torch.cuda.get_allocator_backend() == "native"


def _cannot_send_on() -> TorchShareError:
    return TorchShareError(
        f"{_RECEIVED}, which torch's IPC cannot do. Send tensor.clone(), or call torchshare.cuda.share on it "
        "in the process that made it: then any holder can send it on."
    )


def _export(storage: UntypedStorage) -> tuple[_Rebuild, Export]:
    reduce = reductions.reduce_tensor
    if getattr(reduce, "__globals__", None) is reductions.__dict__:
        # The same export as that of `reduce_tensor`, which takes twice as long.
        return None, torch_cuda.export(storage)
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return reduce(as_bytes.set_(storage, 0, (storage.nbytes(),), (1,)))


def _take_back(place: Place, device: torch.device, exported: Export) -> UntypedStorage:
    """Return the storage for a message that this process itself has sent.

    CUDA does not open a handle in the process that made it, so the storage is found by its address.
    """
    with identity.lock:
        storage = identity.find(place)
    if storage is not None:
        torch_cuda.count_down(exported)
        return storage
    # The storage has been dropped, but the counter has kept its memory where it was. The new storage is not
    # remembered, because on older torch a weak reference to it would keep its finalizer from running.
    _, address, nbytes = place
    storage = torch_cuda.storage_at(address, device, nbytes)
    vars(storage)[_FINALIZER] = weakref.finalize(storage, torch_cuda.count_down, exported)
    return storage
