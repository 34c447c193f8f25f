"""The way of `worker.report()` to the parent's bar and monitor.

Each worker adds its reports to a tally in shared memory, and the parent empties the tally when it wants to
know. So the parent sees every report exactly once, and sees it as soon as it is made.
"""

import threading
import time
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy
import torch

from .memory import SharedValue
from .protocol import PAUSE, Links, Paused

# The sum of the counts; the sum and the number of each metric's values; the latest value of each metric.
Tally = tuple[float, dict[str, tuple[float, int]], dict[str, float | str]]

_SLOW_VALUES_EVERY_S = 0.1


class Reporter:
    """A worker's side: fills its tally, and waits while the parent has paused the run."""

    def __init__(self, links: Links, wait_for_gpus: Callable[[], None]) -> None:
        self._connection = links.connection
        self._flags = links.flags.values
        self._tally = links.tally
        self._wait_for_gpus = wait_for_gpus
        self._lock = threading.Lock()
        # Reading a GPU tensor waits for the GPU, and str() may be slow, so these are not read at every step.
        self._on_gpu: list[tuple[str, torch.Tensor]] = []
        self._others: dict[str, Any] = {}
        self._slow_values_due = 0.0

    def report(self, count: float, metrics: dict[str, Any]) -> None:
        if self._tally is None or self._connection.closed:  # it is closed in a process that the worker forks
            return
        with self._lock:
            pausing = self._flags[PAUSE]
            values: list[tuple[str, float | str]] = []
            for name, value in metrics.items():
                if isinstance(value, torch.Tensor) and value.numel() == 1:
                    if not value.is_cpu:
                        self._on_gpu.append((name, value.detach().clone()))
                        continue
                    value = value.item()
                elif isinstance(value, numpy.ndarray | numpy.generic) and value.size == 1:
                    value = value.item()
                if isinstance(value, float | int | Real):
                    values.append((name, value if type(value) is int else float(value)))
                else:
                    self._others[name] = value
            if (self._on_gpu or self._others) and (pausing or time.monotonic() >= self._slow_values_due):
                values += self._take_slow_values()
            self._add(count, values)
            if pausing and self._tally is not None:
                self._wait_for_gpus()
                self._connection.send(Paused())
                self._connection.recv_bytes()

    def close(self) -> None:
        """Add what is still unread. From now on, the reports of any thread that still runs are ignored."""
        with self._lock:
            if values := self._take_slow_values():
                self._add(0, values)
            self._tally = None

    def _take_slow_values(self) -> list[tuple[str, float | str]]:
        numbers = [(name, float(tensor.real)) for name, tensor in self._on_gpu]
        texts = [(name, " ".join(str(value).split())) for name, value in self._others.items()]
        self._on_gpu, self._others = [], {}
        self._slow_values_due = time.monotonic() + _SLOW_VALUES_EVERY_S
        return [*numbers, *texts]

    def _add(self, count: float, values: list[tuple[str, float | str]]) -> None:
        if self._tally is None:
            return
        with self._tally:
            earlier, sums, latest = self._tally.read() or (0, {}, {})
            for name, value in values:
                latest[name] = value
                if not isinstance(value, str):
                    total, number = sums.get(name, (0.0, 0))
                    sums[name] = total + value, number + 1
            self._tally.write((earlier + count, sums, latest))


class Totals:
    """The parent's side: what all workers have reported."""

    def __init__(self) -> None:
        self.count: float = 0
        self.latest: dict[str, float | str] = {}
        self._sums: dict[str, tuple[float, int]] = {}

    def collect(self, shared: SharedValue) -> bool:
        """Empty one worker's tally into the totals. Return whether it held any report."""
        with shared:
            tally: Tally | None = shared.read()
            shared.write(None)
        if tally is None:
            return False
        count, sums, latest = tally
        self.count += count
        self.latest.update(latest)
        for name, (total, number) in sums.items():
            earlier_total, earlier_number = self._sums.get(name, (0.0, 0))
            self._sums[name] = earlier_total + total, earlier_number + number
        return True

    def take_means(self) -> dict[str, float]:
        """The mean of each metric's numbers that were collected since the last call."""
        sums, self._sums = self._sums, {}
        return {name: total / number for name, (total, number) in sums.items()}
