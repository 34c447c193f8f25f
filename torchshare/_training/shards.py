"""`worker.shard`: a worker's rows of a data set, by position.

SciPy, pandas, Arrow and torch_sparse are never imported here. If the data is theirs, the program has done
that.
"""

import itertools
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import IterableDataset, Subset, get_worker_info

_SCIPY_FORMATS_OF_ANY_ROWS = ("csr", "csc", "coo", "lil", "dok")
_MOST_LOADERS = 512
_END = object()


class _Generator(NamedTuple):
    """One of the global random generators."""

    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


_GENERATORS = (
    _Generator(torch.default_generator.manual_seed, torch.get_rng_state, torch.set_rng_state),
    _Generator(numpy.random.seed, numpy.random.get_state, numpy.random.set_state),
    _Generator(random.seed, random.getstate, random.setstate),
)


def seeds_of(seed: int, *key: int) -> list[int]:
    """One for each global generator. All are Mersenne Twisters, so one seed could give them equal numbers."""
    return (
        numpy.random.SeedSequence(seed % (1 << 64), spawn_key=key).generate_state(len(_GENERATORS)).tolist()
    )


class Passes:
    """Gives the n-th pass over a sharded stream the same seeds in every worker of a host."""

    def __init__(self, seed: int, host: int) -> None:
        self._key = seed, host
        self._counts: Any = None

    def prepare(self) -> None:
        # A DataLoader's processes make the passes, and may be new for each, so the counts are in shared
        # memory.
        if self._counts is None:
            with torch.inference_mode(False):
                self._counts = torch.zeros(_MOST_LOADERS, dtype=torch.int64, device="cpu").share_memory_()

    def next_seeds(self) -> list[int]:
        loader = 0 if (info := get_worker_info()) is None else 1 + info.id
        return seeds_of(*self._key, loader, int(self._counts[loader % _MOST_LOADERS].add_(1)))


def shard(data: Any, start: int, step: int, passes: Passes) -> Any:
    rows = slice(start, None, step)
    if isinstance(data, IterableDataset):
        return (_SizedShard if hasattr(data, "__len__") else _IterableShard)(data, start, step, passes)
    if isinstance(data, torch.Tensor) and data.layout != torch.strided and not data.is_nested:
        return _of_sparse_tensor(data, torch.arange(len(data), device=data.device)[rows])
    if isinstance(data, list | tuple | range | str | bytes | numpy.ndarray) or (
        isinstance(data, torch.Tensor) and data.layout == torch.strided
    ):
        return data[rows]
    if (scipy := sys.modules.get("scipy.sparse")) and scipy.issparse(data):
        # A COO array may have more than two dimensions, which no other format can hold.
        taken = (data if data.ndim > 2 else data.tocsr())[rows]
        return taken.asformat(data.format) if data.format in _SCIPY_FORMATS_OF_ANY_ROWS else taken
    if _is_one_of(data, "torch_sparse", "SparseTensor"):
        return data.index_select(0, torch.arange(data.size(0), device=data.device())[rows])
    if _is_one_of(data, "pandas", "DataFrame", "Series"):
        return data.iloc[rows]
    if _is_one_of(data, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray"):
        return data.take(numpy.arange(len(data))[rows])
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, Mapping):
        return Subset(data, range(len(data))[rows])
    raise TypeError(
        f"shard() takes a sequence or a dataset, not {type(data).__name__}, whose order may differ "
        "between workers. Make a list of it before hogwild(), or shard a DataLoader's dataset."
    )


def _is_one_of(data: Any, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(data, tuple(getattr(module, name) for name in classes))


def _of_sparse_tensor(data: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Rows of a block layout come as CSR, since every other row of a block is no block."""
    taken = data.to_sparse_coo().index_select(0, rows).coalesce()
    if data.layout == torch.sparse_coo or taken.sparse_dim() != 2:
        return taken
    return taken.to_sparse_csc() if data.layout == torch.sparse_csc else taken.to_sparse_csr()


class _IterableShard(IterableDataset[Any]):
    """Each worker reads the whole stream and skips the others' items, so all must get the same order."""

    def __init__(self, data: IterableDataset[Any], start: int, step: int, passes: Passes) -> None:
        passes.prepare()
        self._passes = passes
        self.data = data
        self.start = start
        self.step = step

    def __iter__(self) -> Iterator[Any]:
        if self.step == 1:
            return iter(self.data)
        return _with_seeds(self._own_items(), self._passes.next_seeds())

    def _own_items(self) -> Iterator[Any]:
        yield from itertools.islice(self.data, self.start, None, self.step)


class _SizedShard(_IterableShard):
    def __len__(self) -> int:
        return len(range(self.start, len(self.data), self.step))  # type: ignore[arg-type]


def _with_seeds(items: Iterator[Any], seeds: list[int]) -> Iterator[Any]:
    """Yields `items`, which are made with the global generators in states of their own, begun from `seeds`.

    Swapping a state takes microseconds. So that goes on only for the generators that the first item has used.
    """
    states = {}
    for generator, seed in zip(_GENERATORS, seeds, strict=True):
        own = generator.get_state()
        generator.seed(seed)
        states[generator] = generator.get_state()
        generator.set_state(own)
    at_first = dict(states)
    item = _next_with(states, items)
    states = {each: state for each, state in states.items() if not _same_state(state, at_first[each])}
    while item is not _END:
        yield item
        item = _next_with(states, items) if states else next(items, _END)


def _next_with(states: dict[_Generator, Any], items: Iterator[Any]) -> Any:
    own = {generator: generator.get_state() for generator in states}
    try:
        for generator, state in states.items():
            generator.set_state(state)
        return next(items, _END)
    finally:
        for generator, state in own.items():
            states[generator] = generator.get_state()
            generator.set_state(state)


def _same_state(a: Any, b: Any) -> bool:
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else all(map(numpy.array_equal, a, b))
