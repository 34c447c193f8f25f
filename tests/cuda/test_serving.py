"""`per_host`, `freeze`, `Latest` and `Queue` take CUDA values whole, with their hooks and attributes."""

import multiprocessing
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torchshare
from torchshare._commands.selftest.cuda.routes import CudaRoute

from .simulation import allocated, peer, with_cuda_tensors


def build(route=CudaRoute.IPC):
    warnings.simplefilter("error", torchshare.TorchShareWarning)
    model = nn.Linear(1, 1, bias=False).to("cuda:1")
    route(nn.init.ones_(model.weight))
    model.tied, model.view = model.weight, model.weight.detach()[0]
    model.sparse = torch.eye(2).to_sparse_csr().to("cuda:1")
    model.weight.note = torch.full((1,), 5, device="cuda:0")
    model.weight.register_hook(lambda gradient: gradient * 3)
    model.register_forward_hook(lambda _, __, output: output * 2)
    return model


def expect_whole(model, device="cuda:1", other_device="cuda:0"):
    weight = model.weight
    assert type(weight) is nn.Parameter and model.tied is weight
    assert [str(it.device) for it in (weight, model.sparse, weight.note)] == [device, device, other_device]
    assert (model.view.tolist(), model.sparse.values().tolist(), weight.note.tolist()) == ([1], [1, 1], [5])
    weight.grad = None
    model(torch.ones(1, device=device)).sum().backward()
    assert weight.grad.tolist() == [[6]]


def by_name(kept, name, route):
    kept.model = torchshare.per_host(lambda: build(route), name=name)
    expect_whole(kept.model)


@pytest.mark.parametrize("route", CudaRoute)
class TestPerHost:
    @pytest.mark.parametrize("named", [False, True])
    @with_cuda_tensors
    def test_in_a_process_that_is_alone(self, route, named):
        expect_whole(torchshare.per_host(lambda: build(route), name=f"cuda-{os.getpid()}" if named else None))

    @with_cuda_tensors
    def test_by_name_is_one_memory_that_outlives_its_builder(self, route):
        name = f"cuda-{os.getpid()}"
        with peer() as builder, peer() as second, peer() as third:
            builder.call(by_name, name, route)
            second.call(by_name, name, None)
            builder.kill()
            third.call(by_name, name, None)
            third.call(lambda kept: kept.model.view.add_(1).tolist())
            assert second.call(lambda kept: kept.model.weight.tolist()) == [[2]]

    @with_cuda_tensors
    def test_in_a_group_is_one_memory_that_outlives_its_builder(self, route, tmp_path):
        def join(kept, rank):
            torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
            kept.model = torchshare.per_host(lambda: build(route))
            expect_whole(kept.model)

        with peer() as builder, peer() as second, ThreadPoolExecutor() as threads:
            list(threads.map(lambda it, rank: it.call(join, rank), [builder, second], range(2)))
            builder.call(lambda kept: kept.model.view.add_(1).tolist())
            builder.kill()
            assert second.call(lambda kept: kept.model.weight.tolist()) == [[2]]


@pytest.mark.parametrize("route", CudaRoute)
@with_cuda_tensors
def test_frozen_data_is_whole_here_and_on_the_same_gpus_elsewhere(route):
    with peer(CUDA_VISIBLE_DEVICES="1,0") as other:
        sequence, mapping = torchshare.freeze([build(route)]), torchshare.freeze({"it": build(route)})
        expect_whole(sequence[0])
        expect_whole(mapping["it"])
        other.call(lambda _, it: expect_whole(it[0], "cuda:0", "cuda:1"), sequence)


@pytest.mark.parametrize("route", CudaRoute)
@with_cuda_tensors
def test_a_version_of_latest_is_a_copy_on_the_cpu_that_a_reader_gets_without_cuda(route):
    def read(_, latest):
        expect_whole(latest.get(), "cpu", "cpu")
        return latest.version, torch.cuda.is_initialized()

    with peer() as reader:
        model = build(route)
        latest = torchshare.Latest(None)
        latest.publish(model)
        model.view.add_(1)
        assert reader.call(read, latest) == (1, False) and model.weight.is_cuda


@with_cuda_tensors
def test_latest_takes_a_tensor_that_was_received():
    with peer() as sender:
        latest = torchshare.Latest(sender.call(lambda _: torch.ones(2, device="cuda:0")))
    assert latest.get().tolist() == [1, 1]


QUEUES = {
    "torchshare": torchshare.Queue,
    "Queue": multiprocessing.Queue,
    "SimpleQueue": multiprocessing.SimpleQueue,
    "torch": torch.multiprocessing.Queue,
}


@pytest.mark.parametrize("kind", QUEUES)
@pytest.mark.parametrize("route", CudaRoute)
@with_cuda_tensors
def test_a_queue_carries_a_model_whole_and_its_memory_comes_back(route, kind):
    queue = QUEUES.setdefault("inherited", QUEUES[kind]())
    with peer() as receiver:
        queue.put(build(route))
        receiver.call(receive_from_inherited_queue)
        assert allocated() == 0


def receive_from_inherited_queue(_):
    expect_whole(QUEUES["inherited"].get())
    allocated()  # This collects the model, which is in a cycle.
