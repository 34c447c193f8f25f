"""The joblib backend "torchshare": loky's workers, with tasks and results as torchshare's messages.

Loky carries each message as plain bytes, so torchshare cannot see when one is lost. Each pool therefore has a
pipe that nothing is written to, and all its tickets are issued on that pipe's channel. Closing the pipe frees
every task and result that was left unread. The workers join the parent's family, so a result outlives its
worker.

A pool has an executor of its own. Loky's reusable executor is left to joblib's default backend.
"""

from __future__ import annotations

import contextlib
import gc
import io
import mmap
import multiprocessing
import os
import pickle
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy
import torch
from joblib._parallel_backends import (
    AutoBatchingMixin,
    FallbackToBackend,
    LokyBackend,
    ParallelBackendBase,
    SequentialBackend,
)
from joblib.externals.loky import process_executor
from torch import Tensor, UntypedStorage

from .. import _config
from .._channels import routes, sending
from .._compat.layouts import buffers
from .._compat.torch_names import DisableTorchFunctionSubclass
from .._heap import family, storages
from .._pickling import Reduced
from .._pickling.message import Route, Rules
from .._system import forks, interrupts
from .._system.extension import native

# Loky pickles a task's exception itself. The script's exception classes come back as the same classes only
# if one copy of cloudpickle handles both directions, and joblib before 1.6 has its own copy.
try:
    from joblib.externals import cloudpickle
except ImportError:
    import cloudpickle

_IDLE_TIMEOUT_S = 300  # as in joblib's default backend
_PARENT_CHECK_S = 0.5


class _ByCloudpickle(Rules):
    """Sends functions and classes as cloudpickle does, since loky's workers never run the script."""

    reducers = cloudpickle.Pickler._dispatch_table

    def __init__(self) -> None:
        self._reduce_definition = cloudpickle.Pickler(io.BytesIO(), self.protocol).reducer_override

    def sends_by_value(self, definition: Any) -> bool:
        return True

    def override(self, obj: Any) -> Any:
        return _reduce_if_mapped(obj) or self._reduce_definition(obj)


def _reduce_if_mapped(array: Any) -> Reduced | None:
    """Programs collect results in a numpy.memmap, so the worker maps the same file, as on joblib's backend.

    A subclass such as a masked array is more than its bytes, and goes by its own pickling.
    """
    if type(array) not in (numpy.ndarray, numpy.memmap) or not array.size:
        return None
    whole = array
    while whole is not None and not isinstance(getattr(whole, "base", None), mmap.mmap):
        whole = getattr(whole, "base", None)
    # With the mode "c", what this process has written is not in the file.
    if not isinstance(whole, numpy.memmap) or whole.mode == "c" or not os.path.exists(whole.filename or ""):
        return None
    mode = "r" if whole.mode == "r" else "r+"
    file = whole.filename, mode, whole.offset, whole.nbytes
    offset = array.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    return make_mapped, (file, type(array), array.shape, array.dtype, offset, array.strides)


def make_mapped(file: tuple[Any, ...], cls: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    filename, mode, start, length = file
    whole = numpy.memmap(filename, numpy.uint8, mode, start, length)
    array = numpy.ndarray.__new__(cls, shape, dtype, whole, offset, strides)
    array.__array_finalize__(whole)  # A memmap takes over the file's name, and can then be flushed.
    return array


class _ForResult(_ByCloudpickle):
    """Notes the storages that are private until the result is sent."""

    def __init__(self) -> None:
        super().__init__()
        self.private: set[UntypedStorage] = set()

    def override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            with DisableTorchFunctionSubclass(), interrupts.suppress(RuntimeError):  # It may have no storage.
                found = (part.untyped_storage() for part in buffers(obj) if part.is_cpu)
                self.private.update(storage for storage in found if not storage.is_shared())
        return super().override(obj)


def _encode(route: Route, obj: object, rules: Rules | None = None) -> bytes:
    """If the bytes are never loaded, their tensors are freed with the route's channel."""
    message = sending.encode(obj, route, rules or _ByCloudpickle())
    message.commit()
    return message.data


def _run(route: Route, task: bytes) -> bytes:
    rules = _ForResult()
    data = _encode(route._replace(outlive_sender=True), pickle.loads(task)(), rules)
    # The result belongs to the caller. So what this worker still has of it, such as a buffer that the next
    # task will fill, goes back to private memory.
    while rules.private:
        storage = rules.private.pop()
        if storages.block_of(storage) is not None and torch._C._storage_Use_Count(storage._cdata) > 1:
            native.leave_block(storage, storage.clone())
    return data


class _Invitation:
    """What a worker needs to join this process's family and to run the user's initializer.

    Loky pickles it anew for each worker that it starts, so each worker gets tickets of its own.
    """

    def __init__(self, route: Route, settings: _Settings) -> None:
        self._route, self._setup = route, (settings.initializer, settings.initargs)
        heap = family.home()
        self._descriptor = None if heap is None else heap.reopen()

    def __reduce__(self) -> Reduced:
        seat = None if self._descriptor is None else reduction.DupFd(self._descriptor)
        return tuple, (((_config.variables(), seat), os.getpid(), _encode(self._route, self._setup)),)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if getattr(self, "_descriptor", None) is not None:
            close(self._descriptor)  # type: ignore[arg-type]


def _start_worker(invitation: tuple[object, int, bytes]) -> None:
    start, parent, setup = invitation
    if os.name == "posix":
        # Only on POSIX: elsewhere there is no heap, and getppid() does not show that the parent has ended.
        threading.Thread(target=_exit_after, args=(parent,), name="torchshare parent", daemon=True).start()
    setattr(multiprocessing.current_process(), family.START, start)
    family.join_parent()
    family.leave_seat()
    # Loky replaces a worker whose memory has grown a lot. Its own measure would include the shared tensors
    # that the worker has read, so it is given one that counts private memory only.
    process_executor._get_memory_usage = _private_memory
    initializer, initargs = pickle.loads(setup)
    if initializer is not None:
        initializer(*initargs)


def _exit_after(parent: int) -> None:
    """End this worker once its parent has ended.

    Loky's workers outlive a parent that was killed, and would keep the parent's whole heap in memory.
    """
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_S)
    os._exit(1)


def _private_memory(pid: int, force_gc: bool = False) -> int:
    import psutil  # Loky calls this function only if psutil is installed.

    if force_gc:
        gc.collect()
    memory = psutil.Process(pid).memory_info()
    return memory.rss - getattr(memory, "shared", 0)


class _Settings(NamedTuple):
    """The settings of a pool. A later call with the same settings reuses the pool."""

    workers: int
    env: dict[str, str]
    options: object
    idle_timeout: float
    initializer: Callable[..., object] | None
    initargs: Any


class _Pool:
    def __init__(self, settings: _Settings) -> None:
        self.settings = settings
        self._reader, writer = multiprocessing.Pipe(duplex=False)
        with writer:
            self._route = routes.of(writer)
        self._executor = process_executor.ProcessPoolExecutor(
            settings.workers,
            timeout=settings.idle_timeout,
            env=settings.env,
            initializer=_start_worker,
            initargs=(_Invitation(self._route, settings),),
        )

    def serves(self, settings: _Settings) -> bool:
        # The initializer's arguments are compared by identity, since == on arrays gives no single answer.
        same = self.settings[:-1] == settings[:-1] and self.settings.initargs is settings.initargs
        return same and not self._executor._flags.broken

    def submit(self, task: Callable[[], object]) -> Future[bytes]:
        try:
            return self._executor.submit(_run, self._route, _encode(self._route, task))
        except Exception as error:
            interrupts.reraise(error)
            # Joblib also submits from loky's thread, where a raised error would be lost. So the future
            # carries it.
            future = Future[bytes]()
            future.set_exception(error)
            return future

    def kill(self) -> None:
        # Loky's shutdown forgets the waiting tasks but not their numbers, and its thread then crashes. So
        # refuse new tasks, and remove the numbers.
        self._executor._flags.flag_as_shutting_down()
        with contextlib.suppress(queue.Empty):
            while True:
                self._executor._work_ids.get_nowait()
        self._executor.shutdown(kill_workers=True)
        self._reader.close()


# The pool of the last call, while no call is using it. A pool that is dropped lets its workers exit.
_idle: list[_Pool] = []
forks.in_child(_idle.clear)


def _take_pool(settings: _Settings) -> _Pool:
    try:
        pool = _idle.pop()
    except IndexError:
        return _Pool(settings)
    return pool if pool.serves(settings) else _Pool(settings)


class Backend(AutoBatchingMixin, ParallelBackendBase):
    """A joblib backend with the default one's batching, limits on threads and rules for nested calls.

    It does not inherit from LokyBackend, since joblib would then expect a folder of temporary files.
    """

    supports_retrieve_callback = True
    supports_inner_max_num_threads = True
    effective_n_jobs = LokyBackend.effective_n_jobs
    _pool: _Pool | None = None

    def configure(self, n_jobs: int = 1, parallel: Any = None, **given: Any) -> int:
        n_jobs = self.effective_n_jobs(n_jobs)
        if n_jobs == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        given = {**getattr(self, "backend_kwargs", {}), **given}
        self._settings = _Settings(
            n_jobs,
            self._prepare_worker_env(n_jobs),
            _config.variables(),
            given.get("idle_worker_timeout") or _IDLE_TIMEOUT_S,
            given.get("initializer"),
            given.get("initargs", ()),
        )
        if self._pool is not None and not self._pool.serves(self._settings):
            self._pool = None
        self.parallel = parallel
        return n_jobs

    def submit(self, func: Callable[[], object], callback: Any = None) -> Future[bytes]:
        # All calls within one `parallel_config` share this backend, and each gives the pool back when it
        # ends. So the pool may have to be taken again here.
        pool = self._pool = self._pool or _take_pool(self._settings)
        future = pool.submit(func)
        future.add_done_callback(lambda _: pool)  # keeps the pool's channel open until the result is loaded
        if callback is not None:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, future: Future[bytes]) -> Any:
        return pickle.loads(future.result())

    def terminate(self) -> None:
        if self._pool is not None:
            _idle[:], self._pool = [self._pool], None
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        pool, self._pool = self._pool, None  # The next task starts another pool.
        if pool is not None:
            pool.kill()
