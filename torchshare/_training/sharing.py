"""Moves tensors, modules and optimizers to shared memory, in place: for `share()`, and for a Hogwild job."""

import dataclasses
import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._compat import probes
from .._compat.layouts import SPARSE, buffers, values_of
from .._compat.torch_names import LAZY, DisableTorchFunctionSubclass
from .._cuda.move import move_where_possible
from .._heap import storages
from .._pickling import Reduced
from .._sparse import steps as sparse_step
from .._system import interrupts
from .._system.mappings import Mappings
from ..errors import TorchShareError
from . import optimizers
from .foreign_optimizers import SharedState, parameters_of
from .reach import Item, Reach, walk

T = TypeVar("T")

# Memory that torch has borrowed, from an array or a file, is copied for forked workers up to this total.
MOST_BORROWED_BYTES = 64 << 20


class Contents(NamedTuple):
    """What a model holds, which may be a container of modules and tensors."""

    modules: list[nn.Module]
    optimizers: list[Optimizer]
    # By path, such as "model.head.weight". A tensor outside any module counts as a parameter.
    parameters: dict[str, Tensor]
    buffers: dict[str, Tensor]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.parameters | self.buffers

    def wait_for_gpus(self) -> None:
        """Return once this process has no work queued on the GPUs that hold the tensors."""
        for device in {tensor.device for tensor in self.tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)


def contents_of(obj: Any, name: str) -> Contents:
    return _contents([(name, obj)])


def _contents(roots: Iterable[Item]) -> Contents:
    found = Contents([], [], {}, {})
    for path, item in walk(roots, lambda path, obj: ((path + at, each) for at, each in _items_of(obj) or ())):
        if isinstance(item, nn.Module):
            found.modules.append(item)
            found.parameters.update(item.named_parameters(path))
            found.buffers.update(item.named_buffers(path, remove_duplicate=False))
        elif isinstance(item, Optimizer):
            found.optimizers.append(item)
        elif isinstance(item, Tensor):
            found.parameters[path] = item
    return found


def _items_of(obj: Any) -> Iterator[Item] | None:
    """What a container holds, each with its step in a path. None if `obj` is no container."""
    if isinstance(obj, nn.Module | type):
        return None
    if isinstance(obj, Mapping):
        return ((f"[{key!r}]", item) for key, item in obj.items())
    if isinstance(obj, list | tuple | set | frozenset | deque):
        return ((f"[{index}]", item) for index, item in enumerate(obj))
    if dataclasses.is_dataclass(obj):
        return ((f".{field.name}", getattr(obj, field.name, None)) for field in dataclasses.fields(obj))
    return None


def share(obj: T) -> T:
    """Move a tensor, a module, an optimizer or whatever holds them to shared memory, and return it.

    An optimizer's parameters are shared with it. State that it would make at its first step is made
    now, and no step is taken. Gradients stay private.
    """
    require_supported_torch()
    name = type(obj).__name__
    found = Reach({name: obj}, code=False, shallow=True).of_kind(Tensor | nn.Module | Optimizer)
    if isinstance(obj, Iterator) or (not found and _items_of(obj) is None):
        raise TypeError(f"share() takes a tensor, a module, an optimizer or what holds them, not {name}.")
    contents = contents_of(obj, name)
    named = set(map(id, [*contents.modules, *contents.optimizers, *contents.parameters.values()]))
    if others := [each for each in found if id(each) not in named]:
        contents = _contents([(name, obj), (f"(what the {name} holds)", others)])
    for optimizer, state in zip(contents.optimizers, share_contents(contents, whole=True), strict=True):
        optimizers.attach(optimizer, state)
    return obj


def require_supported_torch() -> None:
    if reason := probes.why_not("hogwild"):
        raise TorchShareError(
            f"hogwild and share do not work on this version of torch: {reason}. Install a version that "
            "torchshare supports."
        )


def share_contents(contents: Contents, whole: bool) -> list[SharedState]:
    """Share all of `contents`, and return the state of each of its optimizers.

    With `whole`, an optimizer is refused if a part of its state cannot be shared.
    """
    for optimizer in contents.optimizers:
        if reason := optimizers.why_unfit(optimizer):
            raise TorchShareError(reason)
    stepped = [parameter for optimizer in contents.optimizers for parameter in parameters_of(optimizer)]
    for path, tensor in [*contents.tensors.items(), *(("An optimizer's parameter", p) for p in stepped)]:
        if reason := _why_unfit(tensor):
            raise TorchShareError(f"{path} {reason}")
    states = [optimizers.make_state(optimizer, whole) for optimizer in contents.optimizers]
    tensors = [*contents.tensors.values(), *stepped, *(each for state in states for each in state.tensors)]
    tensors = list({id(tensor): tensor for tensor in tensors}.values())
    _move(tensors, contents.modules)
    keep_sparse_shared(tensors)
    for optimizer in contents.optimizers:
        optimizers.attach(optimizer, None)
    return states


def can_share(optimizer: Optimizer) -> bool:
    return not (optimizers.why_unfit(optimizer) or any(map(_why_unfit, parameters_of(optimizer))))


def keep_sparse_shared(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.layout in SPARSE and tensor.is_leaf:
            sparse_step.watch(tensor)


def _why_unfit(tensor: Tensor) -> str | None:
    if isinstance(tensor, LAZY):
        return "has no shape yet, so it cannot be shared: run one forward pass first."
    if not tensor.is_cpu and not tensor.is_cuda:
        return (
            f"is on the {tensor.device.type} device, whose memory cannot be shared: move it to the CPU or to "
            "CUDA first."
        )
    return None


def _move(tensors: list[Tensor], modules: list[nn.Module]) -> None:
    # Module.share_memory() would share the gradients too, and forked workers would then add into one.
    gradients = [(t, t.grad) for t in tensors if t.is_leaf and t.grad is not None]
    for tensor, _ in gradients:
        tensor.grad = None
    try:
        for tensor in tensors:
            tensor.share_memory_()
        for module in modules:
            module.share_memory()  # reaches what a module shares beyond parameters and buffers
        # This comes last, since an RNN's share_memory() packs its weights into torch's allocator again.
        move_where_possible([tensors, modules])
    finally:
        for tensor, gradient in gradients:
            was_shared = gradient.is_cpu and values_of(gradient).is_shared()
            tensor.grad = gradient.clone() if was_shared else gradient


def parts_of(tensor: Tensor) -> tuple[Tensor, ...]:
    """The strided tensors that hold a tensor's data, or none if it has no memory of its own."""
    with DisableTorchFunctionSubclass(), interrupts.suppress(RuntimeError):
        if not (_why_unfit(tensor) or tensor.is_mkldnn):
            parts = buffers(tensor)
            return parts if parts[-1].untyped_storage().data_ptr() else ()
    return ()


def checksum(tensor: Tensor) -> int:
    values = parts_of(tensor)[-1].detach()
    data = values.int_repr() if values.is_quantized else values.resolve_conj().resolve_neg()
    return zlib.crc32(data.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def share_before_fork(reach: Reach) -> list[Tensor]:
    """Share every tensor that the job reaches, as pickling does for a worker that is not forked.

    Returns the tensors that stay where they are, because their memory is borrowed and a copy could be huge.
    """
    borrowed: dict[torch.UntypedStorage, list[Tensor]] = {}
    with DisableTorchFunctionSubclass():
        for tensor in reach.of_kind(Tensor):
            for part in parts_of(tensor) if tensor.is_cpu else ():
                storage = part.untyped_storage()
                if storage.resizable():
                    part.share_memory_()
                elif not storage.is_shared() or storages.is_private_file(storage):
                    borrowed.setdefault(storage, []).append(tensor)
    for storage in reach.of_kind(torch.UntypedStorage):
        if storage.device.type == "cpu" and storage.resizable() and storage.data_ptr():
            storage.share_memory_()
    staying, room = [], MOST_BORROWED_BYTES
    for storage in sorted(_in_private_memory(borrowed), key=torch.UntypedStorage.nbytes):
        room -= storage.nbytes()
        if room < 0 or (storages.is_private_file(storage) and storages.move_in(storage) is None):
            staying += borrowed[storage]
        else:
            storage.share_memory_()
    return staying


def _in_private_memory(borrowed: Iterable[torch.UntypedStorage]) -> list[torch.UntypedStorage]:
    """Leaves out the storages that a fork shares by itself, such as those of a writable `numpy.memmap`."""
    borrowed = list(borrowed)
    with interrupts.suppress(OSError):
        place = Mappings().position_of if borrowed else None
        return [each for each in borrowed if not (place and (at := place(each.data_ptr())) and at.shared)]
    return borrowed


def in_writable_files(reach: Reach) -> dict[int, Reduced]:
    """By id, how to send each tensor of a writable `numpy.memmap` so that it stays in its file."""
    users: dict[torch.UntypedStorage, list[Tensor]] = {}
    with DisableTorchFunctionSubclass():
        for tensor in reach.of_kind(Tensor):
            for storage in (part.untyped_storage() for part in (parts_of(tensor) if tensor.is_cpu else ())):
                if not storage.resizable() and not storage.is_shared():
                    users.setdefault(storage, []).append(tensor)
    found: dict[int, Reduced] = {}
    mappings = Mappings() if users and os.path.exists("/proc/self/maps") else None
    for storage, tensors in users.items():
        at = mappings and mappings.position_of(storage.data_ptr())
        if at and at.shared and at.writable and os.path.isfile(at.path) and all(map(_is_only_data, tensors)):
            place = at.path, at.offset, storage.nbytes()
            for each in tensors:
                view = each.storage_offset(), each.shape, each.stride()
                found[id(each)] = _map_file, (*place, each.dtype, view)
    return found


def _is_only_data(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not vars(tensor)
    return is_plain and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())


def _map_file(path: str, offset: int, length: int, dtype: torch.dtype, view: tuple[Any, ...]) -> Tensor:
    storage = torch.from_numpy(numpy.memmap(path, "u1", "r+", offset, length)).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *view)
