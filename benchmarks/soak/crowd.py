"""Producers and consumers of one bounded torchshare.Queue, which goes on while they are killed."""

import functools
import mmap
import queue
import random
from collections.abc import Iterator
from multiprocessing.process import BaseProcess

import numpy

import torchshare

from . import samples
from .commons import Commons
from .group import Group
from .processes import Failure, join, shared_numbers, start, wait_for_the_dead
from .samples import Sample

MAXSIZE = 6
_PRODUCERS = _CONSUMERS = 2
_LARGEST_BATCH = 3
_MOST_MESSAGES = 1 << 30  # of one producer and its successors; the account takes memory only as it fills


class Crowd(Group):
    """The queue, its processes, and an account of each message. A replacement takes its victim's place."""

    def __init__(self, commons: Commons, rng: random.Random, namespaces: float) -> None:
        self.queue = torchshare.Queue[tuple[int, bytes, Sample]](MAXSIZE)
        self._blocks_before = torchshare.stats().blocks
        self._serials = shared_numbers(_PRODUCERS)  # No serial is given twice, even if its put was cut short.
        self._sent = [mmap.mmap(-1, _MOST_MESSAGES) for _ in range(_PRODUCERS)]
        self._received = [mmap.mmap(-1, _MOST_MESSAGES) for _ in range(_PRODUCERS)]
        # For each process: how many messages a consumer may have taken but not yet recorded.
        self._in_hand = shared_numbers(_PRODUCERS + _CONSUMERS)
        self._stopping = shared_numbers(_PRODUCERS + _CONSUMERS)
        self._excused = 0
        super().__init__(_PRODUCERS + _CONSUMERS, commons, rng, namespaces)

    def _start(self, place: int) -> BaseProcess:
        name, job = ("producer", self._produce) if place < _PRODUCERS else ("consumer", self._consume)
        return start(name, functools.partial(job, place), self._rng, self._namespaces)

    def _produce(self, place: int, rng: random.Random) -> None:
        self._commons.arrive(rng)
        while not self._stopping[place]:
            self._commons.visit(rng)
            serials = range(self._serials[place], self._serials[place] + rng.randint(1, _LARGEST_BATCH))
            self._serials[place] = serials.stop
            items = [(place, _filler(serial), samples.make(serial, rng)) for serial in serials]
            self.queue.put_many(items) if len(items) > 1 else self.queue.put(items[0])
            self._sent[place][serials.start : serials.stop] = b"\1" * len(items)

    def _consume(self, place: int, rng: random.Random) -> None:
        self._commons.arrive(rng)
        latest = [-1] * _PRODUCERS
        for producer, filler, sample in self._arrivals(place, rng):
            if self._received[producer][sample.serial] or sample.serial <= latest[producer]:
                raise AssertionError(f"message {sample.serial} came twice, or out of order")
            self._received[producer][sample.serial], latest[producer] = 1, sample.serial
            self._in_hand[place] -= 1
            self._counts[place] += 1
            sample.verify()
            if filler != _filler(sample.serial):
                raise AssertionError(f"wrong bytes in the body of message {sample.serial}")

    def _arrivals(self, place: int, rng: random.Random) -> Iterator[tuple[int, bytes, Sample]]:
        while not (self._stopping[place] and self.queue.empty()):
            self._commons.visit(rng)
            self._in_hand[place] = most = rng.choice([1, 1, _LARGEST_BATCH])
            try:
                items = self.queue.get_many(most, timeout=0.1) if most > 1 else [self.queue.get(timeout=0.1)]
            except queue.Empty:
                items = []
            self._in_hand[place] = len(items)
            yield from items

    def _replace(self, place: int) -> None:
        self._excused += self._in_hand[place]
        self._in_hand[place] = 0
        super()._replace(place)

    def end(self) -> None:
        """Let the producers stop, and the consumers empty the queue. Then settle the account."""
        for place in range(len(self.processes)):
            self._stopping[place] = 1
            join(self.processes[place], (0,))
        lost = 0
        for count, *account in zip(self._serials, self._sent, self._received, strict=True):
            sent, received = (numpy.frombuffer(column, numpy.uint8, count) for column in account)
            lost += int((sent > received).sum())
        if lost > self._excused:
            raise Failure(f"{lost} messages are lost, and killed consumers had at most {self._excused}")
        self._commons.clear()
        wait_for_the_dead()
        if (left := torchshare.stats().blocks - self._blocks_before) != 0:
            raise Failure(f"{left} blocks are left while the queue is empty")
        try:
            self.queue.put_many([None] * MAXSIZE, block=False)
        except queue.Full:
            raise Failure("the queue has lost a slot") from None
        if not self.queue.full():
            raise Failure("the queue has gained a slot")
        self.queue.close()
        print(f"killed consumers took {lost:,} messages with them")


def _filler(serial: int) -> bytes:
    """Gives a message one of the three sizes that a queue treats differently."""
    return serial.to_bytes(8) * (10_000 if serial % 64 == 0 else 1000 if serial % 8 == 0 else 1)
