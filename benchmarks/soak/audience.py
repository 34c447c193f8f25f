"""Publishers and readers of one torchshare.Latest, which goes on while they are killed."""

import contextlib
import functools
import random
from multiprocessing.process import BaseProcess

from .commons import Commons
from .group import Group
from .processes import join, shared_numbers, start

_PUBLISHERS = _READERS = 2


class Audience(Group):
    """A message is a new version that a reader has checked."""

    def __init__(self, commons: Commons, rng: random.Random, namespaces: float) -> None:
        self._stopping = shared_numbers(1)
        super().__init__(_PUBLISHERS + _READERS, commons, rng, namespaces)

    def _start(self, place: int) -> BaseProcess:
        name = "publisher" if place < _PUBLISHERS else "reader"
        return start(name, functools.partial(self._run, place), self._rng, self._namespaces)

    def _run(self, place: int, rng: random.Random) -> None:
        self._commons.arrive(rng)
        seen = 0
        while not self._stopping[0]:
            if place < _PUBLISHERS:
                self._commons.publish(rng)
                continue
            with contextlib.suppress(TimeoutError):
                seen = self._commons.latest.wait(seen, timeout=0.1)
                self._commons.read(rng)
                self._counts[place] += 1

    def end(self) -> None:
        self._stopping[0] = 1
        for process in self.processes:
            join(process, (0,))
