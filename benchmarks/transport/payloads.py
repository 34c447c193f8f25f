"""The messages: how each is made around a stamp, and read back to that stamp."""

import ctypes
import dataclasses
import mmap
from typing import Any

import torch

from .trial import Message, WrongMessage

Parts = torch.Tensor | dict[str, torch.Tensor]

FLOATS_A_PAGE = mmap.PAGESIZE // 4
IMAGE = (3, 224, 224)

# A window on any address. It costs a fraction of `Tensor.numpy()`, and does not mark the storage as exported.
_FLOATS = ctypes.c_float * (1 << 32)
_LONGS = ctypes.c_int64 * (1 << 32)


def _sample_pages(tensor: torch.Tensor, window: Any, count: int, itemsize: int) -> list[Any]:
    """A value from every page. The last is there too, since a buffer need not start where a page does."""
    if tensor.nbytes != count * itemsize or not tensor.is_contiguous():  # so the reads stay inside it
        raise WrongMessage(f"{count} values of {itemsize} B arrived as {tensor.shape}, {tensor.dtype}")
    values = window.from_address(tensor.data_ptr())
    pages = values[0 : count : mmap.PAGESIZE // itemsize]
    pages.append(values[count - 1])
    return pages


def read_stamp(tensor: torch.Tensor, count: int) -> int:
    """The one value that every page of `count` floats holds."""
    pages = _sample_pages(tensor, _FLOATS, count, 4)
    if pages.count(pages[0]) != len(pages):
        raise WrongMessage(f"equal floats arrived as {sorted(set(pages))[:10]}")
    return pages[0]


class Payload:
    nbytes = 0

    def make(self, stamp: int) -> Any:
        raise NotImplementedError

    def read(self, message: Any) -> int:
        raise NotImplementedError

    def split(self, message: Any) -> Parts:
        """The dense tensors of a message, for the peers that carry nothing else."""
        return message

    def join(self, parts: Any) -> Any:
        return parts


class Dense(Payload):
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.count = nbytes // 4

    def make(self, stamp: int) -> torch.Tensor:
        return torch.full((self.count,), float(stamp))

    def read(self, message: torch.Tensor) -> int:
        return read_stamp(message, self.count)


class Images(Dense):
    def __init__(self, images: int) -> None:
        super().__init__(4 * images * torch.Size(IMAGE).numel())


class Named(Payload):
    def __init__(self, shapes: dict[str, torch.Size]) -> None:
        self.shapes = shapes
        self.counts = {name: shape.numel() for name, shape in shapes.items()}
        self.nbytes = 4 * sum(self.counts.values())

    def make(self, stamp: int) -> dict[str, torch.Tensor]:
        value = float(stamp)
        return {name: torch.full(shape, value) for name, shape in self.shapes.items()}

    def read(self, message: dict[str, torch.Tensor]) -> int:
        stamps = {read_stamp(message[name], count) for name, count in self.counts.items()}
        if len(stamps) != 1:
            raise WrongMessage(f"one dict holds the stamps {stamps}")
        return stamps.pop()


def small_tensors(count: int) -> Named:
    return Named({f"field{i}": torch.Size([64]) for i in range(count)})


def transformer_state(layers: int) -> Named:
    state = torch.nn.TransformerEncoderLayer(256, nhead=4, dim_feedforward=1024).state_dict()
    return Named({f"layers.{i}.{name}": state[name].shape for i in range(layers) for name in state})


class Indices:
    """An index buffer that every message has a fresh copy of."""

    def __init__(self, template: torch.Tensor) -> None:
        self.fresh = template.clone
        self.nbytes = template.nbytes
        self.count = template.numel()
        self.pages = _sample_pages(template, _LONGS, self.count, 8)

    def check(self, indices: torch.Tensor) -> None:
        if _sample_pages(indices, _LONGS, self.count, 8) != self.pages:
            raise WrongMessage("a sparse tensor arrived with other indices")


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
        self.nbytes = self.indices.nbytes + self.values.nbytes

    def make(self, stamp: int) -> torch.Tensor:
        return self.join({"indices": self.indices.fresh(), "values": self.values.make(stamp)})

    def read(self, message: torch.Tensor) -> int:
        self.indices.check(message._indices())
        return self.values.read(message._values())

    def split(self, message: torch.Tensor) -> Parts:
        return {"indices": message._indices(), "values": message._values()}

    def join(self, parts: Any) -> torch.Tensor:
        return torch.sparse_coo_tensor(
            parts["indices"], parts["values"], self.shape, check_invariants=False, is_coalesced=True
        )


class Csr(Sparse):
    def __init__(self, entries: int) -> None:
        super().__init__(entries)
        self.crow = Indices(torch.arange(0, entries + 1, 10))
        self.col = Indices(self.columns)
        self.nbytes = self.crow.nbytes + self.col.nbytes + self.values.nbytes

    def make(self, stamp: int) -> torch.Tensor:
        return self.join(
            {"crow": self.crow.fresh(), "col": self.col.fresh(), "values": self.values.make(stamp)}
        )

    def read(self, message: torch.Tensor) -> int:
        self.crow.check(message.crow_indices())
        self.col.check(message.col_indices())
        return self.values.read(message.values())

    def split(self, message: torch.Tensor) -> Parts:
        return {"crow": message.crow_indices(), "col": message.col_indices(), "values": message.values()}

    def join(self, parts: Any) -> torch.Tensor:
        return torch.sparse_csr_tensor(
            parts["crow"], parts["col"], parts["values"], self.shape, check_invariants=False
        )


class Plain(Payload):
    """No tensor at all. By itself it is the empty message: nothing but its stamp."""

    def __init__(self, size: int) -> None:
        self.size = size

    def make(self, stamp: int) -> Any:
        return stamp

    def read(self, message: Any) -> int:
        return message


class SmallTuple(Plain):
    def make(self, stamp: int) -> tuple[str, float, None, int]:
        return "step", 0.5, None, stamp

    def read(self, message: Any) -> int:
        return message[-1]


class Ints(SmallTuple):
    def make(self, stamp: int) -> Any:
        return [stamp] * self.size


@dataclasses.dataclass
class Record:
    name: str
    score: float
    stamp: int


class Records(Plain):
    def make(self, stamp: int) -> list[Record]:
        return [Record("step", 0.5, stamp) for _ in range(self.size)]

    def read(self, message: list[Record]) -> int:
        return message[-1].stamp


class Bytes(Plain):
    def make(self, stamp: int) -> bytes:
        return stamp.to_bytes(8) * (self.size // 8)

    def read(self, message: bytes) -> int:
        return int.from_bytes(message[-8:])


KINDS = {
    "dense": Dense,
    "images": Images,
    "dict": small_tensors,
    "state": transformer_state,
    "coo": Coo,
    "csr": Csr,
    "empty": Plain,
    "tuple": SmallTuple,
    "ints": Ints,
    "records": Records,
    "bytes": Bytes,
}


def payload_of(message: Message) -> Payload:
    return KINDS[message.kind](message.size)
