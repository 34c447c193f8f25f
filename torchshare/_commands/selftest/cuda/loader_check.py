"""Checks that a DataLoader with `pin_memory=True` can pin the batches that arrive in the heap."""

from typing import Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from ...._heap import storages
from ...._heap.api import stats
from .harness import NotApplicable, Peer, expect

_ROWS, _WIDTH, _BATCH_SIZE = 64, 1 << 14, 4


class _Batch:
    """A batch that notes whether its tensor is in the heap just before pinning copies it out."""

    def __init__(self, samples: list[Tensor]) -> None:
        self.tensor = default_collate(samples)
        self.came_by_heap = False

    def pin_memory(self) -> Self:
        self.came_by_heap = storages.block_of(self.tensor.untyped_storage()) is not None
        self.tensor = self.tensor.pin_memory()
        return self


def pinned_batches(_: Peer) -> None:
    if stats().transport != "heap":
        raise NotApplicable("this installation has no heap; `python -m torchshare doctor` says why")
    data = torch.arange(_ROWS * _WIDTH, dtype=torch.float32).view(_ROWS, _WIDTH)
    loader: DataLoader[Tensor] = DataLoader(
        data,  # type: ignore[arg-type]
        _BATCH_SIZE,
        num_workers=2,
        collate_fn=_Batch,
        pin_memory=True,
        timeout=60,
        multiprocessing_context="forkserver",
    )
    copies = []
    for batch in loader:
        expect("the batch came by the heap", batch.came_by_heap, True)
        expect("the batch is pinned", batch.tensor.is_pinned(), True)
        copies.append(batch.tensor.to("cuda:0", non_blocking=True))
    expect("the values on the GPU", torch.equal(torch.cat([copy.cpu() for copy in copies]), data), True)
