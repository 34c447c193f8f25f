"""CUDA tensors in messages. The selftest's checks, which test_selftest.py runs, are not repeated here."""

import multiprocessing
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from torchshare import TorchShareError, cuda
from torchshare._commands.selftest.cuda import raw
from torchshare._cuda import allocations

from .simulation import forget, held, in_child, peer, trace, with_cuda_tensors


def ones(size=2, device="cuda:0"):
    return torch.ones(size, device=device)


def dumps(obj):
    return bytes(ForkingPickler.dumps(obj))


@with_cuda_tensors
def test_a_model_costs_one_ticket_and_one_wait():
    with peer() as receiver:
        model = cuda.share(torch.nn.ParameterList(ones() * number for number in range(500)))
        forget()
        message = dumps(model)
        assert (len(allocations._unread), trace().count("cuCtxSynchronize")) == (1, 1)
        del model
        sums = receiver.call(lambda _: [parameter.sum().item() for parameter in pickle.loads(message)])
        assert sums == [2 * number for number in range(500)]
        assert allocations._unread == {} and receiver.call(trace_count, "cuMemMap") == 1


def trace_count(_, call):
    return trace().count(call)


class FilledWhilePickled:
    def __reduce__(self):
        tensor = cuda.empty(4, dtype=torch.uint8).zero_()
        raw.fill_later(0, tensor.data_ptr(), 7, 4)
        return torch.Tensor.tolist, (tensor,)


@with_cuda_tensors
def test_a_tensor_made_during_the_send_is_waited_for():
    assert pickle.loads(dumps([cuda.empty(1), FilledWhilePickled()]))[1] == [7] * 4


@with_cuda_tensors
def test_a_tensor_goes_round_and_comes_back_as_the_same_storage():
    with peer() as other:
        tensor = cuda.empty(4).fill_(1)
        back = other.call(lambda _, tensor: tensor[2:].add_(1), tensor)
        assert back.untyped_storage() is tensor.untyped_storage() and tensor.tolist() == [1, 1, 2, 2]


@with_cuda_tensors
def test_a_queue_carries_a_tensor_that_its_sender_has_dropped():
    context = multiprocessing.get_context("fork")
    queue, done = context.Queue(), context.Event()

    def produce():
        queue.put(cuda.empty(2).fill_(3))
        done.wait(60)

    producer = context.Process(target=produce)
    producer.start()
    tensor = queue.get(timeout=60)
    done.set()
    producer.join(60)
    assert producer.exitcode == 0 and tensor.tolist() == [3, 3]
    del tensor
    assert held() == {}


@with_cuda_tensors
def test_a_failed_send_releases_its_allocation():
    with pytest.raises(TypeError, match="lock"):
        dumps([cuda.empty(2), threading.Lock()])
    assert held() == {}


@with_cuda_tensors
def test_a_forked_child_cannot_send_what_it_inherited():
    tensor = ones()

    def child():
        with pytest.raises(TorchShareError, match="Cannot send a CUDA tensor: this process was forked"):
            dumps(tensor)

    in_child(child)


@with_cuda_tensors
def test_an_empty_storage_keeps_its_gpu():
    with peer(CUDA_VISIBLE_DEVICES="1,0") as receiver:
        assert receiver.call(lambda _, tensor: (tensor.device.index, tensor.shape), ones((0, 3))) == (
            1,
            (0, 3),
        )
