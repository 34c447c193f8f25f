"""Producers and their consumer. The consumer is the process that runs the trial."""

import collections
import ctypes
import itertools
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
import torch.multiprocessing
from torch.utils.data import DataLoader, Dataset

from .payloads import FLOATS_A_PAGE, IMAGE
from .peers import Codec
from .trial import DEPTH, Trial, WrongMessage

Put = Callable[[Any], None]
Get = Callable[[], Any]

FORK = torch.multiprocessing.get_context("fork")
_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Child:
    """A forked process that runs `serve(order)` for each order, until it is stopped."""

    def __init__(self, serve: Callable[[Any], None]) -> None:
        orders, self._orders = FORK.Pipe(duplex=False)
        self.order = self._orders.send
        self.process = FORK.Process(target=self._run, args=(serve, orders.recv, os.getpid()), daemon=True)
        self.process.start()

    @staticmethod
    def _run(serve: Callable[[Any], None], next_order: Get, parent: int) -> None:
        die_with_parent()
        try:
            for order in iter(next_order, None):
                serve(order)
        except BaseException:
            # The parent would wait for this process's messages until its time-out.
            os.kill(parent, signal.SIGUSR1)
            raise

    def stop(self) -> None:
        self.order(None)
        self.process.join()


def open_channel(name: str) -> tuple[Put, Get]:
    if name == "Pipe":
        reader, writer = FORK.Pipe(duplex=False)
        return writer.send, reader.recv
    queue = FORK.Queue(DEPTH) if name == "Queue" else FORK.SimpleQueue()
    return queue.put, queue.get


class Link:
    """A source of stamped messages. Subclasses start their processes when made."""

    def __init__(self, trial: Trial) -> None:
        self.codec = Codec(trial)
        self.children: list[Child] = []
        self._next_stamp = 0

    def run(self, count: int) -> None:
        """Have `count` messages made, sent, received and checked."""
        stamps = range(self._next_stamp, self._next_stamp + count)
        self._next_stamp = stamps.stop
        if sorted(self.receive(stamps)) != self.codec.expected(stamps):
            raise WrongMessage(f"messages were lost, repeated or changed in {stamps}")

    def receive(self, stamps: range) -> list[int]:
        raise NotImplementedError

    def pids(self) -> list[int]:
        return [os.getpid(), *(child.pid for child in FORK.active_children())]

    def close(self) -> None:
        for child in self.children:
            child.stop()


class Stream(Link):
    """Producers put their shares of the stamps on one channel, as fast as it takes them."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self.put, self.get = open_channel(trial.channel)
        self.children = [Child(self._produce) for _ in range(trial.producers)]

    def _produce(self, stamps: range) -> None:
        put, make = self.put, self.codec.make
        for stamp in stamps:
            put(make(stamp))

    def receive(self, stamps: range) -> list[int]:
        for rank, child in enumerate(self.children):
            child.order(stamps[rank :: len(self.children)])
        get, read = self.get, self.codec.read
        return [read(get()) for _ in stamps]


class Echo(Link):
    """A round trip: a message goes out, is checked, and is answered by a fresh one like it."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self.ask, self.question = open_channel(trial.channel)
        self.reply, self.answer = open_channel(trial.channel)
        self.children = [Child(self._answer_all)]
        self.children[0].order(True)

    def _answer_all(self, _: object) -> None:
        while (wire := self.question()) is not None:
            self.reply(self.codec.make(int(self.codec.read(wire))))
            del wire

    def receive(self, stamps: range) -> list[int]:
        (stamp,) = stamps
        self.ask(self.codec.make(stamp))
        return [self.codec.read(self.answer())]

    def close(self) -> None:
        self.ask(None)
        super().close()


class StampedImages(Dataset):
    """Images held in memory, so that a worker's work is to collate and send. A fetch stamps every page."""

    def __init__(self, count: int) -> None:
        self.images = [torch.zeros(IMAGE) for _ in range(count)]
        self.arrays = [image.numpy().ravel() for image in self.images]

    def __getitem__(self, index: int) -> torch.Tensor:
        stamp, position = divmod(index, len(self.images))
        array = self.arrays[position]
        array[::FLOATS_A_PAGE] = array[-1] = stamp
        return self.images[position]


class Loader(Link):
    """A DataLoader whose workers are the producers."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self._closing = False
        self._loader = DataLoader(
            StampedImages(trial.message.size),
            batch_sampler=self._indices(trial.message.size),
            collate_fn=numpy.stack if trial.peer == "numpy" else None,
            num_workers=trial.producers,
            prefetch_factor=DEPTH // trial.producers,
            multiprocessing_context=FORK,
        )
        self._batches: Iterator[Any] | None = None

    def _indices(self, size: int) -> Iterator[range]:
        for start in itertools.takewhile(lambda _: not self._closing, itertools.count(0, size)):
            yield range(start, start + size)

    def receive(self, stamps: range) -> list[int]:
        if self._batches is None:
            self._batches = iter(self._loader)
        return [self.codec.read(next(self._batches)) for _ in stamps]

    def close(self) -> None:
        self._closing = True
        if self._batches is not None:
            collections.deque(self._batches, maxlen=0)


class NoSend(Link):
    """The harness alone: one process makes each message and checks it."""

    def receive(self, stamps: range) -> list[int]:
        make, read = self.codec.make, self.codec.read
        return [read(make(stamp)) for stamp in stamps]


class Memcpy(Link):
    """One copy of the message's bytes between two warm buffers."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self.source, self.target = (torch.ones(self.codec.payload.nbytes, dtype=torch.uint8) for _ in "st")

    def run(self, count: int) -> None:
        source, target = memoryview(self.source.numpy()), memoryview(self.target.numpy())
        for _ in range(count):
            target[:] = source


def open_link(trial: Trial) -> Link:
    if trial.peer == "ray":
        from .ray_link import RayEcho, RayStream

        return RayEcho(trial) if trial.measure == "latency" else RayStream(trial)
    if trial.measure == "latency":
        return Echo(trial)
    floor = {"memcpy": Memcpy, "no-send": NoSend}.get(trial.peer)
    return (floor or (Loader if trial.channel == "DataLoader" else Stream))(trial)
