"""Processes that go on working while one after another is killed and replaced."""

import abc
import random
from multiprocessing.process import BaseProcess

from .commons import Commons
from .processes import Watchdog, join, shared_numbers


class Group(abc.ABC):
    """The constructor starts the processes, so a subclass calls it last."""

    def __init__(self, size: int, commons: Commons, rng: random.Random, namespaces: float) -> None:
        self._commons, self._rng, self._namespaces = commons, rng, namespaces
        self._counts = shared_numbers(size)  # For each process, its messages so far.
        self._watchdog = Watchdog()
        self.processes = [self._start(place) for place in range(size)]

    @abc.abstractmethod
    def _start(self, place: int) -> BaseProcess: ...

    @property
    def messages(self) -> int:
        return sum(self._counts)

    def check_running(self) -> None:
        self._watchdog.check(self.processes, self.messages)

    def replace_one(self) -> None:
        place = self._rng.randrange(len(self.processes))
        self.processes[place].kill()
        join(self.processes[place], (-9,))
        self._replace(place)

    def _replace(self, place: int) -> None:
        self.processes[place] = self._start(place)
