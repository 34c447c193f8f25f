"""A TensorDataset's batches are gathered at once, and are those that stacking its samples gives."""

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from tests.support import fingerprint
from torchshare import TorchShareError
from torchshare._sparse import gather_datasets

from .kernels import kernels  # noqa: F401

pytestmark = pytest.mark.usefixtures("kernels")

TABLE = torch.arange(30.0).reshape(6, 5) % 4
UNTIDY = torch.sparse_coo_tensor([[4, 0, 4, 4, 2], [3, 1, 0, 3, 2]], [1.0, 2, 3, 4, 0], (6, 5))
CSR = TABLE.to_sparse_csr()
GATHERED = [
    TABLE,
    TABLE[:, 1],
    TABLE[:, 1:3],
    TABLE[:, ::2],
    TABLE.T.contiguous().T.to(torch.uint16),
    TABLE[:1].expand(6, 5),
    TABLE.bfloat16(),
    TABLE > 1,
    TABLE.cdouble(),
    torch.arange(144).reshape(6, 2, 3, 4),
    torch.arange(144).reshape(6, 2, 3, 4).contiguous(memory_format=torch.channels_last),
    CSR,
    torch.sparse_csr_tensor(CSR.crow_indices().int(), CSR.col_indices().int(), CSR.values(), (6, 5)),
    torch.zeros(6, 5).to_sparse_csr(),
    TABLE.to_sparse(),
    UNTIDY,
    UNTIDY.coalesce(),
]
LEFT_TO_TORCH = [
    TABLE[:, :0].clone(),
    TABLE.cfloat().add(1j).conj(),
    torch.nn.Parameter(TABLE.clone()),
    TABLE.clone().requires_grad_(),
    TABLE.to_sparse(1),
    TABLE.reshape(6, 5, 1).to_sparse(),
]


def load(data, rows, **options):
    (batch,) = DataLoader(data, batch_sampler=[rows], **options)
    return batch


def plain(tensor):
    """All about a batch, but the strides that mean nothing."""
    if tensor.layout is torch.strided:
        return *fingerprint(tensor)[:4], tensor.dtype, tensor.is_contiguous(), tensor.tolist()
    return *fingerprint(tensor)[:4], plain(tensor._indices()), plain(tensor._values())


@given(
    st.lists(st.integers(-6, 5), min_size=1, max_size=9), st.sampled_from([list, numpy.array, torch.tensor])
)
def test_the_batch_is_that_of_the_samples(rows, kind):
    for tensor in GATHERED + LEFT_TO_TORCH:
        data = TensorDataset(tensor, torch.arange(6))
        batch = load(Subset(data, kind(rows)), list(range(len(rows))))
        assert type(batch) is list
        assert list(map(plain, batch)) == list(map(plain, default_collate([data[row] for row in rows])))
        assert (gather_datasets.collated(data, rows) is None) == any(tensor is each for each in LEFT_TO_TORCH)


def test_a_worker_gives_the_same():
    data = TensorDataset(*(tensor for tensor in GATHERED if tensor.ndim < 4))
    assert list(map(plain, load(data, [4, 0], num_workers=1))) == list(map(plain, load(data, [4, 0])))


def test_unsorted_csr_rows_give_a_valid_batch():
    matrix = torch.sparse_csr_tensor([0, 3], [2, 0, 2], [1.0, 2, 3], (1, 3), check_invariants=False)
    (batch,) = load(TensorDataset(matrix), [0])
    assert (batch.indices().tolist(), batch.values().tolist()) == ([[0, 0], [0, 2]], [2, 4])


@pytest.mark.parametrize("rows", [[6], [0.5], [[0, 1], [2]]])
def test_torchs_errors_stay(rows):
    data = TensorDataset(TABLE)
    with pytest.raises(Exception) as expected:
        default_collate([data[row] for row in rows])
    with pytest.raises(expected.type) as raised:
        load(data, rows)
    assert str(raised.value) == str(expected.value)


def test_changes_between_batches_are_seen():
    data = TensorDataset(TABLE.clone())
    batches = iter(DataLoader(data, 2))
    next(batches)
    data.tensors[0].fill_(7)
    assert next(batches)[0].unique() == 7
    data.tensors = (torch.arange(6),)
    assert next(batches)[0].tolist() == [4, 5]


def test_what_the_program_has_replaced_is_called(monkeypatch):
    data = TensorDataset(torch.arange(3))
    with monkeypatch.context() as patch:
        patch.setitem(default_collate_fn_map, torch.Tensor, lambda batch, **_: len(batch))
        assert load(data, [0, 1]) == [2]
    with monkeypatch.context() as patch:
        patch.setattr(TensorDataset, "__getitem__", lambda self, row: -row)
        assert load(data, [0, 1]).tolist() == [0, -1]
    with monkeypatch.context() as patch:
        patch.setattr(Subset, "__getitems__", lambda self, rows: [9] * len(rows))
        assert load(Subset(data, [0, 1]), [0, 1]).tolist() == [9, 9]


@pytest.mark.parametrize("index", [[5, -6, 5], torch.tensor([1, 2]), slice(1, None, 2), TABLE[:, 0] > 1, []])
@pytest.mark.parametrize("matrix", [CSR, TABLE.to_sparse(), TABLE.to_sparse_csc()], ids=["csr", "coo", "csc"])
def test_a_sparse_tensor_takes_several_rows(matrix, index):
    batch, numbers = TensorDataset(matrix, torch.arange(6))[index]
    assert batch.layout is (torch.sparse_csr if matrix is CSR else torch.sparse_coo)
    assert torch.equal(batch.to_dense(), TABLE[index]) and torch.equal(numbers, torch.arange(6)[index])


@pytest.mark.parametrize(
    ("offsets", "columns", "cause"),
    [([0, 1, 1 << 40], [0, 1], "do not ascend"), ([0, 1], [0, 1], "2 offsets"), ([0, 1, 2], [0, 2], "width")],
)
def test_a_damaged_matrix_is_named(offsets, columns, cause):
    matrix = torch.sparse_csr_tensor(offsets, columns, [1.0, 2], (2, 2), check_invariants=False)
    with pytest.raises(TorchShareError, match=f"damaged.*{cause}"):
        load(TensorDataset(matrix), [0, 1])


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_a_mask_of_bytes_picks_the_same_rows_of_every_tensor():
    data = TensorDataset(torch.eye(4).to_sparse_csr(), torch.eye(4))
    sparse, dense = data[torch.tensor([1, 0, 1, 0], dtype=torch.uint8)]
    assert torch.equal(sparse.to_dense(), dense) and len(dense) == 2


def test_a_loader_marks_its_batches_only_while_a_profiler_runs(monkeypatch):
    loader = DataLoader(TensorDataset(torch.arange(4)), 2)
    with torch.profiler.profile() as profile:
        list(loader)
    assert sum("DataLoader" in event.name for event in profile.events()) == 3
    monkeypatch.setattr(torch.autograd.profiler, "record_function", None)
    assert [batch.tolist() for (batch,) in loader] == [[0, 1], [2, 3]]
