"""Patches for DistributedDataParallel: sparse buffers, and a model that the ranks share."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module

from .._compat.layouts import SPARSE
from .installation import Feature, Patch

Method = Callable[..., Any]


def separate_ranks(stock: Method) -> Method:
    def __init__(self: Any, module: Module, *args: Any, **kwargs: Any) -> None:
        from .._cuda import replicas
        from .._sparse import ddp_replicas

        gpu = ddp_replicas.Device(replicas.name_of, replicas.make_private)
        with ddp_replicas.separating(stock, (self, module, *args), kwargs, gpu):
            stock(self, module, *args, **kwargs)

    return __init__


def load_privately(stock: Method) -> Method:
    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (dist.is_available() and dist.is_initialized()):
            return stock(self, *args, **kwargs)
        from .._sparse import ddp_replicas

        with ddp_replicas.copying_shared_state(self):
            return stock(self, *args, **kwargs)

    return load_state_dict


def refuse_sparse_parameters(stock: Method) -> Method:
    def _build_params_for_reducer(self: Any, *args: Any, **kwargs: Any) -> Any:
        from .._sparse import ddp_buffers

        ddp_buffers.refuse_sparse_parameters(self)
        return stock(self, *args, **kwargs)

    return _build_params_for_reducer


def sync_states(stock: Method) -> Method:
    def _sync_module_states(
        module: Module,
        process_group: Any,
        broadcast_bucket_size: int,
        src: int,
        params_and_buffers_to_ignore: Any,
        broadcast_buffers: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        from .._sparse import ddp_buffers

        ignored = params_and_buffers_to_ignore
        states = [*module.named_parameters(), *(module.named_buffers() if broadcast_buffers else ())]
        found = {name: t for name, t in states if name not in ignored and t.layout in SPARSE}
        ignored = {*ignored, *found} if found else ignored
        stock(module, process_group, broadcast_bucket_size, src, ignored, broadcast_buffers, *args, **kwargs)
        ddp_buffers.broadcast(list(found.values()), module, process_group, broadcast_bucket_size, src)

    return _sync_module_states


def broadcast(stock: Method) -> Method:
    def _distributed_broadcast_coalesced(
        self: Any,
        tensors: list[Tensor],
        buffer_size: int,
        authoritative_rank: int = 0,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        from .._sparse import ddp_buffers

        found = [tensor for tensor in tensors if tensor.layout in SPARSE]
        dense = [tensor for tensor in tensors if tensor.layout not in SPARSE]
        if dense or not found:
            stock(self, dense, buffer_size, authoritative_rank, *args, **kwargs)
        ddp_buffers.broadcast(found, self.module, self.process_group, buffer_size, authoritative_rank)

    return _distributed_broadcast_coalesced


_DDP = "torch.nn.parallel.distributed"

FEATURES = [
    Feature(
        "sparse DDP",
        [
            Patch(_DDP, "_sync_module_states", sync_states),
            Patch(_DDP, "DistributedDataParallel._distributed_broadcast_coalesced", broadcast),
            Patch(_DDP, "DistributedDataParallel._build_params_for_reducer", refuse_sparse_parameters),
        ],
    ),
    Feature(
        "DDP on shared memory",
        [
            Patch(_DDP, "DistributedDataParallel.__init__", separate_ranks),
            Patch("torch.optim.optimizer", "Optimizer.load_state_dict", load_privately),
        ],
    ),
]
