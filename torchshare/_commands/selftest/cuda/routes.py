"""The two routes of a CUDA tensor. Each can prepare a tensor to take it, and check that the tensor did."""

import enum
from types import SimpleNamespace
from typing import TypeVar

from torch import Tensor

from .... import cuda
from ...._compat.cuda import was_received
from ...._compat.layouts import buffers
from ...._cuda import allocation as _allocation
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
            is_native = _allocation.containing(storage.data_ptr()) is not None
            expect("the route", CudaRoute.NATIVE if is_native else CudaRoute.IPC, self)
            if arrived:
                expect("torch opened it", was_received(storage), self is CudaRoute.IPC)


def expect_arrivals(kept: SimpleNamespace, route: CudaRoute) -> None:
    """Check, inside a peer, that every tensor which the peer has kept came by `route`."""
    for tensor in vars(kept).values():
        route.expect_memory(tensor, arrived=True)
