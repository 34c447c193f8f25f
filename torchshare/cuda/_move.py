"""Moves CUDA storages from torch's allocator to torchshare's allocations."""

import dataclasses
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set, ValuesView

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .._config import options
from .._layouts import buffers
from ..errors import TorchShareError, TorchShareWarning
from . import _allocation, _driver, _identity, _ipc, _storages

# A batch is in memory twice while it moves, so this bounds the extra memory that a large model needs.
_BATCH_BYTES = 256 << 20
_CONTAINERS = list, tuple, deque, Set, ValuesView
_Leaf = torch.Tensor | torch.UntypedStorage


@dataclasses.dataclass
class _Group:
    """A storage, and the tensors or bare storages through which it was found."""

    storage: torch.UntypedStorage
    users: list[_Leaf]


def move(obj: object) -> None:
    if isinstance(obj, Iterator):  # model.parameters()
        obj = list(obj)
    if not isinstance(obj, (torch.Tensor, torch.UntypedStorage, torch.nn.Module, Mapping, *_CONTAINERS)):
        raise TypeError(
            f"torchshare.cuda.share takes a tensor, a module or a container, not {type(obj).__name__}."
        )
    leaves = [leaf for leaf in _leaves(obj) if leaf.device.type == "cuda"]
    if not leaves:
        return
    _driver.refuse_if_forked("share a CUDA tensor")
    with _identity.lock:
        for device, groups in _plan(leaves).items():
            while groups:
                _report_views_left_behind(_move_batch(device, _take_batch(groups)))


def move_if_possible(storage: torch.UntypedStorage) -> None:
    if _driver.supports(storage.device) and _obstacle(_Group(storage, [storage])) is None:
        move(storage)


def _leaves(root: object) -> Iterator[_Leaf]:
    seen: dict[int, object] = {}
    waiting = deque([root])
    while waiting:
        obj = waiting.popleft()
        if id(obj) in seen or torch.nn.parameter.is_lazy(obj):  # type: ignore[arg-type]
            continue
        seen[id(obj)] = obj
        if isinstance(obj, _Leaf) and not hasattr(obj, "__tensor_flatten__"):
            yield obj
        waiting.extend(_children(obj))


def _children(obj: object) -> Iterable[object]:
    if isinstance(obj, torch.Tensor):
        if hasattr(obj, "__tensor_flatten__"):  # a wrapper, with no memory of its own
            return [getattr(obj, name) for name in obj.__tensor_flatten__()[0]]
        return [obj._base]
    if isinstance(obj, torch.nn.Module):
        return [*vars(obj).values(), *obj.parameters(False), *obj.buffers(False), *obj.children()]
    if isinstance(obj, Mapping):
        return obj.values()
    return obj if isinstance(obj, _CONTAINERS) else ()


def _storages_of(leaf: _Leaf) -> list[torch.UntypedStorage]:
    if isinstance(leaf, torch.UntypedStorage):
        return [leaf]
    return [part.untyped_storage() for part in buffers(leaf)]


def _plan(leaves: list[_Leaf]) -> dict[int, deque[_Group]]:
    """What has to move, by device. Any refusal comes from here, before anything has moved."""
    groups: dict[int, _Group] = {}
    for leaf in leaves:
        for storage in _storages_of(leaf):
            if storage.nbytes() and _allocation.containing(storage.data_ptr()) is None:
                groups.setdefault(storage._cdata, _Group(storage, [])).users.append(leaf)
    devices = {group.storage.device for group in groups.values()}
    plan: dict[int, deque[_Group]] = {_driver.require(device): deque() for device in devices}
    obstacles = set()
    for group in groups.values():
        if obstacle := _obstacle(group):
            obstacles.add(obstacle)
        else:
            plan[group.storage.device.index].append(group)
    for obstacle in obstacles:
        _complain(
            f"A CUDA tensor stays in torch's allocator, and lives only as long as its sender: {obstacle}"
        )
    return plan


def _can_swap() -> bool:
    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def _obstacle(group: _Group) -> str | None:
    if _ipc.carries(group.storage):
        return (
            "it has crossed to or from another process, which a move would cut off. Share it before sending."
        )
    if not _can_swap() and not all(map(_can_rebind, group.users)):
        return "moving a sparse or nested tensor, or a bare storage, takes torch 2.12 or later."
    return None


def _can_rebind(user: _Leaf) -> bool:
    return isinstance(user, torch.Tensor) and user.layout == torch.strided and not user.is_nested


def _take_batch(groups: deque[_Group]) -> list[_Group]:
    batch = [groups.popleft()]
    room = _BATCH_BYTES - batch[0].storage.nbytes()
    while groups and (room := room - groups[0].storage.nbytes()) >= 0:
        batch.append(groups.popleft())
    return batch


def _move_batch(device: int, batch: list[_Group]) -> list[StorageWeakRef]:
    """Return the storages that were replaced and not moved in place."""
    targets = _storages.allocate(device, [group.storage.nbytes() for group in batch])
    _driver.native().synchronize(device)  # another stream may still be writing the old memory
    for group, target in zip(batch, targets, strict=True):
        target.copy_(group.storage)
    _driver.native().synchronize(device)  # and any stream may use either memory from here on
    for group, target in zip(batch, targets, strict=True):
        if _can_swap():
            group.storage._swap_data_ptr_(target)  # type: ignore[attr-defined]
        else:
            _rebind(group.users, target)
    return [] if _can_swap() else [StorageWeakRef(group.storage) for group in batch]


def _rebind(users: list[_Leaf], storage: torch.UntypedStorage) -> None:
    for tensor in users:
        assert isinstance(tensor, torch.Tensor)
        # Below autograd, since the values stay as they are: a graph that saved the tensor is still good.
        with torch.inference_mode(tensor.is_inference()), torch._C._AutoDispatchBelowADInplaceOrView():
            tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _report_views_left_behind(replaced: list[StorageWeakRef]) -> None:
    if not all(storage.expired() for storage in replaced):
        _complain(
            "A view of a moved CUDA tensor was not passed to torchshare.cuda.share, and no longer sees its "
            "writes. Pass all views in one call, or use torch 2.12 or later, where they follow."
        )


def _complain(text: str) -> None:
    if options.strict:
        raise TorchShareError(text)
    warnings.warn(text, TorchShareWarning, stacklevel=5)
