"""The two routes, each with a way to put a tensor on it and to prove that the tensor has taken it."""

import enum
from types import SimpleNamespace
from typing import TypeVar

from torch import Tensor

from .... import cuda
from ...._compat.cuda import was_received
from ...._layouts import buffers
from ....cuda import _allocation
from .harness import expect

_T = TypeVar("_T", Tensor, list[Tensor])


class Route(enum.Enum):
    IPC = "torch's IPC"
    NATIVE = "native"

    def __call__(self, obj: _T) -> _T:
        """Put a tensor, or a list of them, into the memory that takes this route."""
        if self is Route.NATIVE:
            cuda.share(obj)
        for tensor in obj if isinstance(obj, list) else [obj]:
            self.expect_memory(tensor)
        return obj

    def expect_memory(self, tensor: Tensor, *, arrived: bool = False) -> None:
        for storage in (buffer.untyped_storage() for buffer in buffers(tensor) if buffer.numel()):
            is_native = _allocation.containing(storage.data_ptr()) is not None
            expect("the route", Route.NATIVE if is_native else Route.IPC, self)
            if arrived:
                expect("torch opened it", was_received(storage), self is Route.IPC)


def expect_arrivals(kept: SimpleNamespace, route: Route) -> None:
    """In a peer: every tensor that it has kept came by `route`."""
    for tensor in vars(kept).values():
        route.expect_memory(tensor, arrived=True)
