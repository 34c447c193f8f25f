"""Moves CUDA storages from torch's allocator to torchshare's allocations."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set, ValuesView

import torch

from .._compat import storages as torch_storages
from .._compat.cuda import has_other_users
from .._compat.layouts import buffers
from .._compat.torch_names import LAZY
from ..errors import TorchShareError
from . import allocations, driver, identity, storages

# Storages move in batches of this size. A batch is in memory twice while it moves, so this bounds the extra
# memory that moving a large model needs.
_BATCH_BYTES = 256 << 20
_CONTAINERS = list, tuple, deque, Set, ValuesView
_Leaf = torch.Tensor | torch.UntypedStorage


def move(obj: object) -> None:
    """Move the CUDA storages of `obj`. If one of them cannot be moved, raise before any has moved."""
    with identity.lock:
        found = _unmoved(obj)
        for device in {storage.device for storage in found}:
            driver.require(device)
        for storage in found:
            if obstacle := _obstacle(storage):
                raise TorchShareError(f"Cannot share a CUDA tensor: {obstacle}")
        _move_all(found)


def move_where_possible(obj: object) -> None:
    """Move the CUDA storages of `obj` that can be moved. The others can still go by torch's IPC."""
    with identity.lock:
        found = _unmoved(obj)
        supported = set(filter(driver.supports, {storage.device for storage in found}))
        _move_all([storage for storage in found if storage.device in supported and not _obstacle(storage)])


def _unmoved(obj: object) -> list[torch.UntypedStorage]:
    if isinstance(obj, Iterator):  # such as model.parameters()
        obj = list(obj)
    if not isinstance(obj, (torch.Tensor, torch.UntypedStorage, torch.nn.Module, Mapping, *_CONTAINERS)):
        raise TypeError(
            f"torchshare.cuda.share takes a tensor, a module or a container, not {type(obj).__name__}."
        )
    leaves = [leaf for leaf in _leaves(obj) if leaf.device.type == "cuda"]
    if leaves:
        driver.refuse_if_forked("share a CUDA tensor")
    found = {storage._cdata: storage for leaf in leaves for storage in _storages_of(leaf)}
    return [it for it in found.values() if it.nbytes() and not allocations.contains(it.data_ptr())]


def _leaves(root: object) -> Iterator[_Leaf]:
    seen: dict[int, object] = {}
    waiting = deque([root])
    while waiting:
        obj = waiting.popleft()
        if id(obj) in seen or isinstance(obj, LAZY):
            continue
        seen[id(obj)] = obj
        if isinstance(obj, _Leaf) and not hasattr(obj, "__tensor_flatten__"):
            yield obj
        waiting.extend(_children(obj))


def _children(obj: object) -> Iterable[object]:
    if isinstance(obj, torch.Tensor):
        if hasattr(obj, "__tensor_flatten__"):  # a wrapper, with no memory of its own
            return [getattr(obj, name) for name in obj.__tensor_flatten__()[0]]
        return vars(obj).values()
    if isinstance(obj, torch.optim.Optimizer):
        return obj.state, obj.param_groups
    if isinstance(obj, torch.nn.Module):
        return [*vars(obj).values(), *obj.parameters(False), *obj.buffers(False), *obj.children()]
    if isinstance(obj, Mapping):
        return obj.values()
    return obj if isinstance(obj, _CONTAINERS) else ()


def _storages_of(leaf: _Leaf) -> list[torch.UntypedStorage]:
    if isinstance(leaf, torch.UntypedStorage):
        return [leaf]
    return [part.untyped_storage() for part in buffers(leaf)]


def _obstacle(storage: torch.UntypedStorage) -> str | None:
    if torch_storages.swap is None:
        return "this torch cannot move a storage in place. Run `python -m torchshare doctor`."
    if has_other_users(storage):
        return (
            "it has crossed to or from another process, or its memory is another library's, and a move would "
            "cut the other user off. Share it before sending, or share a clone()."
        )
    return None


def _move_all(found: list[torch.UntypedStorage]) -> None:
    for device in {storage.device.index for storage in found}:
        waiting = deque(storage for storage in found if storage.device.index == device)
        while waiting:
            _move_batch(device, _take_batch(waiting))


def _take_batch(waiting: deque[torch.UntypedStorage]) -> list[torch.UntypedStorage]:
    batch = [waiting.popleft()]
    room = _BATCH_BYTES - batch[0].nbytes()
    while waiting and (room := room - waiting[0].nbytes()) >= 0:
        batch.append(waiting.popleft())
    return batch


def _move_batch(device: int, batch: list[torch.UntypedStorage]) -> None:
    assert torch_storages.swap is not None
    targets = storages.allocate(device, [storage.nbytes() for storage in batch])
    driver.native().synchronize(device)  # Another stream may still be writing the old memory.
    for storage, target in zip(batch, targets, strict=True):
        target.copy_(storage)
    # Wait for the copies: after the swap, any stream may use the target or reuse the old memory.
    driver.native().synchronize(device)
    for storage, target in zip(batch, targets, strict=True):
        torch_storages.swap(storage, target)
