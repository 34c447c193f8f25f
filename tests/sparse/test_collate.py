"""`default_collate` stacks sparse samples of every layout, whatever their number of entries."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from tests.support import TIMEOUT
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
