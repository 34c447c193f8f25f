"""Train a text classifier with reader processes and Hogwild workers.

    python examples/text_classifier.py [FOLDER]

FOLDER has one sub-folder of text files per class. Without it, the task is to tell which package of
Python's standard library a few lines of source come from.

Readers hash text into sparse batches and put them on a queue. Workers take them off and train one
shared model without locks. It is plain torch.multiprocessing, with torchshare.Queue as its queue.
"""

import argparse
import math
import sys
import time
from multiprocessing.process import BaseProcess
from multiprocessing.synchronize import Event
from pathlib import Path

import corpus
import torch
import torch.multiprocessing as mp
from fasttext_model import LEARNING_RATE, FastText, accuracy, train_step

import torchshare

BATCH_SIZE = 64
Batches = torchshare.Queue[corpus.Batch | None]


def read(folder: Path | None, count: int, seed: int, queue: Batches, finished: Event) -> None:
    torch.set_num_threads(1)
    for batch in corpus.batches(corpus.load(folder).train, count, BATCH_SIZE, seed):
        queue.put(batch)
    # Without a heap, torch's transport needs the sender alive until its tensors have been received.
    finished.wait()


def work(model: FastText, queue: Batches, seen: torch.Tensor) -> None:
    torch.set_num_threads(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    for batch in iter(queue.get, None):
        train_step(model, optimizer, batch)
        seen += len(batch.labels)


class ProgressBar:
    """A bar that is redrawn in place on a terminal. In a log, it prints a line for each tenth."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.shown = -1

    def show(self, done: int) -> None:
        steps, end = (100, "\r") if sys.stderr.isatty() else (10, "\n")
        step = steps * done // self.total
        if step != self.shown:
            self.shown = step
            bar = "#" * (30 * done // self.total)
            line = f"{done / self.total:4.0%} |{bar:<30}| {done:,}/{self.total:,} examples"
            print(line, end="\n" if done == self.total else end, file=sys.stderr, flush=True)


def watch(everyone: list[BaseProcess], seen: torch.Tensor, total: int) -> None:
    """Return once the workers have seen `total` examples.

    Exit if a process fails, since its examples are lost and `total` would never be reached.
    """
    bar = ProgressBar(total)
    while True:
        done = int(seen.sum())
        bar.show(done)
        for process in everyone:
            if process.exitcode:
                sys.exit(f"\nerror: {process.name} died with exit code {process.exitcode}.")
        if done == total:
            return
        time.sleep(0.02)


def train(model: FastText, args: argparse.Namespace, examples: int) -> int:
    """Train on at least `examples` examples, and return how many the workers saw."""
    context = mp.get_context(args.start_method)
    queue, finished = Batches(maxsize=max(16, args.workers)), context.Event()
    seen = torch.zeros(args.workers, dtype=torch.int64).share_memory_()
    count = math.ceil(examples / BATCH_SIZE / args.readers)
    # The processes are daemons, so that they end with this one after an error or Ctrl-C.
    readers = [
        context.Process(
            target=read, args=(args.folder, count, i, queue, finished), name=f"reader {i}", daemon=True
        )
        for i in range(args.readers)
    ]
    workers = [
        context.Process(target=work, args=(model, queue, seen[i]), name=f"worker {i}", daemon=True)
        for i in range(args.workers)
    ]
    everyone = readers + workers
    for process in everyone:
        process.start()

    watch(everyone, seen, count * BATCH_SIZE * args.readers)
    finished.set()
    queue.put_many([None] * len(workers))
    for process in everyone:
        process.join()
    return int(seen.sum())


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="default: Python's standard library")
    parser.add_argument("--readers", type=positive, default=2, help="default: 2")
    parser.add_argument("--workers", type=positive, default=2, help="default: 2")
    parser.add_argument(
        "--examples", type=positive, help="how many to train on (default: 40,000 or 5 passes)"
    )
    parser.add_argument("--start-method", choices=mp.get_all_start_methods(), help="default: the platform's")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    try:
        data = corpus.load(args.folder)
    except corpus.CorpusError as error:
        sys.exit(f"error: {error}")
    print(f"classes: {', '.join(data.classes)}")
    print(f"examples: {len(data.train):,} to train on, {len(data.held_out):,} held out", flush=True)

    torch.manual_seed(0)
    model = FastText(len(data.classes)).share_memory()
    start = time.perf_counter()
    seen = train(model, args, args.examples or max(40_000, 5 * len(data.train)))
    seconds = time.perf_counter() - start

    print(f"transport: {torchshare.stats().transport}")
    print(f"speed: {seen / seconds:,.0f} examples a second")
    print(f"accuracy: {accuracy(model, data.held_out):.2f} (baseline {data.baseline:.2f})")


if __name__ == "__main__":
    main()
