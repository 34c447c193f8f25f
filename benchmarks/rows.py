"""The suite `rows`: shuffled batches of a sparse matrix or a table from a DataLoader.

The peer is the best loader that one writes by hand, with one SciPy slice for each batch, or torch's own
`TensorDataset`. Every value of a row is that row's number, so each batch is checked against its labels.
"""

import itertools
import multiprocessing
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy
import scipy.sparse
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from .cases import Case, Figures, Ratio, Settings, WrongResult
from .processes import import_torchshare, proc_bytes
from .timing import mean_time

COLUMNS, ENTRIES, FEATURES, BATCH = 20_000, 100, 64, 256
SPAWNED = 4


def make_matrix(rows: int, columns: int = COLUMNS, entries: int = ENTRIES) -> Any:
    step = columns // entries
    indices = numpy.random.default_rng(0).integers(step, size=(rows, entries), dtype="i")
    indices += numpy.arange(0, columns, step, dtype="i")
    values, offsets = (
        numpy.arange(rows, dtype="f").repeat(entries),
        numpy.arange(rows + 1, dtype="i") * entries,
    )
    return scipy.sparse.csr_matrix((values, indices.ravel(), offsets), (rows, columns))


def size_of(matrix: Any) -> int:
    return matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes


def as_tensor(matrix: Any) -> torch.Tensor:
    parts = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=False)


class Sliced(Dataset):
    """It needs `collate_fn=tuple`."""

    def __init__(self, matrix: Any, labels: numpy.ndarray, convert: Callable[[Any], torch.Tensor]) -> None:
        self.matrix, self.labels, self.convert = matrix, labels, convert

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, rows: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        picked = numpy.array(rows)
        return self.convert(self.matrix[picked]), torch.from_numpy(self.labels[picked])


class Job(NamedTuple):
    title: str
    ours: Callable[[], Dataset]
    by_hand: Callable[[], Dataset]
    stamps: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # one value of each row of a batch


def first_values(batch: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return batch.values()[::ENTRIES]


def batch_time(make: Callable[[], Dataset], stamps: Any, workers: int, seconds: float) -> Figures:
    data = make()
    order = torch.cat([torch.randperm(len(data)) for _ in range(1 + 500_000 // len(data))]).tolist()
    options = {"sampler": itertools.cycle(order), "collate_fn": tuple if isinstance(data, Sliced) else None}
    batches = iter(DataLoader(data, BATCH, num_workers=workers, **options))

    def receive() -> None:
        batch, numbers = next(batches)
        if len(numbers) != BATCH or not numpy.array_equal(stamps(batch, numbers), numbers):
            raise WrongResult("a batch has other rows than its labels say")

    return {"seconds": mean_time(receive, seconds)}


def after_the_import(trial: Callable[[], Figures]) -> Figures:
    import_torchshare()
    return trial()


def rows_of(matrix: Any, **options: Any) -> Dataset:
    return import_torchshare().Rows(matrix, numpy.arange(matrix.shape[0]), **options)


def building(matrix: Any, seconds: float) -> Figures:
    rows_of(matrix[:10])  # This loads the code.
    before, began = proc_bytes("self/status", "VmRSS"), time.process_time()
    data = rows_of(matrix)
    return {
        "build_seconds": time.process_time() - began,
        "peak_bytes": proc_bytes("self/status", "VmHWM") - before,
        "size_bytes": size_of(matrix),
        **batch_time(lambda: data, first_values, 0, seconds),
    }


def spawned_workers(matrix: Any, workers: int) -> Figures:
    """The most private memory that a spawned worker has after an epoch."""
    options = {"multiprocessing_context": "spawn", "persistent_workers": True}
    loader = DataLoader(rows_of(matrix), BATCH, shuffle=True, num_workers=workers, **options)
    if not all(torch.equal(first_values(*batch), batch[1].float()) for batch in loader):
        raise WrongResult("a batch has other rows than its labels say")
    sizes = [proc_bytes(f"{worker.pid}/status", "RssAnon") for worker in multiprocessing.active_children()]
    return {"private_bytes": max(sizes)}


def growth(matrix: Any, workers: int) -> Figures:
    """How much more that is than for a matrix of one batch."""
    small, large = spawned_workers(matrix[:BATCH], 1), spawned_workers(matrix, workers)
    return {"growth_bytes": large["private_bytes"] - small["private_bytes"], "size_bytes": size_of(matrix)}


def jobs(matrix: Any) -> dict[str, Job]:
    numbers, places = torch.arange(matrix.shape[0]), torch.arange(BATCH)
    first_columns = torch.tensor(matrix.indices[::ENTRIES]).long()
    sliced = partial(Sliced, matrix, numbers.numpy())
    table = partial(TensorDataset, numbers[:, None].float().repeat(1, FEATURES), numbers)
    return {
        "csr": Job("`Rows`, CSR batches", partial(rows_of, matrix), partial(sliced, as_tensor), first_values),
        "dense": Job(
            "`Rows`, dense batches",
            partial(rows_of, matrix, layout=torch.strided),
            partial(sliced, lambda part: torch.from_numpy(part.toarray())),
            lambda batch, rows: batch[places, first_columns[rows]],
        ),
        "tensors": Job("Dense `TensorDataset`", table, table, lambda batch, _: batch[:, 0]),
        "tensor-csr": Job(
            "CSR `TensorDataset`",
            lambda: TensorDataset(as_tensor(matrix), numbers),
            partial(sliced, as_tensor),
            first_values,
        ),
    }


# For a job and a number of workers: the least gain over the peer on stock torch, and after the import.
TARGETS = {
    ("csr", 0): {"stock": 2},
    ("csr", 1): {"stock": 10, "imported": 1.5},
    ("dense", 0): {"stock": 1.1},
    ("dense", 1): {"stock": 10, "imported": 2},
    ("tensors", 0): {"stock": 10},
    ("tensors", 1): {"stock": 15},
    ("tensor-csr", 0): {"stock": 1.2},
}


def _speed(name: str, job: Job, workers: int, seconds: float) -> Case:
    ours, by_hand = (
        partial(batch_time, make, job.stamps, workers, seconds) for make in (job.ours, job.by_hand)
    )
    peers, targets = (
        {"stock": by_hand, "imported": partial(after_the_import, by_hand)},
        TARGETS[name, workers],
    )
    return Case(
        f"{name}-{workers}",
        f"{job.title}, {'one worker' if workers else 'no worker'}",
        {"torchshare": partial(after_the_import, ours)} | {peer: peers[peer] for peer in targets},
        [Ratio(f"against {peer}", [peer], "torchshare", at_least=least) for peer, least in targets.items()],
    )


def cases(settings: Settings) -> list[Case]:
    matrix, seconds = make_matrix(4000 if settings.quick else 200_000), settings.seconds
    known, sizes = jobs(matrix), {"all": matrix, "a tenth": matrix[: matrix.shape[0] // 10]}
    return [
        *(_speed(name, known[name], workers, seconds) for name, workers in TARGETS),
        Case(
            "scaling",
            "`Rows`",
            {size: partial(building, part, seconds) for size, part in sizes.items()},
            [
                Ratio(
                    "time to build, over that for a tenth of the rows", ["all"], "a tenth", "build_seconds"
                ),
                Ratio("time for a batch, over that for a tenth of the rows", ["all"], "a tenth", at_most=1.5),
                Ratio(
                    "peak while building, over the matrix",
                    ["all"],
                    "all",
                    "peak_bytes",
                    "size_bytes",
                    None,
                    1.3,
                ),
            ],
        ),
        Case(
            "spawned",
            f"`Rows`, {SPAWNED} spawned workers",
            {"torchshare": partial(growth, matrix, 1 if settings.quick else SPAWNED)},
            [
                Ratio(
                    "a worker's growth, over the matrix",
                    ["torchshare"],
                    "torchshare",
                    "growth_bytes",
                    "size_bytes",
                    at_most=0.02,
                )
            ],
            once=True,  # It is slow, because each worker imports torch.
        ),
    ]
