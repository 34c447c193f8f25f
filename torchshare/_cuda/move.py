"""Moves CUDA storages from torch's allocator to torchshare's allocations."""

import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set, ValuesView

import torch

from .._compat import storages as torch_storages
from .._compat.layouts import buffers
from .._compat.torch_names import LAZY
from .._config import options
from ..errors import TorchShareError, TorchShareWarning
from . import allocation as _allocation
from . import driver as _driver
from . import identity as _identity
from . import ipc as _ipc
from . import storages as _storages

# Storages move in batches of this size. A batch is in memory twice while it moves, so this bounds the extra
# memory that moving a large model needs.
_BATCH_BYTES = 256 << 20
_CONTAINERS = list, tuple, deque, Set, ValuesView
_Leaf = torch.Tensor | torch.UntypedStorage


def move(obj: object) -> None:
    if isinstance(obj, Iterator):  # such as model.parameters()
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
        for device, storages in _plan(leaves).items():
            while storages:
                _move_batch(device, _take_batch(storages))


def move_if_possible(storage: torch.UntypedStorage) -> None:
    if _driver.supports(storage.device) and _obstacle(storage) is None:
        move(storage)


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
        return ()
    if isinstance(obj, torch.nn.Module):
        return [*vars(obj).values(), *obj.parameters(False), *obj.buffers(False), *obj.children()]
    if isinstance(obj, Mapping):
        return obj.values()
    return obj if isinstance(obj, _CONTAINERS) else ()


def _storages_of(leaf: _Leaf) -> list[torch.UntypedStorage]:
    if isinstance(leaf, torch.UntypedStorage):
        return [leaf]
    return [part.untyped_storage() for part in buffers(leaf)]


def _plan(leaves: list[_Leaf]) -> dict[int, deque[torch.UntypedStorage]]:
    """Return the storages to move, by device. Every refusal is raised here, before anything has moved."""
    found = {
        storage._cdata: storage
        for leaf in leaves
        for storage in _storages_of(leaf)
        if storage.nbytes() and _allocation.containing(storage.data_ptr()) is None
    }
    devices = {storage.device for storage in found.values()}
    plan: dict[int, deque[torch.UntypedStorage]] = {_driver.require(device): deque() for device in devices}
    obstacles = set()
    for storage in found.values():
        if obstacle := _obstacle(storage):
            obstacles.add(obstacle)
        else:
            plan[storage.device.index].append(storage)
    for obstacle in obstacles:
        _complain(f"A CUDA tensor stays where it is, and lives only as long as its sender: {obstacle}")
    return plan


def _obstacle(storage: torch.UntypedStorage) -> str | None:
    if torch_storages.swap is None:
        return "this torch cannot move a storage in place. Run `python -m torchshare doctor`."
    if _ipc.carries(storage):
        return (
            "it has crossed to or from another process, or its memory is another library's, and a move would "
            "cut the other user off. Share it before sending, or share a clone()."
        )
    return None


def _take_batch(storages: deque[torch.UntypedStorage]) -> list[torch.UntypedStorage]:
    batch = [storages.popleft()]
    room = _BATCH_BYTES - batch[0].nbytes()
    while storages and (room := room - storages[0].nbytes()) >= 0:
        batch.append(storages.popleft())
    return batch


def _move_batch(device: int, batch: list[torch.UntypedStorage]) -> None:
    assert torch_storages.swap is not None
    targets = _storages.allocate(device, [storage.nbytes() for storage in batch])
    _driver.native().synchronize(device)  # Another stream may still be writing the old memory.
    for storage, target in zip(batch, targets, strict=True):
        target.copy_(storage)
    # Wait for the copies: after the swap, any stream may use the target or reuse the old memory.
    _driver.native().synchronize(device)
    for storage, target in zip(batch, targets, strict=True):
        torch_storages.swap(storage, target)


def _complain(text: str) -> None:
    if options.strict:
        raise TorchShareError(text)
    warnings.warn(text, TorchShareWarning, stacklevel=5)
