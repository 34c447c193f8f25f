"""Keeps the hosts of a `hogwild` call in step, from each one's parent process.

A round begins with every host telling the others its status, whether its monitor has asked for a stop, and
how many rows it has changed. A host whose workers have ended goes on taking part, until a round finds that
all have ended or one has failed. So every host makes the same collective calls, and the group is still
usable afterwards.
"""

import enum
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..._data.per_host import _torchrun_node
from ...errors import TorchShareError, WorkerError
from ..workers.crew import Crew
from ..workers.monitor import Monitor
from .averaging import Replica, digest, replicas_of

_FIRST_POLL_S = 0.0002
_LONGEST_POLL_S = 0.02
_ONE_RANK_A_HOST = (
    "Call hogwild(sync_every=...) from one rank on each host: start torchrun with --nproc-per-node 1, "
    "or pass group=dist.new_group(ranks) with one rank of each host."
)


class _Status(enum.IntEnum):
    RUNNING = 0
    ENDED = 1
    FAILED = 2


class Hosts:
    def __init__(self, group: Any, interval: float) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise TorchShareError(
                "sync_every needs a process group: start the program with torchrun, and call "
                "torch.distributed.init_process_group('gloo') first."
            )
        if group is None and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
            raise ValueError(f"The default process group has several ranks on this host. {_ONE_RANK_A_HOST}")
        self.rank = dist.get_rank(group)
        if self.rank < 0:
            raise ValueError(f"Rank {dist.get_rank()} is not in the group. {_ONE_RANK_A_HOST}")
        self.count = dist.get_world_size(group)
        self._group = dist.group.WORLD if group is None else group
        self._interval = interval
        self._device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"
        self._monitor: Monitor | None = None  # None while this host has no workers to look after
        self._failure: Exception | None = None

    def train(self, tensors: dict[str, torch.Tensor], monitor: Monitor) -> None:
        """Give every host the first one's weights, start the workers, and average until all have ended."""
        replicas = self._agree(tensors)
        self._monitor = monitor
        self._attend(monitor.crew.start)
        while True:
            due = time.monotonic() + self._interval
            while self._monitor is not None and (seconds := due - time.monotonic()) > 0:
                self._pass_time(seconds)
            if self._round(replicas, monitor.crew):
                break
        for replica in replicas:
            replica.adopt_base()

    def _agree(self, tensors: dict[str, torch.Tensor]) -> list[Replica]:
        """Check that the hosts have the same kind of model, and give each the first host's weights."""
        replicas = replicas_of(tensors.values())
        node = _torchrun_node()
        own = [
            -1 - self.rank if node is None else node,
            digest(tensors, values=False)
            ^ hash(tuple(replica.base.shape for replica in replicas)) % (1 << 56),
            digest(tensors, values=True),
        ]
        nodes, layouts, weights = self.gather(torch.tensor(own, device="cpu")).T.tolist()
        if len(set(nodes)) < self.count:
            raise ValueError(f"The group has several ranks on one host. {_ONE_RANK_A_HOST}")
        if len(set(layouts)) > 1:
            raise ValueError(
                "The hosts have different models: the names, shapes, dtypes and sparsity patterns of their "
                "parameters and buffers, and which of them share memory, must be the same."
            )
        if len(set(weights)) > 1:
            for replica in replicas:
                replica.base.copy_(self._broadcast(replica.base))
                replica.adopt_base()
        return replicas

    def _round(self, replicas: list[Replica], crew: Crew) -> bool:
        """Average once. Return whether that was the last time."""
        status = _Status.FAILED if self._failure else _Status.RUNNING if self._monitor else _Status.ENDED
        changed = [replica.changed_rows() for replica in replicas]
        own = torch.tensor([status, crew.stopping, *map(len, changed)], device="cpu")
        statuses, stopping, *counts = self.gather(own).T.tolist()
        if any(stopping):
            crew.request_stop()
        if _Status.FAILED in statuses:
            raise self._failure or WorkerError(
                f"hogwild() failed on host {statuses.index(_Status.FAILED)}: see the error there."
            )
        for replica, rows, row_counts in zip(replicas, changed, counts, strict=True):
            replica.average(rows, row_counts, self)
        return _Status.RUNNING not in statuses

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every host's `tensor`, stacked."""
        sent = tensor.to(self._device).contiguous()
        parts = sent.new_empty(self.count, *sent.shape)
        self._run(dist.all_gather, list(parts), sent)
        return parts.to(tensor.device)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum of every host's `tensor`, which it may overwrite."""
        sent = tensor.to(self._device).contiguous()
        self._run(dist.all_reduce, sent)
        return sent.to(tensor.device)

    def _broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        sent = tensor.to(self._device).contiguous()
        self._run(
            dist.broadcast, sent.view(-1).view(torch.uint8), dist.get_process_group_ranks(self._group)[0]
        )
        return sent

    def _run(self, collective: Callable[..., Any], *args: Any) -> None:
        """Run a collective, and attend to the workers meanwhile. A blocking call would also miss Ctrl-C."""
        try:
            work = collective(*args, group=self._group, async_op=True)
            pause = _FIRST_POLL_S
            while not work.is_completed():
                self._pass_time(pause)
                pause = min(pause * 1.5, _LONGEST_POLL_S)
            work.wait()
        except RuntimeError as error:
            raise self._failure or WorkerError(
                f"Another host has died, or has not answered within the process group's time-out: {error}"
            ) from error

    def _pass_time(self, seconds: float) -> None:
        if (monitor := self._monitor) is None:
            time.sleep(seconds)
        else:
            self._attend(lambda: monitor.poll(seconds))

    def _attend(self, action: Callable[[], None]) -> None:
        """Run `action`. If it raises, end the workers, and keep the error until the other hosts are told."""
        assert self._monitor is not None
        try:
            action()
        except Exception as error:
            self._failure = error
            self._monitor.crew.terminate()
        if self._failure or self._monitor.crew.done:
            self._monitor = None
