"""DistributedDataParallel broadcasts sparse buffers from rank 0, as it does dense ones."""

import copy
import datetime
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.support import TIMEOUT, Peer
from torchshare import TorchShareError, TorchShareWarning


def join(rank, path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", f"file://{path}", timeout, world_size=2, rank=rank)


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """Calls `function(rank, *args)` on two ranks at once, and gives a future for each."""
    with Peer("forkserver") as first, Peer("forkserver") as second, ThreadPoolExecutor(2) as threads:

        def call(function, *args):
            futures = [
                threads.submit(p.call, function, rank, *args) for rank, p in enumerate([first, second])
            ]
            return [future.exception() or future.result() for future in futures]

        assert call(join, tmp_path_factory.mktemp("ddp") / "store") == [None, None]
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


def warnings_of(rank, models):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        DistributedDataParallel(models[rank])
    return [str(warning.message) for warning in caught if warning.category is TorchShareWarning]


def warnings_after_an_earlier_model(rank, model):
    alone = [dist.new_group([each]) for each in range(2)][rank]
    DistributedDataParallel(model, process_group=alone)
    return warnings_of(rank, [model, copy.deepcopy(model)])


def test_a_model_that_a_rank_wrapped_earlier_causes_no_warning(on_ranks):
    assert on_ranks(warnings_after_an_earlier_model, nn.Linear(2, 2).share_memory()) == [[], []]


def test_ranks_that_train_the_same_memory_are_warned_once_and_no_others(on_ranks):
    def models(share):
        pair = [nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).share_memory() for _ in range(2)]
        if share:
            pair[1][1] = pair[0][1]
        return pair

    frozen, ignored = models(share=True), models(share=True)
    frozen[0][1].requires_grad_(False)
    for model in ignored:
        model._ddp_params_and_buffers_to_ignore = ["1.weight", "1.bias"]
    for harmless in models(share=False), frozen, ignored:
        assert on_ranks(warnings_of, harmless) == [[], []]
    for (text,) in on_ranks(warnings_of, models(share=True)):
        assert "'1.weight' and 1 more" in text and "copy.deepcopy(model)" in text
    assert on_ranks(warnings_of, models(share=True)) == [[], []]
