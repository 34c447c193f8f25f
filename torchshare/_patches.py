"""Every change that torchshare makes to torch, multiprocessing and tqdm, and how it is made and undone."""

import functools
import gc
import inspect
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from . import _sparse_step
from ._channels import connections, loader, pickling, pools, queues, startup
from ._heap import family
from ._overrides import bars, collate, ddp, storage, tensor
from ._reducers import kinds
from ._reducers import storage as storage_reducer
from ._reducers.table import registered
from ._system import forks, imports, openmp


class Patch(NamedTuple):
    """Applied as soon as `module` is imported, by torchshare or by anyone else."""

    module: str
    attribute: str
    replace: Callable[[Any], Any]  # from the stock attribute, or None if there is none, to the new one


def _again(stock: Callable[[], None]) -> Callable[[], None]:
    def init_reductions() -> None:
        stock()
        registered.update(_REDUCERS)

    return init_reductions


_MP = "multiprocessing"
_DDP = "torch.nn.parallel.distributed"
_REDUCERS = {**kinds.EXACT, Connection: connections.reduce_connection}

# While a block lives, these stay even after uninstall(), since torch would end its sharing in silence.
_BLOCK_GUARDS = [
    Patch("torch", "UntypedStorage.is_shared", storage.is_shared),
    Patch("torch", "UntypedStorage.share_memory_", storage.keep_block),
    Patch("torch", "UntypedStorage.new", storage.new),
    Patch("torch", "UntypedStorage.resize_", storage.resize),
    Patch("torch", "UntypedStorage._share_fd_cpu_", storage.leave_heap),
    Patch("torch", "UntypedStorage._share_filename_cpu_", storage.leave_heap),
    Patch("torch.multiprocessing.reductions", "reduce_storage", storage.reduce_block),
]

_PATCHES = [
    *_BLOCK_GUARDS,
    # Sharing in place
    Patch("torch", "UntypedStorage.share_memory_", storage.share_memory),
    Patch("torch", "UntypedStorage._new_shared", storage.new_shared),
    Patch("torch", "Tensor.share_memory_", tensor.share_memory),
    Patch("torch", "Tensor.is_shared", tensor.is_shared),
    Patch("torch.nn", "Module.share_memory", tensor.share_module),
    # Pickling
    Patch("torch.multiprocessing.reductions", "init_reductions", _again),
    Patch(f"{_MP}.reduction", "ForkingPickler.__init__", pickling.init),
    Patch(f"{_MP}.reduction", "ForkingPickler.dump", pickling.dump),
    Patch(f"{_MP}.reduction", "ForkingPickler.dumps", pickling.dumps),
    Patch(f"{_MP}.reduction", "DupFd", pickling.dup_fd),
    # Starting a child
    Patch(f"{_MP}.reduction", "dump", startup.dump),
    Patch(f"{_MP}.popen_fork", "Popen.__init__", startup.launch),
    # Connections
    Patch(f"{_MP}.connection", "Pipe", connections.pipe),
    Patch(f"{_MP}.connection", "Connection.send", connections.sending()),
    Patch(f"{_MP}.connection", "Connection.recv", connections.receiving()),
    Patch(f"{_MP}.connection", "Connection.recv_bytes", connections.receiving_bytes),
    Patch(f"{_MP}.connection", "Connection.recv_bytes_into", connections.receiving_bytes),
    Patch(f"{_MP}.connection", "Connection.close", connections.close),
    Patch(f"{_MP}.connection", "Connection.__getstate__", connections.get_state),
    Patch(f"{_MP}.connection", "Connection.__setstate__", connections.set_state),
    Patch(f"{_MP}.reduction", "send_handle", connections.send_handle),
    Patch("torch.multiprocessing.queue", "ConnectionWrapper.send", connections.sending("conn")),
    Patch("torch.multiprocessing.queue", "ConnectionWrapper.recv", connections.receiving("conn")),
    # Queues
    Patch(f"{_MP}.queues", "Queue.put", queues.put),
    Patch(f"{_MP}.queues", "Queue.get", connections.receiving("_reader")),
    Patch(f"{_MP}.queues", "Queue._feed", queues.feed),
    Patch(f"{_MP}.queues", "JoinableQueue.put", queues.put),
    Patch(f"{_MP}.queues", "JoinableQueue.get", queues.joinable_get),
    Patch(f"{_MP}.queues", "JoinableQueue.task_done", queues.task_done),
    Patch(f"{_MP}.queues", "SimpleQueue.put", connections.sending("_writer")),
    Patch(f"{_MP}.queues", "SimpleQueue.get", connections.receiving("_reader")),
    # Pools
    Patch(f"{_MP}.pool", "Pool.apply_async", pools.applying),
    Patch(f"{_MP}.pool", "Pool._map_async", pools.mapping),
    Patch(f"{_MP}.pool", "Pool.imap", pools.mapping),
    Patch(f"{_MP}.pool", "Pool.imap_unordered", pools.mapping),
    Patch(f"{_MP}.pool", "Pool._setup_queues", pools.set_up_queues),
    Patch(f"{_MP}.pool", "MaybeEncodingError.__new__", pools.encoding_error),
    Patch("concurrent.futures.process", "ProcessPoolExecutor.submit", pools.submit),
    # Loading data
    Patch("torch.utils.data._utils.worker", "_worker_loop", loader.worker_loop),
    Patch("torch.utils.data._utils.collate", "collate_tensor_fn", collate.collate_tensors),
    Patch("torch.utils.data._utils.collate", "default_collate_fn_map", collate.in_map),
    # Training
    Patch("torch", "Tensor.register_hook", tensor.register_hook("_backward_hooks")),
    Patch(
        "torch",
        "Tensor.register_post_accumulate_grad_hook",
        tensor.register_hook("_post_accumulate_grad_hooks"),
    ),
    Patch(_DDP, "_sync_module_states", ddp.sync_states),
    Patch(_DDP, "DistributedDataParallel._distributed_broadcast_coalesced", ddp.broadcast),
    Patch(_DDP, "DistributedDataParallel._build_params_for_reducer", ddp.refuse_sparse_parameters),
    # Progress bars, also in files and under deepcopy
    Patch("tqdm.std", "tqdm.__reduce_ex__", bars.reduce_bar),
]

_ABSENT = object()


class _Installation:
    """A set of changes that are in force, and what undoes them."""

    def __init__(self, patches: list[Patch], reducers: dict[type, Any]) -> None:
        self._waiting = list(patches)
        self._undo: list[Callable[[], object]] = []
        for cls, reducer in reducers.items():
            self._set_item(registered, cls, reducer)
        for module in dict.fromkeys(patch.module for patch in patches):
            if module in sys.modules:
                self._apply_to(module)
        if self._waiting:
            watcher = imports.Watcher({patch.module for patch in self._waiting}, self._apply_to)
            sys.meta_path.insert(0, watcher)
            self._undo.append(watcher.remove)

    def undo(self) -> None:
        self._waiting = []
        while self._undo:
            self._undo.pop()()

    def _apply_to(self, module: str) -> None:
        for patch in [patch for patch in self._waiting if patch.module == module]:
            self._waiting.remove(patch)
            *owners, name = patch.attribute.split(".")
            owner = functools.reduce(getattr, owners, sys.modules[module])
            stock = inspect.getattr_static(owner, name, None)
            new = patch.replace(stock)
            if isinstance(stock, dict):  # others refer to it, so it changes in place
                for key, value in new.items():
                    self._set_item(stock, key, value)
            else:
                self._set_attribute(owner, name, _named_like(stock, new))

    def _set_attribute(self, owner: Any, name: str, value: Any) -> None:
        old = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self._undo.append(lambda: delattr(owner, name) if old is _ABSENT else setattr(owner, name, old))

    def _set_item(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        old = table.get(key, _ABSENT)
        table[key] = value
        self._undo.append(lambda: table.pop(key, None) if old is _ABSENT else table.__setitem__(key, old))


def _named_like(stock: Any, new: Any) -> Any:
    """Pickle finds a function by its name, and help() and editors show its signature."""
    function, model = getattr(new, "__func__", new), getattr(stock, "__func__", stock)
    if inspect.isfunction(function) and inspect.isroutine(model):
        functools.update_wrapper(function, model)
    return new


_lock = forks.lock()
_installed: _Installation | None = None
_guards: _Installation | None = None


def install() -> None:
    """Change torch and multiprocessing to use torchshare. The import does this; again does no harm."""
    global _installed, _guards
    with _lock:
        if _installed is None:
            storage_reducer.on_block.clear()
            if _guards is not None:
                _guards.undo()
            _installed, _guards = _Installation(_PATCHES, _REDUCERS), None
            family.start()


def uninstall() -> None:
    """Undo `install()`. Tensors that are in the heap stay shared, and can still be sent."""
    global _installed
    with _lock:
        if _installed is not None:
            _installed.undo()
            _installed = None
            gc.collect()
            if any(heap.in_use() for heap in family.heaps()):
                _guard_blocks()
            else:
                _sparse_step.unwatch_all()
                storage_reducer.on_block.append(_guard_blocks)


def _guard_blocks() -> None:
    global _guards
    with _lock:
        if _installed is None and _guards is None:
            reducer = storage.reduce_block(registered[torch.UntypedStorage])
            _guards = _Installation(_BLOCK_GUARDS, {torch.UntypedStorage: reducer})


def _before_fork() -> None:
    if _installed is not None:
        openmp.pause()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=storage.reset_torch_locks)
