"""Averages one tensor's changes across hosts while workers go on writing to it.

Each host keeps a private base: the weights as last agreed, the same bits everywhere. Its change is the
difference of its shared weights from the base. The base then moves by the mean of the changes, and the
shared weights by `mean - own change`, which leaves whatever workers have added since they were read.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch

from ..._compat.layouts import values_of
from ..._sparse.steps import exact_addends

_SCAN_ELEMENTS = 1 << 22


class Exchange(Protocol):
    count: int

    def gather(self, tensor: torch.Tensor) -> torch.Tensor: ...

    def sum(self, tensor: torch.Tensor) -> torch.Tensor: ...


class Replica:
    def __init__(self, shared: torch.Tensor) -> None:
        self.shared = shared
        self.base = shared.clone(memory_format=torch.contiguous_format)

    def changed_rows(self) -> torch.Tensor:
        rows = max(1, _SCAN_ELEMENTS // self.base[0].numel())
        parts = zip(self.shared.split(rows), self.base.split(rows), strict=True)
        changed = [(now != base).reshape(len(base), -1).any(1) for now, base in parts]
        return torch.cat(changed).nonzero().squeeze(1)

    def average(self, rows: torch.Tensor, counts: list[int], exchange: Exchange) -> None:
        """`rows` are those that this host has changed, and `counts` say how many each host has."""
        if max(counts) == 0:
            return
        if max(counts) * exchange.count < len(self.base) and self._starts_finite:
            self._average_rows(rows, counts, exchange)
        else:
            self._average_all(exchange)

    def adopt_base(self) -> None:
        """Set the shared weights to the base. No worker may run, since its writes would be overwritten."""
        if not torch.equal(self.shared, self.base):
            self.shared.copy_(self.base)

    @functools.cached_property
    def _starts_finite(self) -> bool:
        return bool(self.base.isfinite().all())

    def _average_all(self, exchange: Exchange) -> None:
        read = self.shared.clone()
        self.base = _moved(self.base, exchange.sum(_change(read, self.base)), exchange.count)
        for addend in _addends(read, self.base):
            self.shared.add_(addend)

    def _average_rows(self, rows: torch.Tensor, counts: list[int], exchange: Exchange) -> None:
        read = self.shared[rows]
        all_rows = exchange.gather(_padded(rows, max(counts)))
        all_changes = exchange.gather(_padded(_change(read, self.base[rows]), max(counts)))
        union = torch.cat([theirs[:count] for theirs, count in zip(all_rows, counts, strict=True)]).unique()
        before = self.base[union]
        total = all_changes.new_zeros(before.shape)
        # Every host adds the changes in the same order, so that the sum has the same bits everywhere.
        for theirs, changes, count in zip(all_rows, all_changes, counts, strict=True):
            total[torch.searchsorted(union, theirs[:count])] += changes[:count]
        self.base[union] = after = _moved(before, total, exchange.count)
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
