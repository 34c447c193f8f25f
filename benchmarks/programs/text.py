"""Two loader workers pad texts of different lengths, and a small classifier trains on them for one epoch."""

import numpy
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

WORDS, CLASSES = 5000, 4

Text = tuple[numpy.ndarray, int]


def make_texts(count: int) -> list[Text]:
    rng = numpy.random.default_rng(0)
    texts = [rng.integers(1, WORDS, length) for length in rng.integers(8, 128, count)]
    return [(words, int(words[0]) % CLASSES) for words in texts]


def pad(texts: list[Text]) -> dict[str, torch.Tensor]:
    tokens = pad_sequence([torch.from_numpy(words) for words, _ in texts], batch_first=True)
    return {"tokens": tokens, "mask": tokens != 0, "labels": torch.tensor([label for _, label in texts])}


def main(texts: list[Text]) -> float:
    torch.manual_seed(0)
    embedding, head = nn.Embedding(WORDS, 32), nn.Linear(32, CLASSES)
    optimizer, total = torch.optim.SGD([*embedding.parameters(), *head.parameters()], lr=0.1), 0.0
    for batch in DataLoader(texts, 32, shuffle=True, num_workers=2, collate_fn=pad):
        optimizer.zero_grad()
        mask = batch["mask"].unsqueeze(2)
        mean = (embedding(batch["tokens"]) * mask).sum(1) / mask.sum(1)
        loss = nn.functional.cross_entropy(head(mean), batch["labels"])
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total
