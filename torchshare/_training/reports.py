"""What `worker.report()` does: it adds to the worker's log, and waits while the run is paused.

The worker appends each report to a log in shared memory, with no lock and no system call. The parent takes
the entries under the log's lock, so it sees each exactly once, and as soon as it is made. When the log has
grown long, the worker replaces what the parent has not taken by one entry that sums it up.
"""

import marshal
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy
import torch

from .._system import interrupts
from .._system.shared_memory import SharedLog
from .job import PAUSE, PAUSED, Links

_SLOW_VALUES_EVERY_S = 0.1
_PAUSE_POLL_S = 0.001
_SHORTEST_FULL_LOG = 64 << 10
_LONGEST_TEXT = 500
_NUMPY = numpy.ndarray | numpy.generic
_NUMBER = float | Real  # float comes first, since the check for Real is slow


@dataclass
class Totals:
    """What any number of reports add up to."""

    count: float = 0
    latest: dict[str, float | str] = field(default_factory=dict)
    sums: dict[str, tuple[float, int]] = field(default_factory=dict)  # the sum, and how many values it has

    def add(self, entries: list[bytes]) -> None:
        """Each entry is a count and the metrics of one report, or else the three fields of a `Totals`."""
        sums = self.sums
        for count, latest, summed in map(marshal.loads, entries):
            self.count += count
            self.latest.update(latest)
            if summed is None:
                summed = {name: (value, 1) for name, value in latest.items() if type(value) is float}
            for name, (total, number) in summed.items():
                earlier_total, earlier_number = sums.get(name, (0.0, 0))
                sums[name] = earlier_total + total, earlier_number + number
        if type(self.count) is float and self.count.is_integer():
            self.count = int(self.count)

    def take_means(self) -> dict[str, float]:
        """The mean of each metric's numbers since the last call."""
        sums, self.sums = self.sums, {}
        return {name: total / number for name, (total, number) in sums.items()}


class Reporter:
    """The worker's side. `before_pause` makes the shared model complete for the monitor to read."""

    def __init__(self, rank: int, links: Links, before_pause: Callable[[], None]) -> None:
        self._log: SharedLog | None = links.log
        self._flags = links.flags.words
        self._paused = PAUSED + rank
        self._before_pause = before_pause
        self._connection = links.connection
        self._full = _SHORTEST_FULL_LOG
        self._lock = threading.RLock()
        self._is_writing = False
        self._fn_thread = threading.get_ident()
        self._fn_reports = False
        self._waiting: deque[tuple[float, dict[str, Any]]] = deque()
        # Reading a GPU tensor waits for the GPU, and str() may be slow, so these are not read at every step.
        self._on_gpu: deque[tuple[str, torch.Tensor]] = deque()
        self._others: dict[str, Any] = {}
        self._slow_values_due = 0.0

    def report(self, count: float, metrics: dict[str, Any]) -> None:
        if self._log is None or self._connection.closed:  # it is closed in a process that the worker forks
            return
        pause = self._flags[PAUSE]
        self._waiting.append((count, metrics))
        is_fn = threading.get_ident() == self._fn_thread
        self._fn_reports |= is_fn
        if not (self._write_waiting(everything=bool(pause)) and pause):
            return
        # A signal handler, or a thread beside the training loop, may report in the middle of a step.
        if (is_fn or not self._fn_reports) and not interrupts.in_handler():
            self._before_pause()
            self._wait_out(pause)

    def close(self) -> None:
        """Add what is still unread. From now on, the reports of any thread that still runs are ignored."""
        with self._lock:
            self._write_waiting(everything=True)
            self._log = None

    def _write_waiting(self, everything: bool) -> bool:
        """Returns False if this call has interrupted another, which then writes its report."""
        with self._lock:
            if self._is_writing or (log := self._log) is None:
                return False
            try:
                self._is_writing = True
                while self._waiting:
                    count, metrics = self._waiting.popleft()
                    self._write(log, count, self._numbers_in(metrics))
                if (self._on_gpu or self._others) and (
                    everything or time.monotonic() >= self._slow_values_due
                ):
                    self._write_slow_values(log)
            finally:
                self._is_writing = False
        return True

    def _wait_out(self, pause: int) -> None:
        """What a signal handler raises meanwhile is raised afterwards, or else the worker would train on."""
        raised = None
        while self._flags[PAUSE] == pause:
            try:
                self._flags[self._paused] = pause
                while self._flags[PAUSE] == pause:
                    time.sleep(_PAUSE_POLL_S)
            except BaseException as error:
                raised = raised or error
        if raised is not None:
            raise raised

    def _write(self, log: SharedLog, count: float, metrics: dict[str, Any]) -> None:
        log.append(marshal.dumps((count, metrics, None)))
        if log.used > self._full:
            log.locked(lambda: self._sum_up(log))

    def _sum_up(self, log: SharedLog) -> None:
        totals = Totals()
        totals.add(log.entries())
        log.replace(marshal.dumps((totals.count, totals.latest, totals.sums)))
        # The log may grow by half before the next time, so that many names cost time in proportion.
        self._full = log.used + max(_SHORTEST_FULL_LOG, log.used // 2)

    def _numbers_in(self, metrics: dict[str, Any]) -> dict[str, float]:
        """The metrics that are numbers and quick to read. The others are set aside."""
        numbers = {}
        for name, value in metrics.items():
            if type(name) is not str:
                name = str.__str__(name)  # marshal refuses a subclass, such as a StrEnum
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                if not value.is_cpu:
                    self._on_gpu.append((name, value.detach().clone()))
                    continue
                value = value.item()
            elif isinstance(value, _NUMPY) and value.size == 1:
                value = value.item()
            # An int beyond the range of a float is shown as text.
            if isinstance(value, _NUMBER) and not (type(value) is int and value.bit_length() > 1023):
                numbers[name] = float(value)
            else:
                self._others[name] = value
        return numbers

    def _write_slow_values(self, log: SharedLog) -> None:
        while self._on_gpu:
            name, tensor = self._on_gpu.popleft()
            self._write(log, 0, {name: float(tensor.real)})
        others, self._others = self._others, {}
        self._write(
            log, 0, {name: " ".join(str(text).split())[:_LONGEST_TEXT] for name, text in others.items()}
        )
        self._slow_values_due = time.monotonic() + _SLOW_VALUES_EVERY_S
