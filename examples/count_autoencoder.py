"""Trains an autoencoder on a SciPy matrix of word counts, with labels from a data frame.

python examples/count_autoencoder.py [FOLDER]

FOLDER has a sub-folder of text files for each label. By default the texts are passages of Python's standard
library, labelled by their package. It needs scikit-learn and pandas.
"""

import sys
from pathlib import Path

import corpus
import pandas
import torch
from autoencoder_model import Autoencoder, train_epoch
from sklearn.feature_extraction.text import CountVectorizer
from torch.utils.data import DataLoader, Subset

import torchshare

EPOCHS, WORDS = 8, 2000


def main() -> None:
    try:
        texts = corpus.load(Path(sys.argv[1]) if len(sys.argv) > 1 else None)
    except corpus.CorpusError as error:
        sys.exit(str(error))
    frame = pandas.DataFrame(texts.train + texts.held_out).astype({"label": "category"})
    counts = CountVectorizer(max_features=WORDS, dtype="float32").fit_transform(frame["text"])
    print(f"{counts.shape[0]:,} passages by {counts.shape[1]:,} words, with {counts.nnz:,} entries")

    data = torchshare.Rows(counts, frame["label"])
    loader = DataLoader(Subset(data, range(len(texts.train))), 128, shuffle=True, num_workers=1)
    held_out, labels = data[len(texts.train) :]

    torch.set_num_threads(1)  # The model is too small to gain from more, and the worker needs a core.
    torch.manual_seed(0)
    model = Autoencoder(counts.shape[1], len(texts.classes))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(1, EPOCHS + 1):
        train_epoch(model, optimizer, loader)
        with torch.no_grad():
            loss, scores = model(held_out)
        accuracy = (scores.argmax(1) == labels).float().mean()
        print(f"epoch {epoch}: held-out loss {loss:.2f}, accuracy {accuracy:.0%}")
    print(f"Always answering with the commonest label gives {texts.baseline:.0%}.")


if __name__ == "__main__":
    main()
