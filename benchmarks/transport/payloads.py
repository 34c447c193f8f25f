"""The messages. Each is made around a serial number, its stamp, which the receiver reads from every page."""

import ctypes
import dataclasses
import mmap
from collections.abc import Iterable
from typing import Any

import numpy
import torch

from ..cases import WrongResult

FLOATS_A_PAGE = mmap.PAGESIZE // 4

# These read memory at an address. That is much faster than `Tensor.numpy()`, which would distort the timing.
_FLOATS = ctypes.c_float * (1 << 32)
_LONGS = ctypes.c_int64 * (1 << 32)


def _sample_pages(tensor: torch.Tensor, window: Any, count: int, itemsize: int) -> list[Any]:
    """A value from every page, and the last value, since a buffer need not start where a page does."""
    if tensor.nbytes != count * itemsize or not tensor.is_contiguous():  # The reads must stay inside it.
        raise WrongResult(f"{count} values of {itemsize} B arrived as {tensor.shape}, {tensor.dtype}")
    values = window.from_address(tensor.data_ptr())
    pages = values[0 : count : mmap.PAGESIZE // itemsize]
    pages.append(values[count - 1])
    return pages


def _one_value(values: list[float]) -> int:
    if values.count(values[0]) != len(values):
        raise WrongResult(f"one message holds the stamps {sorted(set(values))[:10]}")
    return int(values[0])


class Payload:
    """A kind of message. Its parts are its dense buffers, which are all that some peers can carry."""

    def parts(self, stamp: int) -> list[Any]:
        raise NotImplementedError

    def join(self, parts: list[Any]) -> Any:
        return parts[0]

    def make(self, stamp: int) -> Any:
        return self.join(self.parts(stamp))

    def read(self, message: Any) -> int:
        """Checks a message, and returns its stamp."""
        raise NotImplementedError


class Dense(Payload):
    def __init__(self, nbytes: int) -> None:
        self.count = nbytes // 4

    def parts(self, stamp: int) -> list[torch.Tensor]:
        return [torch.full((self.count,), float(stamp))]

    def read(self, message: torch.Tensor) -> int:
        return _one_value(_sample_pages(message, _FLOATS, self.count, 4))


class Array(Dense):
    def parts(self, stamp: int) -> list[Any]:
        return [numpy.full(self.count, stamp, numpy.float32)]

    def read(self, message: Any) -> int:
        return _one_value([*message[::FLOATS_A_PAGE].tolist(), message.item(self.count - 1)])


class TensorsInDict(Payload):
    def __init__(self, counts: Iterable[int]) -> None:
        self.counts = {f"field{index}": count for index, count in enumerate(counts)}

    def parts(self, stamp: int) -> list[torch.Tensor]:
        value = float(stamp)
        return [torch.full((count,), value) for count in self.counts.values()]

    def join(self, parts: list[Any]) -> Any:
        return dict(zip(self.counts, parts, strict=True))

    def read(self, message: Any) -> int:
        values = []
        for name, count in self.counts.items():
            values += _sample_pages(message[name], _FLOATS, count, 4)
        return _one_value(values)


@dataclasses.dataclass
class Step:
    fields: dict[str, Any]


class TensorsInDataclass(TensorsInDict):
    def join(self, parts: list[Any]) -> Step:
        return Step(super().join(parts))

    def read(self, message: Step) -> int:
        return super().read(message.fields)


class Indices:
    """An index buffer, of which every message has a fresh copy."""

    def __init__(self, template: torch.Tensor) -> None:
        self.fresh = template.clone
        self.count = template.numel()
        self.pages = _sample_pages(template, _LONGS, self.count, 8)

    def check(self, indices: torch.Tensor) -> None:
        if _sample_pages(indices, _LONGS, self.count, 8) != self.pages:
            raise WrongResult("a sparse tensor arrived with other indices")


class Sparse(Payload):
    """A matrix with ten entries in each row."""

    def __init__(self, entries: int) -> None:
        self.values = Dense(4 * entries)
        self.shape = (entries // 10, 1000)
        self.rows = torch.arange(entries) // 10
        self.columns = torch.arange(entries) % 10 * 100 + self.rows % 100


class Coo(Sparse):
    def __init__(self, entries: int) -> None:
        super().__init__(entries)
        self.indices = Indices(torch.stack([self.rows, self.columns]))

    def parts(self, stamp: int) -> list[torch.Tensor]:
        return [self.indices.fresh(), *self.values.parts(stamp)]

    def join(self, parts: list[Any]) -> torch.Tensor:
        return torch.sparse_coo_tensor(*parts, self.shape, check_invariants=False, is_coalesced=True)

    def read(self, message: torch.Tensor) -> int:
        self.indices.check(message._indices())
        return self.values.read(message._values())


class Csr(Sparse):
    def __init__(self, entries: int) -> None:
        super().__init__(entries)
        self.crow = Indices(torch.arange(0, entries + 1, 10))
        self.col = Indices(self.columns)

    def parts(self, stamp: int) -> list[torch.Tensor]:
        return [self.crow.fresh(), self.col.fresh(), *self.values.parts(stamp)]

    def join(self, parts: list[Any]) -> torch.Tensor:
        return torch.sparse_csr_tensor(*parts, self.shape, check_invariants=False)

    def read(self, message: torch.Tensor) -> int:
        self.crow.check(message.crow_indices())
        self.col.check(message.col_indices())
        return self.values.read(message.values())


class NoTensor(Payload):
    """A small dict of numbers and strings."""

    def parts(self, stamp: int) -> list[Any]:
        return [{"step": stamp, "name": "x", "scores": [0.5] * 20}]

    def read(self, message: Any) -> int:
        return message["step"]


class Objects(Payload):
    """A list of 20 dataclasses without tensors."""

    def parts(self, stamp: int) -> list[Any]:
        return [[Step({"step": stamp}) for _ in range(20)]]

    def read(self, message: Any) -> int:
        return message[-1].fields["step"]
