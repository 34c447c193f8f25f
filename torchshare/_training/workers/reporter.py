"""What `worker.report()` does: it adds to the worker's tally, and waits while the run is paused."""

import threading
import time
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy
import torch

from .protocol import PAUSE, Links, Paused

_SLOW_VALUES_EVERY_S = 0.1
_NUMPY = numpy.ndarray | numpy.generic
_NUMBER = float | Real  # float comes first, since the check for Real is slow


class Reporter:
    def __init__(self, links: Links, wait_for_gpus: Callable[[], None]) -> None:
        self._connection = links.connection
        self._flags = links.flags.view("q")
        self._tally = links.tally
        self._wait_for_gpus = wait_for_gpus
        self._lock = threading.Lock()
        self._has_ended = False
        # Reading a GPU tensor waits for the GPU, and str() may be slow, so these are not read at every step.
        self._on_gpu: list[tuple[str, torch.Tensor]] = []
        self._others: dict[str, Any] = {}
        self._slow_values_due = 0.0

    def report(self, count: float, metrics: dict[str, Any]) -> None:
        if self._tally is None or self._connection.closed:  # it is closed in a process that the worker forks
            return
        with self._lock:
            if self._has_ended:
                return
            pausing = self._flags[PAUSE]
            self._tally.add(count, self._numbers_in(metrics))
            if (self._on_gpu or self._others) and (pausing or time.monotonic() >= self._slow_values_due):
                self._add_slow_values()
            if pausing:
                self._wait_for_gpus()
                self._connection.send(Paused())
                self._connection.recv_bytes()

    def close(self) -> None:
        """Add what is still unread. From now on, the reports of any thread that still runs are ignored."""
        with self._lock:
            self._has_ended = True
            self._add_slow_values()

    def _numbers_in(self, metrics: dict[str, Any]) -> list[tuple[str, float]]:
        """The metrics that are numbers and quick to read. The others are set aside."""
        numbers = []
        for name, value in metrics.items():
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                if not value.is_cpu:
                    self._on_gpu.append((name, value.detach().clone()))
                    continue
                value = value.item()
            elif isinstance(value, _NUMPY) and value.size == 1:
                value = value.item()
            if isinstance(value, _NUMBER):
                try:
                    numbers.append((name, float(value)))
                except OverflowError:  # an int beyond the range of a float is shown as text
                    self._others[name] = value
            else:
                self._others[name] = value
        return numbers

    def _add_slow_values(self) -> None:
        if self._tally is None:
            return
        for name, tensor in self._on_gpu:
            self._tally.add(0, [(name, float(tensor.real))])
        if self._others:
            self._tally.add_texts({name: " ".join(str(text).split()) for name, text in self._others.items()})
        self._on_gpu, self._others = [], {}
        self._slow_values_due = time.monotonic() + _SLOW_VALUES_EVERY_S
