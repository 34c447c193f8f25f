"""Calls the user's monitor in the parent, and gives it the means to pause and stop the workers."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

from ..errors import TorchShareError
from .changes import ParentSide
from .crew import Crew
from .schedule import ParentSchedule


class Monitor:
    """Looks after a crew in the parent. Without a `function` it only keeps the schedules up to date."""

    def __init__(
        self,
        function: Callable[["Run"], Any] | None,
        interval: float,
        crew: Crew,
        schedules: list[ParentSchedule],
        shared: ParentSide,
    ) -> None:
        self.crew = crew
        self._function = function
        self._interval = interval
        self._schedules = schedules
        self._shared = shared
        self._has_workers = True
        self._due: float | None = None  # None until every worker has begun to train

    def poll(self, seconds: float = float("inf")) -> None:
        """Attend to the workers for at most `seconds`, and then call the function if that is due."""
        self.crew.poll(seconds if self._due is None else min(seconds, max(0, self._due - time.monotonic())))
        if self._function is None or not self.crew.training:
            self._due = None
        elif self._due is None:
            self._due = time.monotonic() + self._interval
        elif time.monotonic() >= self._due:
            self.call()
            # The next interval begins after the call, or else long pauses would leave no time to train.
            self._due = time.monotonic() + self._interval

    def call(self) -> None:
        self.exchange()
        if self._function is None:
            return
        self.crew.bar.hide()
        run = Run(self)
        try:
            self._function(run)
        finally:
            run._end()
        self.exchange()

    def finish(self) -> None:
        """Make the last call, once the workers have ended and what they have replaced has come back."""
        self.catch_up()
        self._has_workers = False
        self._shared.take_over([finished.changes for finished in self.crew.finished])
        self.call()

    def exchange(self) -> None:
        """Pass the function's changes to the workers, and learn how far they have come."""
        if self._has_workers and self._function is not None:
            self._shared.share_replaced()
            self.catch_up()

    def catch_up(self) -> None:
        """Bring the optimizers, the schedulers and the reports up to the workers' steps."""
        for schedule in self._schedules:
            schedule.exchange(meanwhile=self.crew.wait_a_moment)
        self._shared.load_state()
        for schedule in self._schedules:
            schedule.take_snapshot()
        self.crew.collect_reports(wait=True)


class Run:
    """What the `monitor` of a `hogwild` call is given. Each call of the monitor gets a new one.

    Attributes:
        count: The sum of the counts that this host's workers have passed to `report()`.
        elapsed: The seconds since `hogwild` began to start the workers.
    """

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._crew = monitor.crew
        self._thread: int | None = threading.get_ident()  # None once the monitor has returned
        self._is_paused = False
        self.count: float = self._crew.totals.count
        self.elapsed: float = self._crew.elapsed

    def __repr__(self) -> str:
        return f"<run at count {self.count:,} after {self.elapsed:.1f} s>"

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        """Each metric's mean since the monitor's last call. A metric with no new number is absent."""
        return self._crew.totals.take_means()

    @contextlib.contextmanager
    def paused(self, timeout: float | None = None) -> Iterator[None]:
        """Within this block, every worker waits in its next `report()`, or has ended.

        `count`, `elapsed` and the schedulers are brought up to that moment.

        Args:
            timeout: The seconds to wait for the workers, after which `TorchShareError` is raised. By default
                it is 15 for a worker that has never reported, and 300 for one that has.
        """
        if self._thread != threading.get_ident():
            raise TorchShareError(
                "run.paused() works only inside the call of the monitor that was given `run`."
            )
        if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
            raise ValueError(f"timeout={timeout!r} is not valid: give a number of seconds above 0.")
        if self._is_paused:
            yield
            return
        self._is_paused = True
        try:
            self._crew.pause(timeout)
            self._monitor.exchange()
            self.count, self.elapsed = self._crew.totals.count, self._crew.elapsed
            yield
            self._monitor.exchange()
        finally:
            self._is_paused = False
            self._crew.resume()

    def stop(self) -> None:
        """Set `worker.stopping` in every worker. `hogwild` returns their results once they have returned."""
        self._crew.request_stop()

    def _end(self) -> None:
        self._thread = None
        # Reading the means resets them, so the next call's start afresh even if this call did not read them.
        _ = self.metrics
