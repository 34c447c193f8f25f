"""The parent's side of the workers: starts them, listens to them and stops them."""

import contextlib
import multiprocessing
import signal
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from ... import _diagnose, _message
from ..._layouts import values_of
from ..._reducers import Reduced
from ..._reducers.by_value import ByValue
from ...cuda import _ipc
from ...errors import WorkerError
from ..sharing.contents import contents_of
from . import child, lifeline
from .progress import REFRESH_S, Bar, Report

_GRACE_S = 2  # between SIGTERM and SIGKILL
_EXIT_POLL_S = 0.002
_START_FAILURE = (
    ". It had not begun its work: see what it printed. Under spawn and forkserver each worker imports "
    "the main script, so keep that in a file, and call hogwild() under `if __name__ == '__main__':`"
)


class WorkersTimedOut(WorkerError, TimeoutError):
    pass


@dataclass
class _Member:
    rank: int
    channel: Connection
    line: Connection
    parcel: "_Parcel | None" = None
    process: Any = None
    started: bool = False
    finished: child.Finished | None = None

    @property
    def running(self) -> bool:
        # Not by its sentinel, which a worker's own children keep open.
        return self.process is not None and self.process.is_alive()


class _Parcel:
    """A job that is pickled with a worker's start-up data, where locks may go, but sent on its channel.

    Under spawn, writing large start-up data to a child that has died blocks for ever.
    """

    def __init__(self, job: child.Job, channel: Connection) -> None:
        self.job, self.channel = job, channel

    def __reduce__(self) -> Reduced:
        try:
            _, (self.data,) = ByValue(self.job).__reduce__()
        except Exception as error:
            _diagnose.add_path(error, ByValue(self.job), _message.current(), root="hogwild()")
            raise
        return child.receive_job, (self.channel,)


class Crew:
    """Leaving the `with` block, in any way, leaves no worker."""

    def __init__(self, bar: Bar, timeout: float | None) -> None:
        self._bar = bar
        self._timeout = timeout
        self._began = time.monotonic()
        self._members: list[_Member] = []
        self.done = False

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._bar.close()

    @property
    def outcomes(self) -> list[child.Finished]:
        return [member.finished for member in self._members if member.finished is not None]

    def start(self, context: Any, job: child.Job) -> None:
        for rank in range(job.workers):
            channel, far_channel = multiprocessing.Pipe()
            far_line, line = multiprocessing.Pipe(duplex=False)
            lifeline.keep_from_forks(channel, line)
            member = _Member(rank, channel, line)
            self._members.append(member)
            member.parcel = None if context.get_start_method() == "fork" else _Parcel(job, far_channel)
            # Not a daemon, since those may have no children, such as a DataLoader's.
            member.process = context.Process(
                target=child.main,
                args=(rank, member.parcel or job, far_channel, far_line),
                name=f"worker {rank}",
                daemon=False,
            )
            with far_channel, far_line:
                try:
                    member.process.start()
                except BrokenPipeError as error:
                    raise WorkerError(f"worker {rank} ended{_START_FAILURE}.") from error
            self._check_time()

    def poll(self, seconds: float = REFRESH_S) -> None:
        """Deal with what happens in at most `seconds`. Raises WorkerError if a worker has failed."""
        listening = [member.channel for member in self._members if not member.channel.closed]
        if listening:
            wait(listening, min(seconds, REFRESH_S))
        else:
            time.sleep(min(seconds, _EXIT_POLL_S))
        ended = [member for member in self._members if not member.running]
        for member in self._members:
            while not member.channel.closed and member.channel.poll():
                self._receive(member)
        for member in ended:
            if member.finished is None:
                raise WorkerError(_describe_death(member))
        self._bar.refresh()
        self.done = len(ended) == len(self._members)
        if not self.done:
            self._check_time()

    def stop(self) -> None:
        try:
            running = [member for member in self._members if member.running]
            for member in running:
                member.process.terminate()
            deadline = time.monotonic() + _GRACE_S
            while any(member.running for member in running) and time.monotonic() < deadline:
                time.sleep(_EXIT_POLL_S)
        finally:
            for member in self._members:
                member.line.close()
                member.channel.close()
                if member.running:
                    member.process.kill()
            for member in self._members:
                if member.process is not None and member.process.pid is not None:
                    member.process.join()
                    member.process.close()
                member.process = None

    def _receive(self, member: _Member) -> None:
        try:
            message = member.channel.recv()
        except Exception as error:
            member.channel.close()
            if _is_hang_up(error):
                return  # its exit code will say why
            raise WorkerError(
                f"worker {member.rank} returned a result that cannot be loaded here: {error!r}"
            ) from error
        if isinstance(message, Report):
            self._bar.add(message)
        elif isinstance(message, child.Ready) and member.parcel is not None:
            with contextlib.suppress(ConnectionError):  # its exit code will say why
                member.channel.send_bytes(member.parcel.data)
            member.parcel = None
        elif isinstance(message, child.Started):
            member.started = True
        elif isinstance(message, child.Failed):
            raise WorkerError(f"worker {member.rank} {message.what}\n\n{message.traceback}")
        else:
            member.finished = _outlive_sender(message)
            member.channel.close()

    def _check_time(self) -> None:
        if self._timeout is not None and time.monotonic() - self._began > self._timeout:
            late = ", ".join(f"worker {member.rank}" for member in self._members if member.running)
            raise WorkersTimedOut(
                f"hogwild() timed out: {late or 'a worker'} had not ended within timeout={self._timeout:g} "
                "seconds. The model keeps what was learnt."
            )


def _is_hang_up(error: Exception) -> bool:
    return isinstance(error, EOFError | ConnectionResetError) or "end of file during message" in str(error)


def _outlive_sender(finished: child.Finished) -> child.Finished:
    """GPU memory that could not leave a worker's own allocator ends with the worker."""
    for tensor in contents_of(finished, "result").tensors.values() if torch.cuda.is_initialized() else ():
        if tensor.is_cuda and _ipc.carries(values_of(tensor).untyped_storage()):
            tensor.data = tensor.data.clone()
            torch.cuda.synchronize(tensor.device)
    return finished


def _describe_death(member: _Member) -> str:
    code = member.process.exitcode
    if code >= 0:
        how = f"exited with code {code} and no result" + ("" if member.started else _START_FAILURE)
    elif -code == signal.SIGKILL:
        how = "was killed by SIGKILL, which is often the kernel's answer to a lack of memory"
    else:
        names = {known.value: known.name for known in signal.Signals}
        how = f"was killed by {names.get(-code, f'signal {-code}')}"
    return f"worker {member.rank} {how}."
