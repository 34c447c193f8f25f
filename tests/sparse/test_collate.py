"""`default_collate` stacks sparse samples of every layout, whatever their number of entries."""

import re

import numpy
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from tests.support import TIMEOUT, needs_heap
from torchshare import TorchShareError

LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]


def matrix(seed, *dense):
    generator = torch.Generator().manual_seed(seed)
    mask = torch.rand(4, 6, *[1] * len(dense), generator=generator) < seed % 4 / 4  # every fourth is empty
    return torch.randn(4, 6, *dense, generator=generator) * mask


def to(layout, tensor):
    blocks = (2, 3) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    return tensor.to_sparse(layout=layout, blocksize=blocks, dense_dim=tensor.dim() - 2)


def assert_stacks(batch, dense):
    assert batch.layout == torch.sparse_coo and torch.equal(batch.to_dense(), torch.stack(dense))
    # This checks the indices against the flag.
    parts = batch._indices(), batch._values(), batch.shape
    torch.sparse_coo_tensor(*parts, is_coalesced=batch.is_coalesced(), check_invariants=True)


@given(
    st.lists(st.tuples(st.sampled_from(LAYOUTS), st.integers(0, 99)), min_size=1, max_size=5),
    st.sampled_from([(), (2,)]),
    st.booleans(),
)
def test_any_samples_stack(samples, hybrid, mixed):
    dense = [matrix(seed, *hybrid) for _, seed in samples]
    layouts = [layout if mixed else samples[0][0] for layout, _ in samples]
    assert_stacks(default_collate(list(map(to, layouts, dense))), dense)


def test_duplicates_are_kept():
    sample = torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 4.0], (2,))
    batch = default_collate([sample, sample])
    assert batch._nnz() == 6
    assert_stacks(batch, [sample.to_dense()] * 2)


def test_batched_and_int32_samples():
    dense = torch.stack([torch.eye(3), torch.eye(3).roll(1, 0)])
    csr = dense.to_sparse_csr()
    narrow = torch.sparse_csr_tensor(
        csr.crow_indices().int(), csr.col_indices().int(), csr.values(), csr.shape
    )
    assert_stacks(default_collate([csr, narrow]), [dense, dense])


def test_a_sample_too_large_to_be_dense():
    sample = torch.sparse_coo_tensor([[5], [1 << 29]], [1.0], (1 << 30, 1 << 30))
    assert default_collate([sample, sample])._indices().tolist() == [[0, 1], [5, 5], [1 << 29, 1 << 29]]


@pytest.mark.parametrize(
    ("second", "text"), [(torch.eye(3).to_sparse(), "equal size"), (torch.eye(2), "is not sparse")]
)
def test_samples_that_do_not_match_are_named(second, text):
    with pytest.raises(TorchShareError, match=text):
        default_collate([torch.eye(2).to_sparse(), second])


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        info = get_worker_info()
        return iter(self.samples[info.id :: info.num_workers] if info else self.samples)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [list, Stream])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_loader(layout, wrap, workers):
    samples = [{"x": to(layout, matrix(seed)), "seed": seed} for seed in range(10)]
    seen = []
    for batch in DataLoader(wrap(samples), 3, num_workers=workers, timeout=workers and TIMEOUT):
        seen += batch["seed"].tolist()
        assert_stacks(batch["x"], [matrix(seed) for seed in batch["seed"].tolist()])
    assert sorted(seen) == list(range(10))


@pytest.mark.slow
def test_workers_that_are_not_forked():
    samples = [to(torch.sparse_csr, matrix(seed)) for seed in range(4)]
    (batch,) = DataLoader(samples, 4, num_workers=1, multiprocessing_context="forkserver", timeout=TIMEOUT)
    assert_stacks(batch, [matrix(seed) for seed in range(4)])


def test_a_worker_names_the_sizes_of_samples_that_differ():
    pairs = [(3, 4), (1, 4)], [(1, 4), (3, 4)], [(2, 3), (3, 2)], [(2,), (0,)]
    samples = [{"image": torch.zeros(shape)} for shapes in pairs for shape in shapes]
    batches = iter(DataLoader(samples, batch_size=2, num_workers=1, multiprocessing_context="fork"))
    for shapes in pairs:
        sizes = ".*".join(re.escape(str(list(shape))) for shape in shapes)
        with pytest.raises(RuntimeError, match=f"equal size, but got {sizes}"):
            next(batches)
    assert list(batches) == []


def stack_without_new_shared(samples):
    torch.UntypedStorage._new_shared = None  # It would clear the memory first. Only this worker is changed.
    batch = default_collate(samples)
    return batch, batch.is_shared()


@needs_heap
def test_a_worker_stacks_straight_into_the_heap():
    samples = [matrix(seed).T.half() for seed in range(3)]
    ((batch, was_shared),) = DataLoader(samples, 3, num_workers=1, collate_fn=stack_without_new_shared)
    assert was_shared and batch.is_contiguous() and torch.equal(batch, torch.stack(samples))


@pytest.mark.parametrize(
    "form", ["csr_matrix", "csr_array", "csc_matrix", "coo_array", "lil_matrix", "dok_matrix"]
)
@pytest.mark.parametrize("rows", [slice(1, 2), slice(None)], ids=["row", "matrix"])
def test_scipy_samples(form, rows):
    dense = [matrix(seed)[rows] for seed in range(4)]
    batch = default_collate([getattr(scipy.sparse, form)(sample.numpy()) for sample in dense])
    assert_stacks(batch, [sample.squeeze(0) for sample in dense])


def test_rows_of_an_untidy_scipy_array():
    table = scipy.sparse.csr_array(([1.0, 2, 4], [2, 0, 2], [0, 3, 3]))
    assert_stacks(default_collate([table[0], table[1]]), list(torch.tensor(table.toarray())))
    assert_stacks(default_collate([table]), [torch.tensor(table.toarray())])
    assert table.indices.tolist() == [2, 0, 2]


@pytest.mark.parametrize("second", [scipy.sparse.csr_matrix((2, 3)), numpy.ones((1, 3))])
def test_scipy_samples_that_do_not_match_are_named(second):
    with pytest.raises(TorchShareError, match=r"shape \(1, 3\), but sample 1"):
        default_collate([scipy.sparse.csr_matrix((1, 3)), second])


def test_the_programs_own_way_with_scipy_comes_first(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, scipy.sparse.spmatrix, lambda batch, **_: "own")
    assert default_collate([scipy.sparse.csr_matrix((1, 3))]) == "own"
