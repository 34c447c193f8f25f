"""The two routes of a CUDA tensor. Each can prepare a tensor to take it, and check that the tensor did."""

import enum
from types import SimpleNamespace
from typing import TypeVar

from torch import Tensor

from .... import cuda
from ...._compat.layouts import buffers
from ...._cuda import allocations
from .harness import expect

_T = TypeVar("_T", Tensor, list[Tensor])


class CudaRoute(enum.Enum):
    IPC = "torch's IPC"
    NATIVE = "native"

    def __call__(self, obj: _T) -> _T:
        """Put a tensor, or a list of them, into the memory that takes this route."""
        if self is CudaRoute.NATIVE:
            cuda.share(obj)
        for tensor in obj if isinstance(obj, list) else [obj]:
            self.expect_memory(tensor)
        return obj

    def expect_memory(self, tensor: Tensor, *, arrived: bool = False) -> None:
        for storage in (buffer.untyped_storage() for buffer in buffers(tensor) if buffer.numel()):
            is_native = allocations.contains(storage.data_ptr())
            expect("the route", CudaRoute.NATIVE if is_native else CudaRoute.IPC, self)
            if arrived:
                expect("a copy in place of the sender's memory", storage.resizable(), False)


def expect_arrivals(kept: SimpleNamespace, route: CudaRoute) -> None:
    """Check, inside a peer, that every tensor which the peer has kept came by `route`."""
    for tensor in vars(kept).values():
        route.expect_memory(tensor, arrived=True)
