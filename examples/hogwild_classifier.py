"""Train the text classifier with one call to torchshare.hogwild.

    python examples/hogwild_classifier.py [FOLDER]

FOLDER is as for text_classifier.py. The workers share the model and Adagrad's state.
"""

import sys
from pathlib import Path

import corpus
import torch
from fasttext_model import FastText, accuracy

import torchshare

STEPS = 400
BATCH_SIZE = 64


def train(worker: torchshare.Worker, examples: list[corpus.Example]) -> None:
    steps = len(worker.shard(range(STEPS)))
    for batch in corpus.batches(worker.shard(examples), steps, BATCH_SIZE, seed=worker.rank):
        worker.optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(worker.model(batch.features), batch.labels)
        loss.backward()
        worker.optimizer.step()
        worker.report(loss=loss)


def main() -> None:
    try:
        data = corpus.load(Path(sys.argv[1]) if len(sys.argv) > 1 else None)
    except corpus.CorpusError as error:
        sys.exit(f"error: {error}")
    torch.manual_seed(0)
    model = FastText(len(data.classes))
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    torchshare.hogwild(train, model, optimizer=optimizer, args=(data.train,), workers=2, progress=STEPS)
    print(f"accuracy: {accuracy(model, data.held_out):.2f} (baseline {data.baseline:.2f})")


if __name__ == "__main__":
    main()
