"""Messages of mixed sizes and layouts that carry their own checksum."""

import ctypes
import random
import sys
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
import torch

import torchshare
from torchshare._compat.layouts import buffers

_LARGEST = 4 << 20
_BYTES = torch.randint(256, (2 * _LARGEST,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
_DTYPES = [torch.uint8, torch.float16, torch.float32]
_NOISE = {dtype: _BYTES.view(dtype) for dtype in _DTYPES}
_MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0))  # slicing it reads any address
_PATTERN = torch.eye(32).roll(3, 0) + torch.eye(32)
_SPARSE = [
    _PATTERN.to_sparse(layout=layout, blocksize=blocks)
    for layout, blocks in [
        (torch.sparse_coo, None),
        (torch.sparse_csr, None),
        (torch.sparse_csc, None),
        (torch.sparse_bsr, (2, 2)),
        (torch.sparse_bsc, (4, 4)),
    ]
]


class Sample(NamedTuple):
    serial: int
    checksum: int
    tensors: list[torch.Tensor]
    frozen: Any

    def verify(self) -> None:
        if checksum(self.tensors, self.frozen) != self.checksum:
            raise AssertionError(f"wrong bytes in message {self.serial}")


def make(serial: int, rng: random.Random) -> Sample:
    tensors = [_tensor(rng) for _ in range(rng.choice([1, 1, 1, 1, 1, 1, 2, 5]))]
    frozen = _frozen(rng) if rng.random() < 0.02 else None
    return Sample(serial, checksum(tensors, frozen), tensors, frozen)


def make_large(serial: int, rng: random.Random) -> Sample:
    """A sample of several parts, so that its checksum tells if it has parts of another."""
    tensors = [_tensor(rng) for _ in range(rng.randint(2, 5))]
    frozen = _frozen(rng) if rng.random() < 0.3 else None
    return Sample(serial, checksum(tensors, frozen), tensors, frozen)


def _frozen(rng: random.Random) -> Any:
    words = [rng.randbytes(rng.randrange(1, 400)).hex() for _ in range(rng.randint(1, 20))]
    array = _noise(torch.uint8, 8 * int(2 ** (rng.random() * 14)), rng).numpy()
    return torchshare.freeze(rng.choice([words, dict(enumerate(words)), array]))


def _noise(dtype: torch.dtype, size: int, rng: random.Random) -> torch.Tensor:
    """A new tensor of `size` random bytes."""
    start = int(rng.random() * _LARGEST)
    return _NOISE[dtype].narrow_copy(0, start // dtype.itemsize, size // dtype.itemsize)


def _tensor(rng: random.Random) -> torch.Tensor:
    kind = rng.random()
    if kind < 0.1:
        tensor = rng.choice(_SPARSE).clone()
        values = buffers(tensor)[-1]
        ctypes.memmove(values.data_ptr(), _BYTES.data_ptr() + rng.randrange(_LARGEST), values.nbytes)
        return tensor
    # Every power of two is as likely as any other, but the large ones are kept rare.
    size = 8 * int(2 ** (rng.random() * (19 if rng.random() < 0.02 else 12)))
    tensor = _noise(rng.choice(_DTYPES), size, rng)
    if kind < 0.15:
        tensor = torchshare.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    if kind > 0.95 and tensor.is_floating_point():
        return torch.nn.Parameter(tensor)
    return tensor.view(2, -1).T[1:] if kind > 0.85 else tensor


def checksum(tensors: list[torch.Tensor], frozen: Any) -> int:
    """Of every byte of every storage, of the way each tensor views it, and of the frozen data."""
    total, forms = 0, []
    if isinstance(frozen, numpy.ndarray):
        total = zlib.crc32(frozen)
    elif frozen is not None:
        forms += frozen.items() if isinstance(frozen, Mapping) else frozen
    for tensor in tensors:
        layout = tensor.layout
        for part in (tensor,) if layout is torch.strided else buffers(tensor):
            storage = part.untyped_storage()
            start = storage.data_ptr()
            total = zlib.crc32(_MEMORY[start : start + storage.nbytes()], total)
            forms.append((type(tensor), layout, part.dtype, part.shape, part.stride(), part.storage_offset()))
    return hash((total, *forms))  # every process is a fork of one, so classes and dtypes hash alike
