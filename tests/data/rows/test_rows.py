"""Rows as a data set: indexing it, loading from it, and sending, saving and copying it."""

import copy
import io
import pickle

import numpy
import pandas
import pytest
import scipy.sparse
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    Subset,
    default_collate,
    random_split,
)

import torchshare
from tests.support import TIMEOUT, buffers, needs_heap, run_script, settled
from torchshare import Rows
from torchshare._sparse import gather

COUNTS = scipy.sparse.random(50, 20, 0.2, "csr", "f4", random_state=0)
TRUTH = torch.tensor(COUNTS.toarray())


def table(**options):
    return Rows(COUNTS, numpy.arange(50), [f"cell {row}" for row in range(50)], **options)


def rows_in(batches):
    seen = []
    for x, numbers, names in batches:
        assert torch.equal(x.to_dense(), TRUTH[numbers])
        assert list(names) == [f"cell {row}" for row in numbers.tolist()]
        seen += numbers.tolist()
    return seen


@pytest.mark.parametrize(
    "index",
    [
        [3, -1, 3],
        [],
        slice(None, None, -7),
        range(4),
        numpy.array([49, 0], "u1"),
        list(numpy.arange(3)),
        list(torch.arange(3)),
        torch.tensor([5, -50], dtype=torch.int32),
        numpy.arange(50) % 9 == 0,
        [True] + [False] * 49,
        pandas.Series([7, 2], index=[1, 0]),
        pandas.Series(range(50)) > 47,
    ],
)
def test_ways_to_pick_a_batch(kernels, index):
    plain = index.numpy() if isinstance(index, torch.Tensor) else index
    assert rows_in([table()[index]]) == numpy.arange(50)[plain].tolist()


@pytest.mark.parametrize("index", [7, -43, numpy.uint8(7), torch.tensor(7)])
def test_ways_to_pick_a_sample(index):
    x, number, name = table()[index]
    assert torch.equal(x.to_dense(), TRUTH[7]) and number.shape == () and name == "cell 7"


@pytest.mark.parametrize(
    ("index", "error", "cause"),
    [
        (50, IndexError, "Row 50 is out of range for 50 rows"),
        ([0, -51], IndexError, "Row -51 is"),
        ([1 << 70], IndexError, f"Row {1 << 70} is"),
        (numpy.array([2**64 - 1], "u8"), IndexError, f"Row {2**64 - 1} is"),
        ([True, False], IndexError, r"mask of the shape \(2,\)"),
        ([0.0], TypeError, r"not by \[0.0\]"),
        ([[0], [1, 2]], TypeError, "flat list"),
        ("x", TypeError, "not by 'x'"),
        ((0, 1), TypeError, r"not by \(0, 1\)"),
    ],
)
def test_a_wrong_index_is_named(kernels, index, error, cause):
    with pytest.raises(error, match=cause):
        table()[index]


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match="column 'x' has 50, column 'y' has 3"):
        Rows({"x": COUNTS, "y": [1, 2, 3]})
    with pytest.raises(ValueError, match=r"not torch\.sparse_csc"):
        Rows(COUNTS, layout=torch.sparse_csc)
    with pytest.raises(TypeError, match="at least one column"):
        Rows()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_names_a_row_out_of_range(workers):
    with pytest.raises(IndexError, match="Row 50 is out of range"):
        list(DataLoader(table(), 2, sampler=[0, 50], num_workers=workers))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo, torch.strided], ids=str)
def test_batches_may_be_kept_and_changed(kernels, layout, workers):
    data = table(layout=layout)
    first, *others = DataLoader(data, 16, num_workers=workers)
    assert type(first) is list and first[0].layout is layout
    for part in *buffers(first[0]), first[1], *buffers(data[0][0]), data[0][1]:
        part.fill_(1)
    assert rows_in([data[:16], *others]) == list(range(50))


def test_later_changes_to_the_columns_do_not_reach_it():
    matrix, array, tensor = COUNTS.copy(), numpy.ones(50), torch.ones(50)
    data = Rows(matrix, array, tensor)
    matrix.data[:] = array[:] = tensor[:] = 0
    x, y, z = data[:]
    assert torch.equal(x.to_dense(), TRUTH) and y.all() and z.all()


def test_splits_under_every_start_method(method):
    train, _ = random_split(Subset(table(), torch.arange(49, 9, -1)), [30, 10])
    loader = DataLoader(train, 8, True, num_workers=1, multiprocessing_context=method, timeout=TIMEOUT)
    batches = list(loader)
    assert {x.layout for x, _, _ in batches} == {torch.sparse_csr}
    assert sorted(rows_in(batches)) == sorted(49 - row for row in train.indices)


def test_samplers():
    data = table()
    assert rows_in(DataLoader(data, 4, sampler=DistributedSampler(data, 2, 1, False))) == [*range(1, 50, 2)]
    assert rows_in(DataLoader(data, batch_sampler=torch.arange(6).view(2, 3))) == [*range(6)]
    assert rows_in(DataLoader(data, None, sampler=BatchSampler(range(9), 4, False))) == [*range(9)]
    assert rows_in(DataLoader(ConcatDataset([data, data]), 16)) == [*range(50)] * 2


def test_a_collate_fn_gets_a_plain_list_of_samples():
    (samples,) = DataLoader(Subset(table(), [4, 2]), 2, collate_fn=lambda samples: samples)
    assert type(samples) is list and rows_in([default_collate(samples)]) == [4, 2]


class Doubled(Rows):
    def __getitem__(self, index):
        return 2 * super().__getitem__(index)[0]


class Wrapper:
    def __init__(self, data):
        self.data = data

    def __getattr__(self, name):
        return getattr(self.data, name)

    def __getitem__(self, index):
        return 2 * self.data[index][0]


@pytest.mark.parametrize("data", [Doubled([1, 2]), Wrapper(Rows([1, 2]))])
def test_the_programs_own_getitem_is_called(data):
    assert next(iter(DataLoader(data, 2, sampler=[0, 1]))).tolist() == [2, 4]


def test_names_give_dicts():
    data = Rows({"x": COUNTS.todok(), "y": range(50)})
    assert data[3]["y"] == 3 and next(iter(DataLoader(data, 2)))["y"].tolist() == [0, 1]
    assert Rows(COUNTS.todok())[:2][0].shape == (2, 20)


def test_torchs_modes_do_not_change_a_batch():
    with torch.inference_mode(), torch.device("meta"):
        data = table()
        batch = data[:5]
    with torch.inference_mode():
        assert rows_in([batch, data[5:9]]) == list(range(9))


def is_in_heap(data):
    return [part.is_shared() for column in data[:2][:2] for part in buffers(column)]


@needs_heap
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo, torch.strided], ids=str)
def test_only_a_worker_gathers_into_the_heap(layout):
    data = table(layout=layout)
    (in_worker,) = DataLoader([data], None, num_workers=1, collate_fn=is_in_heap)
    assert all(in_worker) and not any(is_in_heap(data))


@needs_heap
def test_sending_makes_one_copy_that_ends_with_its_holders(peer):
    before = settled().used_bytes
    data = Rows(scipy.sparse.eye(1 << 18, dtype="f4", format="csr"), numpy.arange(1 << 18))
    torchshare.check(data)
    assert settled().used_bytes == before
    copies = [peer.echo(data), copy.deepcopy(data), peer.echo(data)]
    assert 5 << 20 <= settled().used_bytes - before < 6 << 20
    for each in data, *copies:
        assert each[-1][0].indices().item() == each[-1][1] == (1 << 18) - 1
    del data, copies, each
    peer.echo(None)
    assert settled().used_bytes == before


def test_a_gather_survives_the_first_send(peer, monkeypatch):
    """Sending frees the private arrays, which another thread may be reading."""
    data, kernels = Rows(numpy.arange(1 << 23)), gather.kernels

    class Interrupted:
        pack = kernels.pack

        def copy_rows(*arguments):
            peer.call(len, data)
            kernels.copy_rows(*arguments)

    monkeypatch.setattr(gather, "kernels", Interrupted)
    assert data[[-1]][0].item() == (1 << 23) - 1


@pytest.mark.parametrize("sent", [False, True])
def test_files_hold_the_data(peer, sent):
    data, file = table(layout=torch.sparse_coo), io.BytesIO()
    data = peer.echo(data) if sent else data
    torch.save(data, file)
    file.seek(0)
    for loaded in pickle.loads(pickle.dumps(data)), torch.load(file, weights_only=False):
        assert loaded[:][0].is_sparse and rows_in([peer.echo(loaded)[:]]) == list(range(50))


def test_a_file_loads_without_torchshare_as_a_data_set_with_the_same_samples(tmp_path):
    columns = {"x": torch.eye(3).to_sparse(), "id": torch.arange(3).to(torch.uint16), "word": list("abc")}
    data = torchshare.Rows(columns, layout=torch.strided)
    assert pickle.loads(pickle.dumps(data))[1]["x"].tolist() == [0, 1, 0]
    torch.save(data, tmp_path / "rows.pt")
    code = """
        import sys, torch
        sys.modules["torchshare"] = None
        data = torch.load(sys.argv[1], weights_only=False)
        print(len(data), data[1]["x"].to_dense().tolist(), data[1]["id"].item(), data[1]["word"])
    """
    assert run_script(code, tmp_path / "rows.pt").stdout == "3 [0.0, 1.0, 0.0] 1 b\n"


def read_shard(worker, data):
    return rows_in(DataLoader(worker.shard(data), 8))


def test_hogwild_workers_shard_it():
    seen = torchshare.hogwild(read_shard, torch.nn.Linear(1, 1), args=(table(),), workers=2)
    assert seen == [[*range(0, 50, 2)], [*range(1, 50, 2)]]


@pytest.mark.slow
def test_lightning(tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def predict_step(self, batch):
            return batch

    trainer = lightning.Trainer(default_root_dir=tmp_path, logger=False, enable_progress_bar=False)
    batches = trainer.predict(Model(), DataLoader(table(), 16))
    with torch.inference_mode():
        assert batches[0][0].layout is torch.sparse_csr and rows_in(batches) == list(range(50))
