"""The parent's side of the workers: starts them, listens to them, pauses them and ends them."""

import math
import multiprocessing
import os
import pickle
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from .._channels.connections import read_to_load
from .._heap import family
from .._system import interrupts, lifeline
from .._system.progress import REFRESH_S, Bar
from .._system.shared_memory import SharedBytes, SharedLog, SharedValue
from ..errors import TorchShareError, TorchShareWarning, WorkerError
from . import job as protocol
from . import worker as child
from .context import context_for, fork_server_pid
from .job import Job, JobOnRequest, JobPickler
from .reach import Reach
from .reports import Totals
from .schedule import ScheduleMemory

_GRACE_S = 2  # between SIGTERM and SIGKILL
_DYING_S = 30  # after SIGKILL. A debugger or a hung driver can keep a process for longer.
_OVERDUE_S = 0.5  # from the time-out to the watchdog, which acts only if the calling thread has not
_MOMENT_S = 0.001
_SERVER_GONE = 255  # the exit code that multiprocessing gives the children of a fork server that has died
# What a job's manager or a terminal sends to every process.
_SIGNALS_FOR_ALL = [
    getattr(signal, f"SIG{n}")
    for n in ("TERM", "HUP", "USR1", "USR2", "QUIT", "XCPU")
    if hasattr(signal, f"SIG{n}")
]
# How long a pause waits by default for a worker's first report, and for a later one.
_FIRST_REPORT_S = 15
_NEXT_REPORT_S = 300
_UNREAD_STOP_S = 30  # from run.stop() to the warning that no worker has ever read worker.stopping
_START_FAILURE = (
    ". It had not begun its work: see what it printed. Under spawn and forkserver each worker imports "
    "the main script, so keep that in a file, and call hogwild() under `if __name__ == '__main__':`"
)


class WorkersTimedOut(WorkerError, TimeoutError):
    pass


@dataclass
class _Child:
    """What the parent knows of one worker."""

    rank: int
    connection: Connection
    lifeline: Connection
    log: SharedLog | None
    process: Any = None
    job_on_request: JobOnRequest | None = None  # until the worker has asked for it
    started: bool = False
    training: bool = False
    has_reported: bool = False
    is_orphan: bool = False  # its fork server has died, and so cannot say when it ends
    finished: protocol.Finished | None = None

    @property
    def running(self) -> bool:
        # The process's sentinel cannot be used, since it stays open while the worker's own children live.
        if self.process is None or self.process.pid is None:
            return False
        code = self.process.exitcode
        self.is_orphan = code == _SERVER_GONE and hasattr(os, "fork") and lifeline.is_held(self.lifeline)
        return code is None or self.is_orphan

    def end(self, kill: bool) -> None:
        if self.is_orphan:
            with interrupts.suppress(ProcessLookupError):
                os.kill(self.process.pid, signal.SIGKILL if kill else signal.SIGTERM)
        elif self.process is not None and self.process.pid is not None:
            (self.process.kill if kill else self.process.terminate)()


class Crew:
    """The workers of one `hogwild` call. Leaving the `with` block, in any way, leaves none running."""

    def __init__(
        self,
        context: Any,
        job: Job,
        reach: Reach,
        schedules: list[ScheduleMemory],
        progress: bool | int | None,
        timeout: float | None,
        monitored: bool,
    ) -> None:
        self.bar = Bar(None if isinstance(progress, bool) else progress)
        self.bar.visible &= progress is not False
        self.totals = Totals()
        self.done = False  # every worker's process has ended, and has left a result
        self._context = context
        self._job = job
        self._pickler = JobPickler(job, reach)
        self._schedules = schedules
        self._timeout = math.inf if timeout is None else float(timeout)
        self._has_logs = monitored or self.bar.visible
        self._claims = SharedValue() if job.workers > 1 else None
        self._shared_flags = SharedBytes(8 * (protocol.PAUSED + job.workers))
        self._flags = self._shared_flags.words
        self._pauses = 0
        self._watchdog: threading.Thread | None = None
        self._ending = threading.Event()
        self._killed: list[_Child] = []  # by the watchdog
        self._began = time.monotonic()
        self._children: list[_Child] = []
        self._handled = [each for each in _SIGNALS_FOR_ALL if signal.getsignal(each) != signal.SIG_DFL]
        self._restarted: set[int] = set()
        self._failure: WorkerError | None = None
        self._check_stop_at = math.inf

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()
        self._pickler.release()
        self.collect_reports()
        self._draw(last=True)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def training(self) -> bool:
        """Whether every worker has reached the training function, and at least one process still runs."""
        return not self.done and all(each.training for each in self._children)

    @property
    def finished(self) -> list[protocol.Finished]:
        return [each.finished for each in self._children if each.finished is not None]

    @property
    def stopping(self) -> bool:
        return bool(self._flags[protocol.STOP])

    def start(self) -> None:
        forks = self._context.get_start_method() == "fork"
        for rank in range(self._job.workers):
            if not forks:  # a fork never waits, and is safe only while there is no other thread
                self._start_watchdog()
            self._start_worker(rank)
            self._check_time()
        self._start_watchdog()

    def poll(self, seconds: float = REFRESH_S) -> None:
        """Deal with what happens in at most `seconds`. Raises WorkerError if a worker has failed."""
        self._listen(seconds)
        self._warn_of_unread_stop()
        if self.bar.due:
            self.collect_reports()
            self._draw()

    def wait_a_moment(self) -> None:
        """For a caller that needs a lock which a worker has. It raises if the run fails meanwhile."""
        if self._ending.is_set():
            raise WorkerError("A worker has ended while it had a lock.")
        self._listen(_MOMENT_S)

    def collect_reports(self, wait: bool = False) -> None:
        """Without `wait`, the reports of a worker that is busy with its log are left for the next call."""
        for each in self._children:
            while not self._collect(each) and wait:
                self.wait_a_moment()

    def _collect(self, worker: _Child) -> bool:
        log, entries = worker.log, list[bytes]()
        if log is not None and not log.locked(lambda: entries.extend(log.entries(take=True)), wait=False):
            return False
        self.totals.add(entries)
        worker.has_reported |= bool(entries)
        return True

    def _draw(self, last: bool = False) -> None:
        if self.totals.count or self.totals.latest:
            self.bar.draw(self.totals.count, self.totals.latest, last)

    def request_stop(self) -> None:
        if not self.stopping:
            self._flags[protocol.STOP] = 1
            self._check_stop_at = time.monotonic() + _UNREAD_STOP_S

    def pause(self, timeout: float | None) -> None:
        """Return once each worker waits in report() or has ended. Call `resume` even if this raises."""
        self._pauses += 1
        self._flags[protocol.PAUSE] = self._pauses
        began = time.monotonic()
        while awaited := [each for each in self._children if not self._is_still(each)]:
            for each in awaited:
                limit = timeout or (_NEXT_REPORT_S if each.has_reported else _FIRST_REPORT_S)
                if time.monotonic() - began > limit:
                    raise TorchShareError(_describe_missing_report(each, limit))
            self._listen(_MOMENT_S)
            self.collect_reports()

    def _is_still(self, worker: _Child) -> bool:
        return worker.finished is not None or self._flags[protocol.PAUSED + worker.rank] == self._pauses

    def resume(self) -> None:
        self._flags[protocol.PAUSE] = 0

    def terminate(self) -> None:
        self._flags[protocol.ENDING] = 1
        try:
            self._ending.set()
            if self._watchdog is not None and self._watchdog.is_alive():
                self._watchdog.join()
            self._end_all(kill=False, seconds=_GRACE_S)
        finally:
            self._end_all(kill=True, seconds=_DYING_S)
            for each in self._children:
                if each.process is not None and not each.running:
                    each.process.close()
                each.process = None
                each.lifeline.close()
                each.connection.close()
            family.sweep_after_child()

    def _end_all(self, kill: bool, seconds: float) -> None:
        running = [each for each in self._children if each.running]
        for each in running:
            each.end(kill)
        deadline = time.monotonic() + seconds
        while any(each.running for each in running) and time.monotonic() < deadline:
            time.sleep(_MOMENT_S)

    def _start_watchdog(self) -> None:
        if self._watchdog is None and self._timeout < threading.TIMEOUT_MAX / 2:
            self._watchdog = threading.Thread(
                target=self._enforce_timeout, name="torchshare timeout", daemon=True
            )
            self._watchdog.start()

    def _enforce_timeout(self) -> None:
        """Kill the workers if the time is up, and the calling thread has not noticed.

        It may be in the monitor, or waiting for a worker to read or write the rest of a message. A worker's
        death ends each such wait.
        """
        if self._ending.wait(max(0, self._timeout - self.elapsed) + _OVERDUE_S):
            return
        self._killed = [] if self.done else list(self._children)
        for each in self._killed:
            each.end(kill=True)
        starting = None
        while not self._ending.wait(_GRACE_S / 2):
            # A start waits until the fork server has imported its modules, which may never be.
            last = self._children[-1] if self._children else None
            if last is starting and last and last.process.pid is None and (server := fork_server_pid()):
                with interrupts.suppress(ProcessLookupError):
                    os.kill(server, signal.SIGKILL)
                return
            starting = last if last and last.job_on_request and last.job_on_request.data else None

    def _start_worker(self, rank: int) -> None:
        connection, far_end = multiprocessing.Pipe()
        far_line, line = multiprocessing.Pipe(duplex=False)
        lifeline.keep_from_forks(connection, line)
        worker = _Child(rank, connection, line, SharedLog() if self._has_logs else None)
        self._children[rank : rank + 1] = [worker]
        if self._context.get_start_method() != "fork":
            worker.job_on_request = JobOnRequest(self._pickler, connection)
        job = worker.job_on_request or self._job
        links = protocol.Links(
            far_end, far_line, self._shared_flags, worker.log, self._claims, self._schedules, self._handled
        )
        # A worker is no daemon, because a daemon may not have children, such as a DataLoader's workers.
        worker.process = self._context.Process(
            target=child.main, args=(rank, job, links), name=f"worker {rank}", daemon=False
        )
        with far_end, far_line:
            try:
                worker.process.start()
            except (ConnectionError, EOFError) as error:
                interrupts.reraise(error)
                self._check_time()
                if not self._start_again(worker, _SERVER_GONE):
                    raise WorkerError(f"worker {rank} ended{_START_FAILURE}.") from error

    def _start_again(self, worker: _Child, code: int) -> bool:
        """A signal for all processes ends a worker that is still starting, even if the script handles it.

        Such a worker has done nothing yet, so another can take its place. Returns whether one has.
        """
        was_signalled = -code in self._handled or (code == _SERVER_GONE and bool(self._handled))
        if worker.started or not was_signalled or worker.rank in self._restarted:
            return False
        self._restarted.add(worker.rank)
        worker.lifeline.close()
        worker.connection.close()
        self._context = context_for(self._context.get_start_method())  # the fork server may have ended too
        self._start_worker(worker.rank)
        return True

    def _listen(self, seconds: float) -> None:
        # A failure that was first raised in run.paused() ends the run even if the monitor has caught it.
        if self._failure is not None:
            raise self._failure
        try:
            ended = [each for each in self._children if not each.running]
            for each in self._senders(seconds):
                self._receive(each)
            if self._killed:
                self._check_time()
            for each in ended:
                if each.finished is None and not self._start_again(each, each.process.exitcode):
                    raise WorkerError(_describe_death(each))
            self.done = sum(each.finished is not None for each in ended) == len(self._children)
            if not self.done:
                self._check_time()
        except WorkerError as error:
            self._failure = error
            raise

    def _senders(self, seconds: float) -> Iterator[_Child]:
        """Wait at most `seconds` for a message. Then yield a worker for each message that has arrived."""
        if listening := [each.connection for each in self._children if not each.connection.closed]:
            wait(listening, min(seconds, REFRESH_S))
        else:
            time.sleep(min(seconds, _MOMENT_S))
        for each in self._children:
            while not each.connection.closed and each.connection.poll():
                yield each

    def _receive(self, worker: _Child) -> None:
        data = None
        with interrupts.suppress(EOFError, OSError):
            data = read_to_load(worker.connection)
        if data is None:
            worker.connection.close()
            return  # the worker has died, and its exit code will say why
        try:
            message = pickle.loads(data)
        except Exception as error:
            interrupts.reraise(error)
            raise WorkerError(
                f"worker {worker.rank} returned a result that cannot be loaded here: {error!r}"
            ) from error
        if isinstance(message, protocol.WantsJob) and worker.job_on_request is not None:
            with interrupts.suppress(OSError):  # the worker has died, and its exit code will say why
                worker.job_on_request.send()
            worker.job_on_request = None
        elif isinstance(message, protocol.Started):
            worker.started = True
            if all(each.started for each in self._children):
                self._pickler.release()
        elif isinstance(message, protocol.Training):
            worker.training = True
        elif isinstance(message, protocol.Failed):
            raise WorkerError(f"worker {worker.rank} {message.what}\n\n{message.traceback}")
        else:
            worker.finished = message
            worker.connection.close()

    def _warn_of_unread_stop(self) -> None:
        if time.monotonic() < self._check_stop_at:
            return
        self._check_stop_at = math.inf
        if not self._flags[protocol.STOPPING_WAS_READ] and len(self.finished) < len(self._children):
            self.bar.hide()
            warnings.warn(
                "run.stop() has not ended the run, since no worker has read worker.stopping. Add "
                "`if worker.stopping: break` to the training loop.",
                TorchShareWarning,
                stacklevel=1,
            )

    def _check_time(self) -> None:
        if self.elapsed <= self._timeout:
            return
        if late := self._killed or [each for each in self._children if each.running or not each.started]:
            names = ", ".join(f"worker {each.rank}" for each in [e for e in late if not e.finished] or late)
            raise WorkersTimedOut(
                f"hogwild() timed out: {names} had not ended within timeout={self._timeout:g} seconds. "
                "The model keeps what was learnt."
            )


def _describe_missing_report(worker: _Child, seconds: float) -> str:
    what = (
        "has not called worker.report() again" if worker.has_reported else "has never called worker.report()"
    )
    return (
        f"run.paused() has waited {seconds:g} seconds, and worker {worker.rank} {what}. A worker can pause "
        "only there: add worker.report() after each optimizer.step(), and to any other long loop. If the "
        "worker only needs more time, as for loading its data, use run.paused(timeout=seconds)."
    )


def _describe_death(worker: _Child) -> str:
    code = worker.process.exitcode
    if code >= 0:
        how = f"exited with code {code} and no result" + ("" if worker.started else _START_FAILURE)
    elif -code == signal.SIGKILL:
        how = "was killed by SIGKILL, which is often the kernel's answer to a lack of memory"
    else:
        names = {known.value: known.name for known in signal.Signals}
        how = f"was killed by {names.get(-code, f'signal {-code}')}"
    return f"worker {worker.rank} {how}."
