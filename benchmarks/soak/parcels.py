"""Messages of mixed sizes and layouts that carry their own checksum."""

import ctypes
import random
import zlib
from typing import NamedTuple

import torch

import torchshare
from torchshare._layouts import buffers

_LARGEST = 4 << 20
_NOISE = torch.randint(256, (2 * _LARGEST,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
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


class Parcel(NamedTuple):
    serial: int
    checksum: int
    tensors: list[torch.Tensor]

    def verify(self) -> None:
        if checksum(self.tensors) != self.checksum:
            raise AssertionError(f"wrong bytes in message {self.serial}")


def make(serial: int, rng: random.Random) -> Parcel:
    tensors = [_tensor(rng) for _ in range(rng.choice([1, 1, 1, 2, 5]))]
    return Parcel(serial, checksum(tensors), tensors)


def _noise(count: int, rng: random.Random) -> torch.Tensor:
    start = rng.randrange(_LARGEST)
    return _NOISE[start : start + count]


def _tensor(rng: random.Random) -> torch.Tensor:
    kind = rng.random()
    if kind < 0.15:
        tensor = rng.choice(_SPARSE).clone()
        values = buffers(tensor)[-1]
        values.copy_(_noise(values.numel(), rng).view(values.shape))
        return tensor
    # Every power of two is as likely as any other, but the large ones are kept rare.
    size = 8 * int(2 ** rng.uniform(0, 19 if rng.random() < 0.02 else 12))
    tensor = (torchshare.empty if kind < 0.3 else torch.empty)(size, dtype=torch.uint8)
    tensor = tensor.copy_(_noise(size, rng)).view(rng.choice([torch.uint8, torch.float16, torch.float32]))
    if kind > 0.95 and tensor.is_floating_point():
        return torch.nn.Parameter(tensor)
    return tensor.view(2, -1).T[1:] if kind > 0.85 else tensor


def checksum(tensors: list[torch.Tensor]) -> int:
    """Of every byte of every storage, and of the way each tensor views it."""
    total = 0
    for tensor in tensors:
        for part in buffers(tensor):
            form = type(tensor), tensor.layout, part.dtype, part.shape, part.stride(), part.storage_offset()
            storage = part.untyped_storage()
            content = (ctypes.c_char * _LARGEST).from_address(storage.data_ptr())
            total = zlib.crc32(
                memoryview(content)[: storage.nbytes()], zlib.crc32(repr(form).encode(), total)
            )
    return total
