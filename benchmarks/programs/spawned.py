"""A transformer is sent to two spawned workers, each of which scores a few batches with it."""

from typing import Any

import torch
import torch.multiprocessing as mp
from torch import nn

WORKERS, WIDTH = 2, 512


@torch.no_grad()
def score(rank: int, model: nn.Module, scores: Any) -> None:
    torch.manual_seed(rank)
    scores.put(sum(model(torch.randn(32, 2, WIDTH)).abs().mean().item() for _ in range(4)))


def main(layers: int) -> float:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, nhead=8)
    model = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False).eval()
    scores = mp.get_context("spawn").SimpleQueue()
    mp.spawn(score, (model, scores), nprocs=WORKERS)
    return sum(scores.get() for _ in range(WORKERS))
