"""A sender, a relay and a receiver, and the account of what they have sent and received."""

import contextlib
import functools
import itertools
import queue
import random
from collections.abc import Iterator

from . import samples
from .commons import Commons
from .processes import FORK, Failure, Watchdog, join, shared_numbers, start
from .samples import Sample

ROLES = ("sender", "relay", "receiver")
_KEPT = 32


class Link:
    """A Pipe or a Queue with one writer and one reader."""

    def __init__(self, rng: random.Random) -> None:
        self.queue = FORK.Queue(rng.choice([2, 64])) if rng.random() < 0.5 else None
        self.reader, self.writer = (
            (self.queue._reader, self.queue._writer) if self.queue else FORK.Pipe(False)
        )
        self.sent, self.received, self.abandoned = (shared_numbers(1) for _ in range(3))

    def send(self, sample: Sample) -> None:
        if self.queue is None:
            self.writer.send(tuple(sample))
        else:
            self._put(tuple(sample))
        self.sent[0] += 1

    def _put(self, message: object) -> None:
        self.queue._ignore_epipe = True
        while not self.abandoned[0]:
            with contextlib.suppress(queue.Full):
                return self.queue.put(message, timeout=0.01)
        self.queue.cancel_join_thread()
        raise BrokenPipeError

    def __iter__(self) -> Iterator[Sample]:
        for serial in itertools.count():
            try:
                sample = Sample(*(self.queue.get() if self.queue else self.reader.recv()))
            except (EOFError, OSError) as error:
                if isinstance(error, EOFError) or "end of file during message" in str(error):
                    return
                raise
            if sample.serial != serial:
                raise AssertionError(f"message {sample.serial} came in the place of {serial}")
            sample.verify()
            self.received[0] += 1
            yield sample


class Chain:
    def __init__(self, commons: Commons, rng: random.Random, namespaces: float) -> None:
        """`namespaces` is the chance for each process to get a PID namespace of its own."""
        self._commons = commons
        self.links = [Link(rng), Link(rng)]
        self._stopping = shared_numbers(1)
        self._watchdog = Watchdog()
        self.processes = [
            start(role, functools.partial(self._run, place), rng, namespaces)
            for place, role in enumerate(ROLES)
        ]
        for link in self.links:
            link.reader.close()
            link.writer.close()

    def _run(self, place: int, rng: random.Random) -> None:
        kept = list[Sample]()
        for number, link in enumerate(self.links):
            if number != place:
                link.writer.close()
            if number != place - 1:
                link.reader.close()
        self._commons.arrive(rng)
        fresh = (samples.make(serial, rng) for serial in itertools.count())
        source = (
            self.links[place - 1] if place else itertools.takewhile(lambda _: not self._stopping[0], fresh)
        )
        with contextlib.suppress(BrokenPipeError):
            for sample in source:
                if place < len(self.links):
                    self.links[place].send(sample)
                self._commons.visit(rng)
                if rng.random() < 0.1:
                    kept.append(sample)
                if len(kept) > _KEPT:
                    kept.pop(rng.randrange(_KEPT)).verify()
        for sample in kept:
            sample.verify()

    @property
    def messages(self) -> int:
        return sum(link.received[0] for link in self.links)

    def check_running(self) -> None:
        self._watchdog.check(self.processes, self.messages)

    def end(self, victim: int | None, *, alone: bool = True) -> int:
        """Kill the process in that place, or else let the sender stop. Then settle the account.

        Unless the victim is `alone`, those that feed it are killed too. Returns how many a kill has ended.
        """
        kills, victims = 0, [] if victim is None else range(victim if alone else 0, victim + 1)
        for place in victims:
            self.processes[place].kill()
        if victim is None:
            self._stopping[0] = 1
        for link in self.links[: victim or 0]:
            link.abandoned[0] = 1
        for place, process in enumerate(self.processes):
            kills += join(process, (0, -9) if place in victims else (0,)) == -9
        for number, link in list(enumerate(self.links))[victim or 0 :]:
            # A killed sender may have put messages on a Queue that its feeder had not yet written.
            if link.received[0] < link.sent[0] and not (link.queue and number == victim):
                raise Failure(f"{link.sent[0]} messages were sent, and {link.received[0]} arrived")
        return kills
