"""GPU memory has one name in all processes, and DDP's ranks stop sharing it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from torchshare._commands.selftest.cuda.routes import CudaRoute
from torchshare._cuda import replicas

from .simulation import allocated, peer, with_cuda_tensors


def name(_, tensor):
    return replicas.name_of(tensor.untyped_storage())


@pytest.mark.parametrize("route", CudaRoute)
@with_cuda_tensors
def test_a_process_that_leaves_shared_memory_keeps_its_values_and_can_get_it_again(route):
    def leave(kept):
        replicas.make_private(kept.first.untyped_storage())
        return kept.first.add_(1).tolist(), name(kept, kept.first)

    with peer() as receiver:
        assert name(None, torch.ones(2, device="cuda:0")) is None
        first, second = (route(torch.ones(2, device="cuda:0")) for _ in range(2))
        receiver.keep(first=first, second=second)
        assert receiver.call(name, first) == name(None, first) != receiver.call(name, second)
        assert receiver.call(leave) == ([2, 2], None)
        assert first.tolist() == receiver.call(lambda _, it: it.tolist(), first) == [1, 1]
        receiver.call(lambda kept: vars(kept).clear())
        del first, second
        assert allocated() == 0


@pytest.mark.parametrize("route", CudaRoute)
@with_cuda_tensors
def test_ddp_applies_a_step_once_to_a_model_that_its_ranks_share(route, tmp_path):
    def step(_, rank, model):
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        wrapped = nn.parallel.DistributedDataParallel(model)
        wrapped(torch.ones(1, device="cuda:0")).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        torch.distributed.barrier()
        return model.weight.tolist()

    with peer() as first, peer() as second, ThreadPoolExecutor() as threads:
        model = nn.Linear(1, 1, bias=False).to("cuda:0")
        route(nn.init.zeros_(model.weight))
        weights = list(threads.map(lambda it, rank: it.call(step, rank, model), [first, second], range(2)))
        assert [*weights, model.weight.tolist()] == [[[-1]]] * 3
