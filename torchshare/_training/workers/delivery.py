"""Pickles the job for workers that are not forked: once for all of them, where that is possible.

The job is pickled while multiprocessing pickles a worker's arguments, because it pickles locks and queues
only then. But the bytes go over the worker's connection, because under spawn, writing large arguments to a
child that has died blocks for ever.

Every worker can load the same bytes, as long as the parent holds the blocks that they name. The exceptions
are a descriptor, a storage of torch's own transport, and GPU memory, each of which is sent to one receiver.
A job that has any of those is pickled for each worker.
"""

import multiprocessing.context
import pickle
from multiprocessing.connection import Connection
from typing import Any

import torch

from ... import _diagnose
from ..._channels.connections import read_to_load
from ..._pickling import message as _message
from ..._reducers import Reduced, storage
from ..._reducers.callables.by_value import ByValue
from .protocol import Job, WantsJob


class JobPickler:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._for_all: bytes | None = None
        self._holds: list[Any] = []

    def dumps(self) -> bytes:
        """The job's bytes, for the worker whose arguments are being pickled."""
        if self._for_all is not None:
            return self._for_all
        message = _message.current()
        descriptors = getattr(multiprocessing.context.get_spawning_popen(), "_fds", None)
        descriptors_before = len(descriptors or ())
        try:
            _, (data,) = ByValue(self._job).__reduce__()
        except Exception as error:
            _diagnose.add_path(error, ByValue(self._job), message, root="hogwild()")
            raise
        has_descriptors = descriptors is None or len(descriptors) > descriptors_before
        has_other_storages = message.route.kept != [] or storage.goes_elsewhere()
        if message.pins is not None and not (
            has_descriptors or has_other_storages or torch.cuda.is_initialized()
        ):
            self._for_all, self._holds = data, message.pins.holds()
        return data

    def release(self) -> None:
        """Drop the bytes and their blocks. Call it once every worker has loaded its job, or has ended."""
        self._for_all, self._holds = None, []


class JobOnRequest:
    """Stands for the job among one worker's arguments, and arrives as the job.

    Pickling it sets `data`, which the parent sends when the worker asks with `WantsJob`.
    """

    def __init__(self, pickler: JobPickler, far_end: Connection) -> None:
        self._pickler, self._far_end = pickler, far_end
        self.data = b""

    def __reduce__(self) -> Reduced:
        self.data = self._pickler.dumps()
        return _receive_job, (self._far_end,)


def _receive_job(connection: Connection) -> Job:
    connection.send(WantsJob())
    return pickle.loads(read_to_load(connection))
