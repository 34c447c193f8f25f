"""Keeps the hosts of a `hogwild` call in step, from each one's parent process.

A round begins with every host telling the others its status, whether its monitor has asked for a stop, and
how many rows it has changed. A host whose workers have ended goes on taking part, until a round finds that
all have ended or one has failed. So every host makes the same collective calls, and the group is still
usable afterwards.

Each host keeps a private base: the weights as last agreed, the same bits everywhere. Its change is the
difference of its shared weights from the base. The base then moves by the mean of the changes, and the shared
weights by `mean - own change`, which leaves whatever workers have added since they were read. The mean is
over the hosts that have trained since the last round.
"""

import enum
import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from .._compat.layouts import values_of
from .._data.per_host import _torchrun_node
from .._sparse.steps import exact_addends
from .._system import interrupts
from ..errors import TorchShareError, WorkerError
from .crew import Crew
from .monitor import Monitor

_SCAN_ELEMENTS = 1 << 22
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

    def _agree(self, tensors: dict[str, torch.Tensor]) -> list["Replica"]:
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

    def _round(self, replicas: list["Replica"], crew: Crew) -> bool:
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
        by_host = zip(statuses, *counts, strict=True)
        trained = [theirs == _Status.RUNNING or any(rows) for theirs, *rows in by_host]
        for replica, rows, row_counts in zip(replicas, changed, counts, strict=True):
            replica.average(rows, row_counts, self, sum(trained), takes_part=trained[self.rank])
            if status == _Status.ENDED:  # any difference that remained would count as training
                replica.adopt_base()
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
            interrupts.reraise(error)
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
            interrupts.reraise(error)
            self._failure = error
            self._monitor.crew.terminate()
        if self._failure or self._monitor.crew.done:
            self._monitor = None


class Replica:
    """One piece of the model's memory, and its base."""

    def __init__(self, shared: torch.Tensor) -> None:
        self.shared = shared
        self.base = shared.clone(memory_format=torch.contiguous_format)

    def changed_rows(self) -> torch.Tensor:
        rows = max(1, _SCAN_ELEMENTS // self.base[0].numel())
        parts = zip(self.shared.split(rows), self.base.split(rows), strict=True)
        changed = [_differs(now, base).reshape(len(base), -1).any(1) for now, base in parts]
        return torch.cat(changed).nonzero().squeeze(1)

    def average(
        self, rows: torch.Tensor, counts: list[int], exchange: Hosts, training: int, takes_part: bool = True
    ) -> None:
        """`rows` are those that this host has changed, and `counts` say how many each host has.

        `training` is the number of hosts that the mean is over, and `takes_part` says whether this is one.
        """
        if max(counts) == 0:
            return
        if max(counts) * exchange.count < len(self.base) and self._starts_finite:
            self._average_rows(rows, counts, exchange, training)
        else:
            self._average_all(exchange, training, takes_part)

    def adopt_base(self) -> None:
        """Set the shared weights to the base. No worker may run, since its writes would be overwritten."""
        if not torch.equal(self.shared, self.base):
            self.shared.copy_(self.base)

    @functools.cached_property
    def _starts_finite(self) -> bool:
        return bool(self.base.isfinite().all())

    def _average_all(self, exchange: Hosts, training: int, takes_part: bool) -> None:
        read = self.shared.clone()
        change = _change(read, self.base)
        self.base = _moved(self.base, exchange.sum(change if takes_part else change.zero_()), training)
        for addend in _addends(read, self.base):
            self.shared.add_(addend)

    def _average_rows(self, rows: torch.Tensor, counts: list[int], exchange: Hosts, training: int) -> None:
        read = self.shared[rows]
        all_rows = exchange.gather(_padded(rows, max(counts)))
        all_changes = exchange.gather(_padded(_change(read, self.base[rows]), max(counts)))
        union = torch.cat([theirs[:count] for theirs, count in zip(all_rows, counts, strict=True)]).unique()
        before = self.base[union]
        total = all_changes.new_zeros(before.shape)
        # Every host adds the changes in the same order, so that the sum has the same bits everywhere.
        for theirs, changes, count in zip(all_rows, all_changes, counts, strict=True):
            total[torch.searchsorted(union, theirs[:count])] += changes[:count]
        self.base[union] = after = _moved(before, total, training)
        before[torch.searchsorted(union, rows)] = read
        for addend in _addends(before, after):
            self.shared.index_add_(0, union, addend)


def replicas_of(tensors: Iterable[torch.Tensor]) -> list[Replica]:
    """A replica for each piece of memory in `tensors`, even if several of them refer to it."""
    by_storage: dict[int, dict[Any, torch.Tensor]] = {}
    for view in filter(torch.numel, map(_as_rows, tensors)):
        distinct = by_storage.setdefault(view.untyped_storage().data_ptr(), {})
        distinct[view.data_ptr(), view.shape, view.stride(), view.dtype] = view
    return [Replica(piece) for views in by_storage.values() for piece in _pieces([*views.values()])]


def _pieces(views: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Views of one storage that overlap become one flat tensor, so that no element is averaged twice."""
    groups: list[list[torch.Tensor]] = []
    for view in sorted(views, key=torch.Tensor.data_ptr):
        if not groups or view.data_ptr() >= max(map(_end, groups[-1])):
            groups.append([])
        groups[-1].append(view)
    for first, *others in groups:
        if any(other.dtype != first.dtype for other in others):
            raise ValueError(
                "Tensors of the model overlap in memory but differ in dtype, so they have no mean."
            )
        length = (max(map(_end, (first, *others))) - first.data_ptr()) // first.itemsize
        yield first.as_strided((length,), (1,)) if others or length < first.numel() else first


def _end(view: torch.Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    return view.data_ptr() + (last + 1) * view.itemsize


def digest(tensors: dict[str, torch.Tensor], values: bool) -> int:
    """A hash of the tensors' values, or else of all about them that must be the same on every host."""
    result = hashlib.blake2b(digest_size=7)
    for path, tensor in tensors.items():
        result.update(repr((path, tensor.shape, tensor.dtype, tensor.layout)).encode())
        if values or tensor.layout != torch.strided:
            data = _as_rows(tensor) if values else tensor.detach().to_sparse_coo()._indices()
            result.update(data.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return int.from_bytes(result.digest())


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    values = values_of(tensor)
    return torch.atleast_1d(torch.view_as_real(values) if values.is_complex() else values)


def _differs(now: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    """Unlike `!=`, this finds no change in a NaN that has stayed one."""
    differs = now != base
    return differs & ~(now.isnan() & base.isnan()) if differs.any() else differs


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point():
        return tensor if tensor.dtype == torch.float64 else tensor.float()
    return tensor.long()


def _change(now: torch.Tensor, base: torch.Tensor) -> torch.Tensor:
    # A buffer may hold infinities, as a mask does, and a difference from infinity has no meaning. Such a
    # base counts as 0, so that the hosts' values are averaged there, and not their changes.
    return _wide(now) - _finite(_wide(base))


def _moved(base: torch.Tensor, total: torch.Tensor, hosts: int) -> torch.Tensor:
    mean = total.div_(hosts, rounding_mode=None if total.is_floating_point() else "floor")
    return mean.add_(_finite(_wide(base))).to(base.dtype)


def _addends(before: torch.Tensor, after: torch.Tensor) -> Iterable[torch.Tensor]:
    """The tensors whose addition turns `before` into exactly `after`.

    A rounding error would make a row that no worker has touched differ from the base, and be sent again.
    """
    if before.dtype == torch.bool:
        return [after & ~before]
    return filter(torch.any, map(_finite, exact_addends(before, after)))


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.nan_to_num(0, 0, 0)


def _padded(tensor: torch.Tensor, length: int) -> torch.Tensor:
    return torch.cat([tensor, tensor.new_zeros(length - len(tensor), *tensor.shape[1:])])
