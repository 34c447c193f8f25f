"""DistributedDataParallel broadcasts sparse buffers from rank 0, as it does dense ones."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchshare import TorchShareError

from .ranks import started


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    with started(2, tmp_path_factory.mktemp("ddp")) as call:
        yield call


class Propagate(nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))
        self.matrix = matrix if isinstance(matrix, nn.Parameter) else nn.Buffer(matrix)

    def forward(self, x):
        return self.matrix.to_dense() @ x * self.gain


def matrix_of(rank, layout, same_entries):
    dense = torch.eye(4).roll(rank, 0) if same_entries or rank == 0 else torch.ones(4, 4)
    return dense.to_sparse(layout=layout, blocksize=(2, 2) if layout == torch.sparse_bsr else None)


def train(rank, layout, same_entries):
    model = Propagate(matrix_of(rank, layout, same_entries))
    wrapped, seen = DistributedDataParallel(model), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(2):
        optimizer.zero_grad()
        wrapped(torch.full((4,), rank + 1.0)).sum().backward()
        optimizer.step()
        seen.append(model.matrix.to_dense().trace().item())
        if rank == 0:
            model.matrix = model.matrix * 2
    return seen, model.gain.tolist(), model.matrix.layout


@pytest.mark.slow
@pytest.mark.parametrize("same_entries", [True, False])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_bsr], ids=str)
def test_rank_zeros_buffer_is_used_at_each_step(on_ranks, layout, same_entries):
    assert on_ranks(train, layout, same_entries) == [([4, 8], [1 - 1.5 - 3] * 4, layout)] * 2


def wrap(rank, make, ignored=()):
    model = Propagate(make(rank))
    model._ddp_params_and_buffers_to_ignore = ignored
    DistributedDataParallel(model)(torch.ones(4)).sum().backward()
    return model.matrix.to_dense().trace().item()


def parameter(rank):
    return nn.Parameter((torch.eye(4) * (rank + 1)).to_sparse())


def frozen(rank):
    return parameter(rank).requires_grad_(False)


def mismatched(rank):
    return torch.eye(4 + rank).to_sparse()


def test_a_sparse_parameter_must_be_frozen_or_ignored(on_ranks):
    for error in on_ranks(wrap, parameter):
        assert isinstance(error, TorchShareError) and "sparse Parameter 'matrix'" in str(error)
    assert on_ranks(wrap, parameter, ["matrix"]) == [4, 8]
    assert on_ranks(wrap, frozen) == [4, 4]


def test_buffers_of_different_sizes_are_named(on_ranks):
    for error in on_ranks(wrap, mismatched):
        assert isinstance(error, TorchShareError) and "'matrix' differs between the ranks" in str(error)
