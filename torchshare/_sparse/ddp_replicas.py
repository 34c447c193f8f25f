"""Gives each rank of DistributedDataParallel a replica of its own, if the ranks share the model's memory.

Every rank applies the averaged gradient, so a weight that they shared would get each step once for each rank.
The first rank that holds a storage keeps it, so the process that sent the model sees the result. The others
move that storage to private memory in place, and all its views follow.

The ranks talk through a store, since a collective would hang if only some of them had imported torchshare:

1. Before torch's constructor, each rank announces which shared memory it holds.
2. The constructor runs collectives. So once it returns, every rank that is going to announce has done so.
3. Each rank copies what an earlier rank holds too, and says so. Ranks that share memory wait for each other,
   so that none trains while another copies.

Ranks of different process groups cannot wait for each other. There, the group that comes first claims the
memory, and the ranks of any other group copy it before their constructor makes them equal.
"""

import contextlib
import functools
import gc
import inspect
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.nn import Module
from torch.optim import Optimizer

from .._compat import storages as torch_storages
from .._compat.layouts import buffers
from .._compat.torch_names import LAZY, reductions
from .._heap import storages
from .._system import interrupts
from .._system.extension import native
from ..errors import TorchShareError

# For each shared storage of a rank, the call that makes it private. The keys are names for the memory, which
# are equal in all processes that have it.
Shared = dict[str, Callable[[], None]]


class Device(NamedTuple):
    """What has to be known about one kind of memory."""

    name_of: Callable[[UntypedStorage], str | None]  # Returns None for private memory.
    make_private: Callable[[UntypedStorage], None]


@contextlib.contextmanager
def separating(
    constructor: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any], gpu: Device
) -> Iterator[None]:
    """Surrounds the call of DistributedDataParallel's constructor with these arguments."""
    given = {**dict(zip(inspect.signature(constructor).parameters, args, strict=False)), **kwargs}
    module, group = given["module"], _group_of(given)
    if not isinstance(module, Module) or group is None:
        yield  # Torch's constructor raises the error.
        return
    shared = _shared_storages(module, {"cpu": Device(_name_of, _leave_shared_memory), "cuda": gpu})
    _leave_what_other_groups_train(shared, group)
    store = dist.distributed_c10d._get_process_group_store(group)
    # All ranks of a group wrap their models in the same order, so they count alike.
    store = dist.PrefixStore(f"torchshare/model {store.add(f'torchshare/models/{group.rank()}', 1)}", store)
    store.set(f"holds/{group.rank()}", "\n".join(["memory", *shared]))
    yield
    if shared:
        if not given.get("init_sync", True):  # The constructor has run no collective.
            store.wait([f"holds/{rank}" for rank in range(group.size())])
        _leave_what_earlier_ranks_hold(shared, store, group)


@contextlib.contextmanager
def copying_shared_state(optimizer: Optimizer) -> Iterator[None]:
    """Surrounds `load_state_dict`, which keeps the checkpoint's tensors. The ranks may share those."""
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    before = {id(value): value for state in states for value in state.values()}
    yield
    for state in optimizer.state.values():
        for name, value in state.items() if isinstance(state, dict) else ():
            is_new = isinstance(value, Tensor) and id(value) not in before
            if is_new and any(storage.is_shared() for storage in _storages_of(value)):
                state[name] = value.clone()


def _group_of(given: dict[str, Any]) -> Any:
    """The process group that the constructor will use, or None if it has none."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if (mesh := given.get("device_mesh")) is not None:
        return mesh.get_group(0)
    group = given.get("process_group") or dist.group.WORLD
    return group if group in dist.distributed_c10d._world.pg_map else None


def _leave_what_other_groups_train(shared: Shared, group: Any) -> None:
    if not shared:
        return
    store = dist.distributed_c10d._get_default_store()
    ours = " ".join(map(str, dist.get_process_group_ranks(group)))
    for name in list(shared):
        owners = store.compare_set(f"torchshare/trained by/{name}", "", ours).decode().split()
        if str(dist.get_rank()) not in owners:
            shared.pop(name)()


def _leave_what_earlier_ranks_hold(shared: Shared, store: Any, group: Any) -> None:
    own = group.rank()
    common = {
        rank: shared.keys() & store.get(f"holds/{rank}").decode().splitlines()
        for rank in range(group.size())
        if rank != own and store.check([f"holds/{rank}"])
    }
    try:
        for name in {name for rank, names in common.items() if rank < own for name in names}:
            shared[name]()
    finally:
        store.set(f"copied/{own}", "yes")
    if partners := [f"copied/{rank}" for rank, names in common.items() if names]:
        store.wait(partners)


def _shared_storages(module: Module, devices: dict[str, Device]) -> Shared:
    """The shared memory that training writes: the model's, its gradients', and its optimizers' state.

    A frozen parameter counts too, since each rank may update it by hand, as for a moving average.
    """
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    named = *module.named_parameters(), *module.named_buffers()
    tensors = [tensor for name, tensor in named if not ignored & {name, f".{name}"}]
    shared = _by_name([*tensors, *(t.grad for t in tensors if t.is_leaf)], devices)
    return shared | _by_name(list(_optimizer_state(tensors)), devices) if shared else {}


def _optimizer_state(parameters: list[Tensor]) -> Iterator[object]:
    """A parameter does not know its optimizers, so they are looked for among all objects."""
    wanted = set(map(id, parameters))
    for optimizer in [obj for obj in gc.get_objects() if issubclass(type(obj), Optimizer)]:
        for group in vars(optimizer).get("param_groups", ()):
            stepped = [parameter for parameter in group["params"] if id(parameter) in wanted]
            for values in [group, *(optimizer.state.get(p, {}) for p in stepped)] if stepped else ():
                yield from values.values()


def _by_name(values: list[object], devices: dict[str, Device]) -> Shared:
    shared: Shared = {}
    for storage in (
        storage for value in values if isinstance(value, Tensor) for storage in _storages_of(value)
    ):
        device = devices[storage.device.type]
        if (name := device.name_of(storage)) is not None:
            shared[name] = functools.partial(_make_private, storage, device)
    return shared


def _storages_of(tensor: Tensor) -> list[UntypedStorage]:
    if isinstance(tensor, LAZY) or tensor.is_mkldnn:
        return []
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [storage for part in inner if isinstance(part, Tensor) for storage in _storages_of(part)]
    return [part.untyped_storage() for part in buffers(tensor)] if tensor.is_cpu or tensor.is_cuda else []


def _name_of(storage: UntypedStorage) -> str | None:
    if (block := storages.block_of(storage)) is not None:
        return block.name().hex()
    if not storage.is_shared() or not storage.nbytes() or storages.is_private_file(storage):
        return None
    if storage.filename is not None:
        file = os.stat(storage.filename)
    elif (descriptor := _descriptor_of(storage)) is not None:
        file = os.fstat(descriptor)
    else:
        return f"{socket.gethostname()} {storage._share_filename_cpu_()[1]!r}"
    return f"{socket.gethostname()} {file.st_dev} {file.st_ino}"


def _descriptor_of(storage: Any) -> int | None:
    """Returns None for a storage of torch's file_system strategy."""
    try:
        return storage._get_shared_fd()
    except RuntimeError as error:
        interrupts.reraise(error)
        return None


def _make_private(storage: UntypedStorage, device: Device) -> None:
    if torch_storages.swap is None:
        raise TorchShareError(
            "The ranks of DistributedDataParallel share this model's memory, so each step would be applied "
            "once for each rank. Without its extension, torchshare cannot separate them on torch "
            f"{torch.__version__}. Call model = copy.deepcopy(model) in each rank but the first."
        )
    device.make_private(storage)


def _leave_shared_memory(storage: UntypedStorage) -> None:
    assert torch_storages.swap is not None
    other = storage.clone()
    if storages.block_of(storage) is not None:
        native.leave_block(storage, other)
        return
    # If the same memory arrives again, torch must not take this storage for it.
    for key, known in list(reductions.shared_cache.items()):
        if known.cdata == storage._cdata:
            del reductions.shared_cache[key]
    torch_storages.swap(storage, other)
    vars(storage)["_torchshare_left"] = other  # An array from `.numpy()` may still point there.
