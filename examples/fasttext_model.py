"""A fastText-style classifier: a weighted sum of n-gram embeddings, then one linear layer."""

from collections.abc import Sequence

import torch
from corpus import BUCKETS, Batch, Example, to_batch
from torch import nn

LEARNING_RATE = 4.0


def clip_gradient(gradient: torch.Tensor) -> torch.Tensor:
    return gradient / (gradient.norm() / 0.05).clamp(min=1.0)


class FastText(nn.Module):
    def __init__(self, classes: int, width: int = 16) -> None:
        super().__init__()
        # Sparse gradients touch few rows, so workers that take no lock seldom overwrite each other.
        self.embedding = nn.EmbeddingBag(BUCKETS, width, mode="sum", sparse=True, include_last_offset=True)
        nn.init.uniform_(self.embedding.weight, -0.01, 0.01)
        self.output = nn.Linear(width, classes, bias=False)
        # Every worker writes all of this layer at every step: the hook keeps those steps small.
        self.output.weight.register_hook(clip_gradient)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(features.col_indices(), features.crow_indices(), features.values())
        return self.output(hidden)


def train_step(model: FastText, optimizer: torch.optim.Optimizer, batch: Batch) -> None:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(batch.features), batch.labels).backward()
    optimizer.step()


@torch.no_grad()
def accuracy(model: FastText, examples: Sequence[Example]) -> float:
    batch = to_batch(examples)
    return (model(batch.features).argmax(1) == batch.labels).float().mean().item()
