"""A small autoencoder of sparse counts, with a classifier on its code. It knows nothing of its loader."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

CODE = 32


class Autoencoder(nn.Module):
    def __init__(self, columns: int, classes: int) -> None:
        super().__init__()
        self.encoder = nn.Parameter(torch.randn(columns, CODE) * 0.01)
        self.decoder, self.classifier = nn.Linear(CODE, columns), nn.Linear(CODE, classes)

    def forward(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Takes a CSR batch. Returns the loss of rebuilding it, for each count, and the classes' scores."""
        offsets, columns, values = counts.crow_indices(), counts.col_indices(), counts.values()
        weights = values.log1p()
        code = nn.functional.embedding_bag(
            columns, self.encoder, offsets[:-1], mode="sum", per_sample_weights=weights
        ).tanh()
        rows = torch.repeat_interleave(offsets.diff())
        chances = self.decoder(code).log_softmax(1)[rows, columns]
        return -(values * chances).sum() / values.sum(), self.classifier(code)


def train_epoch(model: Autoencoder, optimizer: torch.optim.Optimizer, batches: Iterable) -> float:
    """Returns the mean loss of rebuilding a batch."""
    losses = []
    for counts, labels in batches:
        optimizer.zero_grad()
        loss, scores = model(counts)
        (loss + nn.functional.cross_entropy(scores, labels)).backward()
        optimizer.step()
        losses.append(loss.item())
    return sum(losses) / len(losses)
