"""What the training function is given."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy
import torch
from torch.optim import Optimizer
from torch.utils.data import IterableDataset, Subset

from .progress import REFRESH_S, Report


class Worker:
    """One of the processes of a `hogwild` call.

    Attributes:
        rank: From 0 to `count - 1`.
        count: The number of workers on this host.
        model: The shared model.
        optimizer: The shared optimizer, or None if `hogwild` was given none.
    """

    def __init__(
        self, rank: int, count: int, model: Any, optimizer: Optimizer | None, send: Callable[[Report], None]
    ) -> None:
        self.rank = rank
        self.count = count
        self.model = model
        self.optimizer: Any = optimizer
        self._send = send
        self._lock = threading.Lock()
        self._done: float = 0
        self._metrics: dict[str, Any] = {}
        self._due = 0.0

    def __repr__(self) -> str:
        return f"<worker {self.rank} of {self.count}>"

    def shard(self, data: Any) -> Any:
        """Return every `count`-th item of `data`, from item `rank` on: each goes to exactly one worker.

        A list, tuple, range, array or tensor gives a slice. Anything else with a length and an index gives
        a `Subset`. An `IterableDataset` gives another, and must yield the same order in every worker.
        """
        if isinstance(data, IterableDataset):
            return (_SizedShard if hasattr(data, "__len__") else _IterableShard)(data, self.rank, self.count)
        if isinstance(data, list | tuple | range | str | bytes | numpy.ndarray) or (
            isinstance(data, torch.Tensor) and data.layout == torch.strided
        ):
            return data[self.rank :: self.count]
        if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, Mapping):
            return Subset(data, range(self.rank, len(data), self.count))
        raise TypeError(
            f"shard() takes a sequence or a dataset, not {type(data).__name__}, whose order may differ "
            "between workers. Make a list of it before hogwild(), or shard a DataLoader's dataset."
        )

    def report(self, n: float = 1, **metrics: Any) -> None:
        """Add `n` to the progress bar and show `metrics` beside it. It is cheap enough for every step."""
        if not isinstance(n, int | Real):
            raise TypeError(
                f"report() takes a count, then metrics by name, as in report(1, loss=loss), not {n!r}."
            )
        with self._lock:
            self._done += n
            self._metrics.update(metrics)
        if time.monotonic() >= self._due:
            self._flush()

    def _flush(self) -> None:
        # Only here are tensors read, since that waits for the GPU.
        with self._lock:
            self._due = time.monotonic() + REFRESH_S
            if self._done or self._metrics:
                self._send(Report(self._done, {name: _text(value) for name, value in self._metrics.items()}))
            self._done, self._metrics = 0, {}


def _text(metric: Any) -> str:
    if isinstance(metric, torch.Tensor) and metric.numel() == 1:
        metric = metric.item()
    return f"{metric:.4g}" if isinstance(metric, float | numpy.floating) else " ".join(str(metric).split())


class _IterableShard(IterableDataset[Any]):
    def __init__(self, data: IterableDataset[Any], start: int, step: int) -> None:
        self.data = data
        self.start = start
        self.step = step

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.data, self.start, None, self.step)


class _SizedShard(_IterableShard):
    def __len__(self) -> int:
        return len(range(self.start, len(self.data), self.step))  # type: ignore[arg-type]
