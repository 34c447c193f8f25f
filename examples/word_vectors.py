"""Train word vectors in a Hogwild run that is logged, checkpointed, stopped early and resumed.

    python examples/word_vectors.py [FOLDER] [--out FOLDER]

FOLDER is as for text_classifier.py. The model is word2vec's skip-gram with negative sampling: two tables with
sparse gradients. Its score is how often, in held-out files, it prefers a word's true neighbour to a random
word of the text. Chance is 0.5.

End the program in any way, even with kill -9, and run it again: it goes on from its last checkpoint.
"""

import argparse
import os
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import corpus
import torch
from text_classifier import positive
from torch import nn

import torchshare

WORDS, WIDTH, WINDOW, NEGATIVES = 5000, 32, 3, 3
BATCH_SIZE = 256
LEARNING_RATE = 0.02


class SkipGram(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.centres = nn.Embedding(words, WIDTH, sparse=True)
        self.contexts = nn.Embedding(words, WIDTH, sparse=True)
        nn.init.normal_(self.centres.weight, std=0.1)
        nn.init.normal_(self.contexts.weight, std=0.1)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        """How well the first word of each row goes with each of the others."""
        return (self.centres(batch[:, :1]) * self.contexts(batch[:, 1:])).sum(2)


def read_words(folder: Path | None) -> tuple[list[str], torch.Tensor, torch.Tensor]:
    """Return the commonest words, then the training and the held-out text as indices into that list."""
    data = corpus.load(folder)
    texts = [
        re.findall(r"[^\W\d_]+", " ".join(example.text for example in part).lower())
        for part in (data.train, data.held_out)
    ]
    numbers = {word: number for number, (word, _) in enumerate(Counter(texts[0]).most_common(WORDS))}
    train, held_out = (torch.tensor([numbers[word] for word in text if word in numbers]) for text in texts)
    if min(len(train), len(held_out)) <= 2 * WINDOW:
        raise corpus.CorpusError(f"{folder} has too few words to train on: give it more text.")
    return list(numbers), train, held_out


def draw(text: torch.Tensor, rows: int) -> torch.Tensor:
    """Each row has a word, one of its neighbours, and NEGATIVES words from anywhere in the text."""
    places = torch.randint(WINDOW, len(text) - WINDOW, (rows, 2 + NEGATIVES))
    places[:, 1] = places[:, 0] + torch.randint(1, WINDOW + 1, (rows,)) * (2 * torch.randint(2, (rows,)) - 1)
    return text[places]


@torch.no_grad()
def score(model: SkipGram, batch: torch.Tensor) -> float:
    fits = model(batch)
    return ((fits[:, :1] - fits[:, 1:]).sign().mean().item() + 1) / 2


def train(worker: torchshare.Worker, text: torch.Tensor, steps: range) -> None:
    signs = torch.tensor([1.0] + [-1.0] * NEGATIVES)
    for _ in worker.shard(steps):
        if worker.stopping:
            break
        worker.optimizer.zero_grad()
        loss = -nn.functional.logsigmoid(worker.model(draw(text, BATCH_SIZE)) * signs).mean()
        loss.backward()
        worker.optimizer.step()
        worker.report(loss=loss)


def save(checkpoint: dict[str, Any], path: Path) -> None:
    """Write under another name and then rename, so that a kill during the write leaves the old file whole."""
    partial = path.with_suffix(".partial")
    torch.save(checkpoint, partial)
    os.replace(partial, path)


class Experiment:
    """What a checkpoint holds, and the monitor that writes it."""

    def __init__(self, args: argparse.Namespace, words: list[str], held_out: torch.Tensor) -> None:
        self.args, self.words = args, words
        torch.manual_seed(0)
        self.held_out = draw(held_out, 20_000)
        self.model = SkipGram(len(words))
        self.optimizer = torch.optim.SparseAdam(self.model.parameters(), lr=LEARNING_RATE)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, args.steps)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.best, self.checks_without_gain = 0.0, 0
        if (args.out / "latest.pt").exists():
            self.resume(torch.load(args.out / "latest.pt"))
        self.checked_at = self.step

    @property
    def step(self) -> int:
        return self.scheduler.last_epoch

    @property
    def out_of_patience(self) -> bool:
        return self.checks_without_gain >= self.args.patience

    def resume(self, checkpoint: dict[str, Any]) -> None:
        if (checkpoint["words"], checkpoint["scheduler"]["T_max"]) != (self.words, self.args.steps):
            sys.exit(f"error: {self.args.out} holds a run with other text or --steps: give another --out.")
        for name, part in self.parts.items():
            part.load_state_dict(checkpoint[name])
        self.checks_without_gain = checkpoint["checks_without_gain"]
        # The best score is read from best.pt. That file is written before latest.pt, so it is the more recent
        # of the two if the program was killed in between.
        self.best = torch.load(self.args.out / "best.pt")["score"]
        print(f"resuming at step {self.step}")

    def keep_if_best(self, now: float) -> None:
        if now > self.best:
            self.best = now
            checkpoint = {"model": self.model.state_dict(), "words": self.words, "score": now}
            save(checkpoint, self.args.out / "best.pt")

    def save_latest(self) -> None:
        checkpoint = {name: part.state_dict() for name, part in self.parts.items()}
        checkpoint |= {"words": self.words, "checks_without_gain": self.checks_without_gain}
        save(checkpoint, self.args.out / "latest.pt")

    def watch(self, run: torchshare.Run) -> None:
        """Score the model and save it after each --check-every steps, and after the schedule's last step."""
        new_steps = self.step - self.checked_at
        is_due = new_steps >= self.args.check_every or (new_steps > 0 and self.step == self.args.steps)
        if not is_due or self.out_of_patience:
            return
        with run.paused():
            self.checked_at = self.step
            now = score(self.model, self.held_out)
            has_gained = now > self.best + self.args.min_gain
            self.checks_without_gain = 0 if has_gained else self.checks_without_gain + 1
            self.keep_if_best(now)
            self.save_latest()
            rate, loss = self.scheduler.get_last_lr()[0], run.metrics.get("loss", torch.nan)
            print(
                f"step {self.step}: rate {rate:.10f}, loss {loss:.4f}, held-out score {now:.4f}", flush=True
            )
            if self.out_of_patience:
                print(f"stopping early: the last {self.args.patience} checks have gained too little")
                run.stop()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)

    def option(name: str, kind: Any, default: Any, meaning: str) -> None:
        parser.add_argument(name, type=kind, default=default, help=f"{meaning} (default: {default})")

    parser.add_argument("folder", nargs="?", type=Path, help="default: Python's standard library")
    option("--out", Path, Path("results/word_vectors"), "the folder for best.pt and latest.pt")
    option("--workers", positive, 2, "the number of processes")
    option("--steps", positive, 20_000, "the length of the schedule")
    option("--check-every", positive, 500, "the fewest steps between two checks of the score")
    option("--patience", positive, 3, "stop after this many checks without a gain")
    option("--min-gain", float, 0.001, "the smallest rise of the score that counts as a gain")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    try:
        words, text, held_out = read_words(args.folder)
        args.out.mkdir(parents=True, exist_ok=True)
    except (corpus.CorpusError, OSError) as error:
        sys.exit(f"error: {error}")
    experiment = Experiment(args, words, held_out)
    model, remaining = experiment.model, range(experiment.step, args.steps)
    if remaining and not experiment.out_of_patience:
        torchshare.hogwild(
            train,
            model,
            args=(text, remaining),
            optimizer=experiment.optimizer,
            scheduler=experiment.scheduler,
            monitor=experiment.watch,
            monitor_every=0.5,
            workers=args.workers,
            seed=experiment.step,  # a resumed run must not draw the first run's batches again
            progress=len(remaining),
        )

    model.load_state_dict(torch.load(args.out / "best.pt")["model"])
    print(f"best held-out score: {score(model, experiment.held_out):.4f} (chance 0.5)")
    vectors = nn.functional.normalize(model.centres.weight.detach())
    for number in range(len(words))[20:100:20]:
        nearest = (vectors @ vectors[number]).topk(6).indices[1:]
        print(f"near {words[number]!r}: {', '.join(words[other] for other in nearest)}")


if __name__ == "__main__":
    main()
