"""One worker's reports, in shared memory. The parent sees each exactly once, and as soon as it is made.

The worker appends each report to a log of floats, with no lock and no system call. Under a lock, the parent
reads the log from where it last stopped. If the log fills up first, the worker sums it up itself, leaves the
sums for the parent under the same lock, and starts the log anew.
"""

from dataclasses import dataclass, field

from ..._reducers import Reduced
from .memory import SharedArray, SharedValue

# A log has two positions, and then pairs of floats: the number of a metric's name, or _COUNT, and a value.
_READ, _WRITTEN, _PAIRS = range(3)
_COUNT = -1
_LOG_LENGTH = 4096


@dataclass
class Totals:
    """What any number of reports add up to."""

    count: float = 0
    sums: dict[str, tuple[float, int]] = field(default_factory=dict)  # the sum, and how many values it has
    latest: dict[str, float | str] = field(default_factory=dict)

    def add_sum(self, name: str, total: float, number: int) -> None:
        earlier_total, earlier_number = self.sums.get(name, (0.0, 0))
        self.sums[name] = earlier_total + total, earlier_number + number

    def take_means(self) -> dict[str, float]:
        """The mean of each metric's numbers since the last call."""
        sums, self.sums = self.sums, {}
        return {name: total / number for name, (total, number) in sums.items()}


class Tally:
    def __init__(self, logs: SharedArray, rank: int, summary: SharedValue) -> None:
        self._arguments = logs, rank, summary
        self._log = logs.view("d")[rank * _LOG_LENGTH :][:_LOG_LENGTH]
        self._summary = summary  # the metrics' names, and the Totals that wait for the parent or None
        self._numbers: dict[str, int] = {}  # in the worker: the number of each name in the log

    def __reduce__(self) -> Reduced:
        return Tally, self._arguments

    @classmethod
    def create(cls, workers: int) -> list["Tally"]:
        logs = SharedArray.create(workers * _LOG_LENGTH)
        return [cls(logs, rank, SharedValue.create()) for rank in range(workers)]

    def add(self, count: float, values: list[tuple[str, float]]) -> None:
        """In the worker: append a report. It takes the lock only for a new name, or if the log is full."""
        log = self._log
        end = int(log[_WRITTEN]) + _PAIRS
        if end + 2 * len(values) + 2 > _LOG_LENGTH:
            self._add_under_lock(count, values, {})
            return
        for name, value in values:
            if name not in self._numbers:
                self._add_under_lock(count, values, {})
                return
            log[end], log[end + 1] = self._numbers[name], value
            end += 2
        log[end], log[end + 1] = _COUNT, count
        log[_WRITTEN] = end + 2 - _PAIRS  # only now does the parent see any of this report

    def add_texts(self, texts: dict[str, str]) -> None:
        self._add_under_lock(0, [], texts)

    def empty_into(self, totals: Totals) -> bool:
        """In the parent: add the reports since the last call to `totals`. Return whether there were any."""
        with self._summary:
            names, waiting = self._read()
            self._summary.write((names, None))
        if waiting is None:
            return False
        count = totals.count + waiting.count
        totals.count = int(count) if float(count).is_integer() else count
        totals.latest.update(waiting.latest)
        for name, (total, number) in waiting.sums.items():
            totals.add_sum(name, total, number)
        return True

    def _add_under_lock(self, count: float, values: list[tuple[str, float]], texts: dict[str, str]) -> None:
        """Add a report to the summary, after all that is in the log. The log is empty afterwards."""
        with self._summary:
            waiting = self._read()[1] or Totals()
            self._log[_READ] = self._log[_WRITTEN] = 0
            waiting.count += count
            waiting.latest.update([*values, *texts.items()])
            for name, value in values:
                waiting.add_sum(name, value, 1)
                self._numbers.setdefault(name, len(self._numbers))
            self._summary.write((list(self._numbers), waiting))

    def _read(self) -> tuple[list[str], Totals | None]:
        """The summary with the unread part of the log added to it. The caller holds the lock."""
        start, end = int(self._log[_READ]), int(self._log[_WRITTEN])
        names, waiting = self._summary.read() or ([], None)
        if start == end:
            return names, waiting
        waiting = waiting or Totals()
        unread = self._log[_PAIRS + start : _PAIRS + end].tolist()
        self._log[_READ] = end
        for number, value in zip(unread[::2], unread[1::2], strict=True):
            if number == _COUNT:
                waiting.count += value
            else:
                waiting.add_sum(names[int(number)], value, 1)
                waiting.latest[names[int(number)]] = value
        return names, waiting
