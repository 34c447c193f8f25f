"""What a worker is given, how that gets there, and what the worker tells the parent.

Each worker has a connection to the parent. Unless the worker is forked, it first sends `WantsJob` there, and
gets the environment and its pickled `Job` in reply. Then it sends `Started`, `Training`, and at last
`Finished` or `Failed`. It then waits until the parent closes the connection, since some tensors can be
received only from a live sender.

What changes at every step goes through shared memory instead, so a busy parent never holds a worker up: the
flags below, each worker's log of reports (reports.py), and the schedules (schedule.py).
"""

import importlib
import multiprocessing.context
import os
import pickle
import random
import types
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._channels import routes, sending
from .._channels.connections import read_to_load
from .._pickling import ATOMS, Reduced
from .._pickling import message as _message
from .._pickling.by_value import ByValue
from .._pickling.closures import CachedFunction, calls_cached_by, reduce_with_cache
from .._pickling.namespaces import global_names, has_name, is_module
from .._pickling.trial import Trial
from .._reducers import storage
from .._system.shared_memory import SharedBytes, SharedLog, SharedValue
from . import inheritance, optimizers, settings
from .changes import Changes, Watched
from .reach import Reach
from .schedule import ScheduleMemory
from .sharing import in_writable_files

# The positions in `Links.flags`. The parent sets STOP, ENDING before it sends SIGTERM, and PAUSE to the
# number of a pause. A worker sets STOPPING_WAS_READ when its function reads worker.stopping, and PAUSED +
# rank to the number of the pause that it waits for.
STOP, ENDING, PAUSE, STOPPING_WAS_READ, PAUSED = range(5)

_WATCHED = (Tensor, nn.Module, Optimizer, LRScheduler, torch.Generator)
# The global generators, which each worker seeds. `from random import shuffle` is a method of one.
_GLOBAL_GENERATORS = {
    id(random.random.__self__): ("random", "_inst"),  # type: ignore[attr-defined]
    id(numpy.random.rand.__self__): ("numpy.random.mtrand", "_rand"),  # type: ignore[attr-defined]
    id(torch.default_generator): ("torch", "default_generator"),
}


class Job(NamedTuple):
    """What all workers are given. It loads in this order, so the globals are set before the model loads."""

    globals: Any = ()
    hooks: Any = None  # those of all modules and optimizers
    model: Any = None
    optimizer: Any = None  # becomes worker.optimizer
    scheduler: Any = None
    args: tuple[Any, ...] = ()
    fn: Any = None
    initializer: Callable[..., Any] | None = None
    schedules: Sequence[tuple[Optimizer, list[Any]]] = ()  # the optimizer and the schedulers of each Schedule
    workers: int = 1
    threads: int = 1
    seed: int = 0
    host: int | None = None  # None unless the model is averaged with other hosts
    settings: Any = None
    watched: Any = None
    left_out: Any = ()  # see inheritance.LeftOut

    @property
    def roots(self) -> dict[str, Any]:
        """The program's own parts of the job, each by the name that an error gives it."""
        return {
            name: getattr(self, name)
            for name in ("model", "optimizer", "scheduler", "args", "fn", "initializer")
        }


class Links(NamedTuple):
    """What ties one worker to its parent."""

    connection: Connection
    lifeline: Connection
    flags: SharedBytes
    log: SharedLog | None  # None if neither a bar nor a monitor would read it
    claims: SharedValue | None  # see changes.py. None if there is no other worker.
    schedules: list[ScheduleMemory]  # one for each entry of Job.schedules
    handled_signals: list[int]  # those that do not end the parent


class WantsJob(NamedTuple):
    pass


class Started(NamedTuple):
    """The worker has imported the main script and loaded its job."""


class Training(NamedTuple):
    """The worker has run the initializer, and now calls the training function."""


class Finished(NamedTuple):
    result: Any
    changes: Changes


class Failed(NamedTuple):
    what: str  # the rest of a sentence that begins "worker 1"
    traceback: str


class _JobRules(ByValue):
    """Sends optimizers whole, and notes which watched objects have gone."""

    def __init__(self, reach: Reach, special: dict[int, Reduced], caches: bool = True) -> None:
        """`special` has what to send for some objects, by their id."""
        super().__init__()
        self._reach, self._special, self._caches = reach, special, caches
        self.sent: set[int] = set()

    def override(self, obj: Any) -> Any:
        if id(obj) in self._special:
            self.sent.update([id(obj)] if isinstance(obj, Tensor) else ())
            return self._special[id(obj)]
        if type(obj) is CachedFunction and (calls := self._cache_to_send(obj)):
            return reduce_with_cache(obj, calls)
        if not issubclass(type(obj), _WATCHED):
            return super().override(obj)
        self.sent.add(id(obj))
        return optimizers.reduce_optimizer(obj, whole=True) if isinstance(obj, Optimizer) else NotImplemented

    def _cache_to_send(self, function: Any) -> list[Any]:
        """The cache of a method is left out, since the hashes of its keys may need what is not loaded yet."""
        is_global = has_name(function) and "." not in function.__qualname__
        if not (self._caches and is_global and self._reach.is_own_definition(function)):
            return []
        calls = calls_cached_by(function)
        trial = Trial(_message.current(), _JobRules(self._reach, self._special, caches=False))
        return [call for call in calls if trial.failure_of(call) is None]

    def _globals_of(self, function: types.FunctionType) -> tuple[dict[str, Any], dict[str, str]]:
        namespace = function.__globals__
        if not (id(namespace) in self._reach.globals and is_module(namespace)):
            return super()._globals_of(function)
        # All of these are in `Job.globals`. The function takes along what it may need while the job still
        # loads.
        values = {name: namespace[name] for name in global_names(function.__code__) if name in namespace}
        return {n: v for n, v in values.items() if type(v) in ATOMS or isinstance(v, types.ModuleType)}, {}


def _global_of(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


class _OnlySent(NamedTuple):
    """Arrives as `watched`, without what the job's own pickling has left out, as a `__getstate__` may."""

    watched: Watched
    sent: set[int]

    def __reduce__(self) -> Reduced:
        kept = Watched(*([each if id(each) in self.sent else None for each in part] for part in self.watched))
        states = [
            state if each else None for each, state in zip(kept.optimizers, self.watched.states, strict=True)
        ]
        return Watched, tuple(kept._replace(states=states))


class _LeftOut(NamedTuple):
    """Arrives as a list of the tensors that the rest of the job's pickle lacks. It must be pickled last."""

    job: Job
    reach: Reach
    sent: set[int]

    def __reduce__(self) -> Reduced:
        lacking = {at: each for at, each in enumerate(self.job.watched.tensors) if id(each) not in self.sent}
        return list, (inheritance.left_out(lacking, self.job.roots, self.reach),)


class JobPickler:
    """Pickles the job for workers that are not forked: once for all of them, where that is possible.

    Every worker can load the same bytes, as long as the parent holds the blocks that they name. The
    exceptions are a descriptor, a storage of torch's own transport, and GPU memory, each of which is sent to
    one receiver.
    """

    def __init__(self, job: Job, reach: Reach) -> None:
        self._job, self._reach = job, reach
        self._special: dict[int, Reduced] = {}
        self._for_all: bytes | None = None
        self._kept: list[Any] = []

    def dumps(self, connection: Connection) -> bytes:
        """The job's bytes, for the worker whose arguments are being pickled."""
        if self._for_all is not None:
            return self._for_all
        if not self._job.globals:
            self._job = self._job._replace(globals=self._sendable_globals())
        descriptors = getattr(multiprocessing.context.get_spawning_popen(), "_fds", None)
        descriptors_before, other_storages = len(descriptors or ()), list[object]()
        rules = _JobRules(self._reach, self._special)
        job = self._job._replace(
            watched=_OnlySent(self._job.watched, rules.sent),
            left_out=_LeftOut(self._job, self._reach, rules.sent),
        )
        message = sending.encode(
            job, routes.of(connection)._replace(kept=other_storages), rules, root="hogwild()"
        )
        self._kept += [other_storages, message.pins and message.pins.holds()]
        message.commit()
        has_descriptors = descriptors is None or len(descriptors) > descriptors_before
        is_for_one = (
            has_descriptors or other_storages or storage.goes_elsewhere() or torch.cuda.is_initialized()
        )
        if message.pins is not None and not is_for_one:
            self._for_all = message.data
        return message.data

    def _sendable_globals(self) -> list[inheritance.Binding]:
        bindings = inheritance.bindings_of(self._reach)
        names = _GLOBAL_GENERATORS | inheritance.library_globals(self._reach, [e.value for e in bindings])
        self._special = {key: (_global_of, name) for key, name in names.items()}
        self._special |= in_writable_files(self._reach)
        trial = Trial(_message.current(), _JobRules(self._reach, self._special))
        required = set(map(id, [*self._job.args, *self._job.roots.values()]))  # these go, or fail the call
        return [
            each
            if id(each.value) in required
            else each._replace(value=inheritance.sendable(each.value, trial.failure_of, self._reach))
            for each in bindings
            if isinstance(each.holder, str) or trial.failure_of(each.holder) is None
        ]

    def release(self) -> None:
        """Drop the bytes and their blocks. Call it once every worker has loaded its job, or has ended."""
        self._for_all, self._kept = None, []


class JobOnRequest:
    """Stands for the job among one worker's arguments, and arrives as None.

    The job is pickled while multiprocessing pickles those, because it pickles locks and queues only then. But
    the bytes go over the connection, because under spawn, writing large arguments to a dead child blocks for
    ever.
    """

    def __init__(self, pickler: JobPickler, connection: Connection) -> None:
        self._pickler, self._connection = pickler, connection
        self.data = b""

    def __reduce__(self) -> Reduced:
        self.data = self._pickler.dumps(self._connection)
        return type(None), ()

    def send(self) -> None:
        self._connection.send_bytes(pickle.dumps(dict(os.environ)))
        self._connection.send_bytes(self.data)


def receive_job(connection: Connection) -> Job:
    tell(connection, WantsJob())
    settings.adopt_environment(pickle.loads(read_to_load(connection)))
    return pickle.loads(read_to_load(connection))


def tell(connection: Connection, news: WantsJob | Started | Training | Failed) -> None:
    connection.send_bytes(pickle.dumps(news))


def send_result(finished: Finished, connection: Connection) -> None:
    route = routes.of(connection)._replace(outlive_sender=True)
    # By value, since the result may hold a function or a class of the parent's script that has no name here.
    sending.write(sending.encode(finished, route, ByValue(), root="finished"), connection)
