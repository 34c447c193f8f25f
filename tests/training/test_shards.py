import collections
import random

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import torchshare
from torchshare._training.shards import shard

from .support import run

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* support is in beta")
DENSE = numpy.arange(24.0).reshape(6, 4) % 5


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(7))


@pytest.mark.parametrize(
    "data",
    [[*range(7)], range(7), torch.arange(7), numpy.arange(7), collections.deque(range(7)), Stream()],
    ids=lambda data: type(data).__name__,
)
def test_shards_are_disjoint_and_complete(data):
    assert run(lambda worker: [int(x) for x in worker.shard(data)], workers=3) == [[0, 3, 6], [1, 4], [2, 5]]


@pytest.mark.parametrize(
    "data", [{1, 2}, {0: 1}, iter([1]), DataLoader([1])], ids=lambda data: type(data).__name__
)
def test_what_has_no_fixed_order_is_not_sharded(data):
    with pytest.raises(torchshare.WorkerError, match="takes a sequence or a dataset"):
        run(lambda worker: worker.shard(data))


class Shuffled(IterableDataset):
    """Draws anew for each item, as a shuffle buffer does."""

    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        left = list(range(30))
        while left:
            yield left.pop(int(self.draw() * len(left)))


@pytest.mark.parametrize("loaders", [0, 1])
@pytest.mark.parametrize(
    "draw", [random.random, numpy.random.rand, lambda: torch.rand(())], ids=["random", "numpy", "torch"]
)
def test_a_stream_that_shuffles_with_a_global_generator_is_divided_exactly(draw, loaders):
    def work(worker):
        context = "fork" if loaders else None  # Pickling would copy the generator of a bound method.
        data = worker.shard(Shuffled(draw))
        loader = DataLoader(data, None, num_workers=loaders, multiprocessing_context=context)
        return [[(item, float(draw())) for item in loader] for _ in range(2)]

    epochs = [first + second for first, second in zip(*run(work), strict=True)]
    orders = [[item for item, _ in epoch] for epoch in epochs]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(30)) and orders[0] != orders[1]
    assert len({own for epoch in epochs for _, own in epoch}) == 60


def test_rows_give_batches_of_the_workers_own():
    def work(worker):
        return [x.tolist() for x, _ in DataLoader(worker.shard(data), batch_size=9)]

    data = torchshare.Rows(DENSE, numpy.arange(6))
    assert run(work) == [[DENSE[0::2].tolist()], [DENSE[1::2].tolist()]]


def shards_of(data):
    """Of four workers, and then of one that gets no row."""
    return [
        (shard(data, rank, count, None), DENSE[rank::count])
        for rank, count in [(0, 4), (1, 4), (3, 4), (7, 8)]
    ]


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
def test_scipy_matrices(layout, kind):
    sparse = pytest.importorskip("scipy.sparse")
    for part, expected in shards_of(getattr(sparse, f"{layout}_{kind}")(DENSE)):
        assert type(part).__name__ == f"{'csr' if layout in ('bsr', 'dia') else layout}_{kind}"
        assert numpy.array_equal(part.toarray(), expected)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_tensors(layout):
    blocks = (2, 2) if layout[0] == "b" else None
    data = torch.tensor(DENSE).to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks)
    for part, expected in shards_of(data):
        assert part.layout == (torch.sparse_csr if blocks else data.layout)
        assert numpy.array_equal(part.to_dense(), expected)


def test_torch_sparse_matrices():
    data = pytest.importorskip("torch_sparse").SparseTensor.from_dense(torch.tensor(DENSE))
    for part, expected in shards_of(data):
        assert numpy.array_equal(part.to_dense(), expected)


def test_frames_and_series_go_by_position_and_not_by_label():
    frame = pytest.importorskip("pandas").DataFrame(DENSE, index=[5, 3, 3, 0, 9, 1])
    for part, expected in shards_of(frame):
        assert numpy.array_equal(part.to_numpy(), expected)
    for part, expected in shards_of(frame[1]):
        assert part.tolist() == expected[:, 1].tolist()


def test_arrow_tables():
    arrow = pytest.importorskip("pyarrow")
    table = arrow.concat_tables([arrow.table({"x": DENSE[:2, 1]}), arrow.table({"x": DENSE[2:, 1]})])
    for part, expected in shards_of(table):
        assert part["x"].to_pylist() == expected[:, 1].tolist()
    for part, expected in shards_of(table["x"]):
        assert part.to_pylist() == expected[:, 1].tolist()
