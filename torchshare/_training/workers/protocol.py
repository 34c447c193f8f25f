"""What a parent and a worker tell each other.

Each worker has a connection to the parent. Unless the worker is forked, it first sends `WantsJob` there, and
gets its pickled `Job` in reply. Then it sends `Started`, `Training`, any number of `Paused`, and at last
`Finished` or `Failed`. After `Finished` it waits until the parent closes the connection, since some tensors
can be received only from a live sender.

What changes at every step goes through shared memory instead, so a busy parent never holds a worker up: the
flags `STOP` and `PAUSE`, each worker's tally of reports (tally.py), and the schedules (schedule.py).
"""

from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from torch.optim import Optimizer

from ..sharing.audit import Findings
from ..sharing.optimizer_extras import Extras
from .environment import Environment
from .memory import SharedArray
from .schedule import ScheduleMemory
from .tally import Tally

# The parent sets STOP and PAUSE. A worker sets STOPPING_WAS_READ when its function reads worker.stopping.
STOP, PAUSE, STOPPING_WAS_READ = FLAGS = range(3)


class Job(NamedTuple):
    """What all workers are given.

    The fields are pickled in this order. The data comes before the functions, because a tensor that the
    pickler first meets as a function's global may be copied, where it has to be shared.
    """

    model: Any
    optimizer: Any  # becomes worker.optimizer
    optimizers: list[tuple[Optimizer, Extras]]  # every shared optimizer
    schedules: list[tuple[Optimizer, list[Any]]]  # the optimizer and the schedulers of each Schedule
    args: tuple[Any, ...]
    script_names: dict[str, Any]
    fn: Callable[..., Any]
    initializer: Callable[..., Any] | None
    workers: int
    threads: int
    seed: int
    host: int
    environment: Environment


class Links(NamedTuple):
    """The descriptors that tie one worker to its parent."""

    connection: Connection
    lifeline: Connection
    flags: SharedArray
    tally: Tally | None  # None if neither a bar nor a monitor would read it
    schedules: list[ScheduleMemory]  # one for each entry of Job.schedules


class WantsJob(NamedTuple):
    pass


class Started(NamedTuple):
    """The worker has imported the main script and loaded its job."""


class Training(NamedTuple):
    """The worker has run the initializer, and now calls the training function."""


class Paused(NamedTuple):
    """The worker has seen the flag PAUSE in report(), and waits there for an empty reply."""


class Finished(NamedTuple):
    result: Any
    findings: Findings


class Failed(NamedTuple):
    what: str  # the rest of a sentence that begins "worker 1"
    traceback: str
