"""The autoencoder of examples/count_autoencoder.py trains for one epoch, with two loader workers.

On stock torch its batches come from the best loader that one writes by hand, and otherwise from `Rows`. Each
program owns its matrix, as if it had read it from a file.
"""

from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Dataset

from examples.autoencoder_model import Autoencoder, train_epoch

from ..processes import import_torchshare
from ..rows import Sliced, as_tensor, make_matrix

WORDS, ENTRIES, CLASSES = 2000, 50, 6


def make_counts(rows: int) -> tuple[Any, numpy.ndarray]:
    matrix = make_matrix(rows, WORDS, ENTRIES)
    matrix.data = 1 + matrix.data % 3
    return matrix, numpy.arange(rows) % CLASSES


def with_slices(counts: Any, labels: numpy.ndarray) -> float:
    return train(Sliced(counts.copy(), labels, as_tensor), collate_fn=tuple)


def with_rows(counts: Any, labels: numpy.ndarray) -> float:
    return train(import_torchshare().Rows(counts.copy(), labels))


def train(data: Dataset, **options: Any) -> float:
    torch.manual_seed(0)
    model = Autoencoder(WORDS, CLASSES)
    loader = DataLoader(data, 128, shuffle=True, num_workers=2, **options)
    return train_epoch(model, torch.optim.Adam(model.parameters(), lr=0.01), loader)
