"""The parent's side of the workers: starts them, listens to them, pauses them and ends them."""

import contextlib
import math
import multiprocessing
import signal
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

from ...errors import TorchShareError, TorchShareWarning, WorkerError
from . import child, lifeline, protocol
from .delivery import JobOnRequest, JobPickler
from .memory import SharedArray
from .progress import REFRESH_S, Bar
from .schedule import ScheduleMemory
from .tally import Tally, Totals

_GRACE_S = 2  # between SIGTERM and SIGKILL
_EXIT_POLL_S = 0.002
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
    tally: Tally | None
    process: Any = None
    job_on_request: JobOnRequest | None = None  # until the worker has asked for it
    started: bool = False
    training: bool = False
    has_reported: bool = False
    paused: bool = False
    finished: protocol.Finished | None = None

    @property
    def running(self) -> bool:
        # The process's sentinel cannot be used, since it stays open while the worker's own children live.
        return self.process is not None and self.process.is_alive()


class Crew:
    """The workers of one `hogwild` call. Leaving the `with` block, in any way, leaves none running."""

    def __init__(
        self,
        context: Any,
        job: protocol.Job,
        schedules: list[ScheduleMemory],
        bar: Bar,
        timeout: float | None,
        monitored: bool,
    ) -> None:
        self.bar = bar
        self.totals = Totals()
        self.done = False  # every worker's process has ended, and has left a result
        self._context = context
        self._job = job
        self._pickler = JobPickler(job)
        self._schedules = schedules
        self._timeout = None if timeout is None else float(timeout)
        self._tallies = Tally.create(job.workers) if monitored or bar.visible else [None] * job.workers
        self._shared_flags = SharedArray.create(len(protocol.FLAGS))
        self._flags = self._shared_flags.view("q")
        self._began = time.monotonic()
        self._children: list[_Child] = []
        self._failure: WorkerError | None = None
        self._check_stop_at = math.inf

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()
        self._pickler.release()
        self.collect_reports()
        self.bar.draw(self.totals, end="\n")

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
        for rank in range(self._job.workers):
            self._start_worker(rank)
            self._check_time()

    def poll(self, seconds: float = REFRESH_S) -> None:
        """Deal with what happens in at most `seconds`. Raises WorkerError if a worker has failed."""
        self._listen(seconds)
        self._warn_of_unread_stop()
        if self.bar.due:
            self.collect_reports()
            self.bar.draw(self.totals)

    def collect_reports(self) -> None:
        for each in self._children:
            if each.tally is not None and each.tally.empty_into(self.totals):
                each.has_reported = True

    def request_stop(self) -> None:
        if not self.stopping:
            self._flags[protocol.STOP] = 1
            self._check_stop_at = time.monotonic() + _UNREAD_STOP_S

    def pause(self, timeout: float | None) -> None:
        """Return once each worker waits in report() or has ended. Call `resume` even if this raises."""
        self._flags[protocol.PAUSE] = 1
        began = time.monotonic()
        while awaited := [each for each in self._children if not each.paused and each.finished is None]:
            for each in awaited:
                limit = timeout or (_NEXT_REPORT_S if each.has_reported else _FIRST_REPORT_S)
                if time.monotonic() - began > limit:
                    raise TorchShareError(_describe_missing_report(each, limit))
            self._listen(REFRESH_S)
            self.collect_reports()

    def resume(self) -> None:
        self._flags[protocol.PAUSE] = 0
        for each in self._children:
            if each.paused:
                each.paused = False
                _reply(each, b"")

    def terminate(self) -> None:
        try:
            running = [each for each in self._children if each.running]
            for each in running:
                each.process.terminate()
            deadline = time.monotonic() + _GRACE_S
            while any(each.running for each in running) and time.monotonic() < deadline:
                time.sleep(_EXIT_POLL_S)
        finally:
            for each in self._children:
                each.lifeline.close()
                each.connection.close()
                if each.running:
                    each.process.kill()
            for each in self._children:
                if each.process is not None and each.process.pid is not None:
                    each.process.join()
                    each.process.close()
                each.process = None

    def _start_worker(self, rank: int) -> None:
        connection, far_end = multiprocessing.Pipe()
        far_line, line = multiprocessing.Pipe(duplex=False)
        lifeline.keep_from_forks(connection, line)
        worker = _Child(rank, connection, line, self._tallies[rank])
        self._children.append(worker)
        if self._context.get_start_method() != "fork":
            worker.job_on_request = JobOnRequest(self._pickler, far_end)
        job = worker.job_on_request or self._job
        links = protocol.Links(far_end, far_line, self._shared_flags, worker.tally, self._schedules)
        # A worker is no daemon, because a daemon may not have children, such as a DataLoader's workers.
        worker.process = self._context.Process(
            target=child.main, args=(rank, job, links), name=f"worker {rank}", daemon=False
        )
        with far_end, far_line:
            try:
                worker.process.start()
            except BrokenPipeError as error:
                raise WorkerError(f"worker {rank} ended{_START_FAILURE}.") from error

    def _listen(self, seconds: float) -> None:
        # A failure that was first raised in run.paused() ends the run even if the monitor has caught it.
        if self._failure is not None:
            raise self._failure
        try:
            ended = [each for each in self._children if not each.running]
            for each in self._senders(seconds):
                self._receive(each)
            for each in ended:
                if each.finished is None:
                    raise WorkerError(_describe_death(each))
            self.done = len(ended) == len(self._children)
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
            time.sleep(min(seconds, _EXIT_POLL_S))
        for each in self._children:
            while not each.connection.closed and each.connection.poll():
                yield each

    def _receive(self, worker: _Child) -> None:
        try:
            message = worker.connection.recv()
        except Exception as error:
            worker.connection.close()
            if _is_hang_up(error):
                return  # the worker has died, and its exit code will say why
            raise WorkerError(
                f"worker {worker.rank} returned a result that cannot be loaded here: {error!r}"
            ) from error
        if isinstance(message, protocol.WantsJob) and worker.job_on_request is not None:
            _reply(worker, worker.job_on_request.data)
            worker.job_on_request = None
        elif isinstance(message, protocol.Started):
            worker.started = True
            if all(each.started for each in self._children):
                self._pickler.release()
        elif isinstance(message, protocol.Training):
            worker.training = True
        elif isinstance(message, protocol.Paused):
            worker.paused = True
            if not self._flags[protocol.PAUSE]:  # the pause was given up before this message came
                self.resume()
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
        if self._timeout is not None and self.elapsed > self._timeout:
            late = ", ".join(f"worker {each.rank}" for each in self._children if each.running)
            if late:
                raise WorkersTimedOut(
                    f"hogwild() timed out: {late} had not ended within timeout={self._timeout:g} seconds. "
                    "The model keeps what was learnt."
                )


def _reply(worker: _Child, data: bytes) -> None:
    with contextlib.suppress(OSError):  # the worker has died, and its exit code will say why
        worker.connection.send_bytes(data)


def _describe_missing_report(worker: _Child, seconds: float) -> str:
    what = (
        "has not called worker.report() again" if worker.has_reported else "has never called worker.report()"
    )
    return (
        f"run.paused() has waited {seconds:g} seconds, and worker {worker.rank} {what}. A worker can pause "
        "only there: add worker.report() after each optimizer.step(), and to any other long loop. If the "
        "worker only needs more time, as for loading its data, use run.paused(timeout=seconds)."
    )


def _is_hang_up(error: Exception) -> bool:
    return isinstance(error, EOFError | ConnectionResetError) or "end of file during message" in str(error)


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
