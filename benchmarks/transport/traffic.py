"""Producers and consumers. Each function here is the body of a trial, and fails on a wrong message."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from ..cases import Figures, WrongResult
from ..processes import start
from ..timing import mean_time, samples, time_of
from .payloads import FLOATS_A_PAGE, Dense, Payload
from .peers import CHANNELS, DEPTH, Channel, spdl_source

IMAGE = torch.Size([3, 224, 224])
BATCH = 32


def expect(stamp: int, expected: int) -> None:
    if stamp != expected:
        raise WrongResult(f"message {stamp} arrived in the place of message {expected}")


def consume(get: Callable[[], Any], payload: Payload, seconds: float) -> Figures:
    """The time for each message of an endless source."""
    stamps, read = itertools.count(), payload.read
    return {"seconds": mean_time(lambda: expect(read(get()), next(stamps)), seconds)}


def stream_over(channel: Channel, payload: Payload, seconds: float) -> Figures:
    """One producer sends as fast as the channel allows, and this process receives."""

    def produce() -> None:
        for stamp in itertools.count():
            channel.put(stamp)

    start(produce)
    return consume(channel.get, payload, seconds)


def stream(peer: str, payload: Payload, seconds: float) -> Figures:
    if peer == "spdl":
        return consume(spdl_source(payload), payload, seconds)
    return stream_over(CHANNELS[peer](payload), payload, seconds)


def round_trips(peer: str, payload: Payload, seconds: float) -> Figures:
    """A message goes out, is checked, and is answered by a fresh one like it. Only one is under way."""
    questions, answers, stamps = CHANNELS[peer](payload), CHANNELS[peer](payload), itertools.count()

    def answer() -> None:
        while True:
            answers.put(payload.read(questions.get()))

    def ask() -> None:
        questions.put(stamp := next(stamps))
        expect(payload.read(answers.get()), stamp)

    start(answer)
    times = samples(lambda: time_of(ask), seconds)
    return {"seconds": statistics.median(times), "p99_seconds": times[len(times) * 99 // 100]}


class StampedImages(Dataset):
    """Images that are held in memory, so that a worker's whole work is to collate and to send."""

    def __init__(self) -> None:
        self.images = [torch.zeros(IMAGE) for _ in range(BATCH)]
        self.arrays = [image.numpy().ravel() for image in self.images]

    def __len__(self) -> int:
        return 1 << 28

    def __getitem__(self, index: int) -> torch.Tensor:
        stamp, position = divmod(index, BATCH)
        array = self.arrays[position]
        array[::FLOATS_A_PAGE] = array[-1] = stamp
        return self.images[position]


def load_batches(peer: str, seconds: float) -> Figures:
    """The producer is the one worker of a DataLoader."""
    CHANNELS[peer](Dense(4))  # This imports torchshare or chooses torch's strategy, as the peer needs.
    batches = iter(DataLoader(StampedImages(), BATCH, num_workers=1, prefetch_factor=DEPTH))
    return consume(batches.__next__, Dense(4 * BATCH * IMAGE.numel()), seconds)
