"""What the training function is given."""

import itertools
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import Any

import numpy
import torch
from torch.utils.data import IterableDataset, Subset

from .memory import SharedArray
from .protocol import STOP, STOPPING_WAS_READ
from .reporter import Reporter


class Worker:
    """One of the processes of a `hogwild` call.

    Attributes:
        rank: From 0 to `count - 1`.
        count: The number of workers on this host.
        model: The shared model.
        optimizer: What `hogwild` was given as `optimizer`: a shared optimizer, a list of them, or None.
    """

    def __init__(
        self, rank: int, count: int, model: Any, optimizer: Any, reporter: Reporter, flags: SharedArray
    ) -> None:
        self.rank = rank
        self.count = count
        self.model = model
        self.optimizer = optimizer
        self._reporter = reporter
        self._flags = flags.view("q")

    def __repr__(self) -> str:
        return f"<worker {self.rank} of {self.count}>"

    @property
    def stopping(self) -> bool:
        """Whether a monitor has called `run.stop()`. The training function should then return."""
        if not self._flags[STOPPING_WAS_READ]:  # a write at each step would slow the other workers' reads
            self._flags[STOPPING_WAS_READ] = 1
        return bool(self._flags[STOP])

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
        """Add `n` to the run's count, and pass `metrics` to the progress bar and the monitor.

        It is cheap enough for every step. The worker waits here while the monitor has paused the run, so
        call it between steps.
        """
        if type(n) is not int:
            if not isinstance(n, Real):
                raise TypeError(
                    f"report() takes a count, then metrics by name, as in report(1, loss=loss), not {n!r}."
                )
            n = int(n) if isinstance(n, Integral) else float(n)
        self._reporter.report(n, metrics)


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
