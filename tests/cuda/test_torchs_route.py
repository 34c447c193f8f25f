"""Memory from torch's allocator crosses by torch's own functions, and only gains what torch lacks."""

import ctypes
import io
import os
import pickle
import threading
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.multiprocessing import reductions

import torchshare
from torchshare import TorchShareError, TorchShareWarning, cuda
from torchshare._commands.selftest.cuda.harness import Peer
from torchshare._commands.selftest.cuda.routes import CudaRoute
from torchshare._cuda import allocations
from torchshare._reducers import cuda as reducers

from .simulation import allocated, in_child, peer, trace, with_cuda_tensors


def ones(size=2, device="cuda:0"):
    return torch.ones(size, device=device)


def csr():
    return torch.eye(2).to_sparse_csr().to("cuda:0")


def dumps(obj):
    return bytes(ForkingPickler.dumps(obj))


@with_cuda_tensors
def test_the_sender_keeps_the_memory_until_the_receiver_drops_it():
    with peer() as receiver:
        tensor = ones()
        receiver.keep(first=tensor)
        receiver.keep(second=tensor)
        del tensor
        assert allocated() > 0
        receiver.call(lambda kept: vars(kept).clear())
        assert allocated() == 0 and "cuMemCreate" not in trace()


@with_cuda_tensors
def test_a_failed_send_keeps_no_memory():
    for send in dumps, torch.multiprocessing.Pipe()[0].send:
        with pytest.raises(TypeError, match="lock"):
            send([ones(), ones().untyped_storage(), csr(), threading.Lock()])
        assert allocated() == 0


@with_cuda_tensors
def test_a_refused_arrival_keeps_no_memory():
    ones()
    with Peer("fork") as child, pytest.raises(TorchShareError, match="forked after CUDA"):
        child.keep(tensor=ones())
    assert allocated() == 0


@with_cuda_tensors
def test_a_dropped_tensor_comes_back_and_is_freed_when_it_goes():
    reader, writer = torch.multiprocessing.Pipe()
    writer.send(ones())
    tensor = reader.recv()
    assert allocated() > 0 and tensor.tolist() == [1, 1]
    with pytest.raises(TorchShareError, match=r"clone\(\)"):
        writer.send(tensor)
    del tensor
    assert allocated() == 0


@with_cuda_tensors
def test_a_receiver_waits_for_the_senders_stream_also_if_it_has_the_storage_open():
    def count_waits(kept):
        wait, kept.waits = torch.cuda.Event.wait, []
        torch.cuda.Event.wait = lambda *both: kept.waits.append(wait(*both))

    with peer() as receiver:
        tensor = ones()
        receiver.keep(first=tensor)
        receiver.call(count_waits)
        assert receiver.call(lambda kept, _: len(kept.waits), tensor) == 1


def describe(_, tensor):
    view = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device
    state = tensor.requires_grad, tensor.is_conj(), tensor.is_neg(), tensor.grad_dtype, dict(vars(tensor))
    return type(tensor), view, state, tensor.cpu().tolist()


def with_grad_dtype():
    tensor = ones().requires_grad_()
    tensor.grad_dtype = torch.float64
    return tensor


def in_inference_mode():
    with torch.inference_mode():
        return ones()


DENSE = {  # and whether it is no more than a view of a storage
    "a view": (lambda: torch.arange(24).view(4, 6).to("cuda:1")[1:, ::2].t(), True),
    "a scalar": (lambda: torch.tensor(1.5, dtype=torch.bfloat16, device="cuda:0"), True),
    "a leaf": (lambda: ones().requires_grad_(), True),
    "a Parameter": (lambda: nn.Parameter(ones()), True),
    "a frozen Parameter": (lambda: nn.Parameter(ones(), requires_grad=False), True),
    "an inference tensor": (in_inference_mode, True),
    "an empty view": (lambda: ones(4)[2:2], True),
    "a conjugate": (lambda: torch.tensor([1j]).to("cuda:0").conj(), False),
    "a negated view": (lambda: torch.tensor([1j]).to("cuda:0").conj().imag, False),
    "a grad_dtype": (with_grad_dtype, False),
}


@pytest.mark.parametrize("route", CudaRoute)
@with_cuda_tensors
def test_dense_tensors_arrive_as_they_were(route):
    with peer() as receiver:
        for name, (make, is_plain) in DENSE.items():
            tensor = route(make())
            assert receiver.call(describe, tensor) == describe(None, tensor), name
            assert reducers._is_plain(tensor) == is_plain, name


@with_cuda_tensors
def test_a_parameter_that_arrives_in_inference_mode_can_be_trained():
    reader, writer = torch.multiprocessing.Pipe()
    writer.send(nn.Parameter(ones()))
    with torch.inference_mode():
        parameter = reader.recv()
    (parameter * parameter).sum().backward()
    assert parameter.grad.tolist() == [2, 2]


@with_cuda_tensors
def test_a_received_tensor_is_refused_by_a_send_and_by_check():
    with peer() as sender:
        tensor = sender.call(lambda _: ones())
        for obj in tensor, tensor[1:], tensor.untyped_storage():
            with pytest.raises(TorchShareError, match=r"clone\(\).*torchshare\.cuda\.share"):
                dumps(obj)
            assert "['it'] cannot cross: Attempted to send" in str(torchshare.check({"it": obj}))
        assert torchshare.check([tensor.clone(), cuda.empty(1)]).ok
        assert allocated() == 0 and allocations._unread == {}


@with_cuda_tensors
def test_the_senders_end_is_named_as_a_likely_cause():
    with peer() as sender:
        message = sender.call(lambda _: dumps(ones().untyped_storage()))
    with pytest.raises(TorchShareError, match=r"sender has ended.*invalid resource handle"):
        pickle.loads(message)


@with_cuda_tensors
def test_a_receiver_that_does_not_see_the_uuid_uses_the_ordinal():
    def rename_gpus(_):
        torch.cuda.init()
        torch.cuda.get_device_properties = lambda index: type("Properties", (), {"uuid": f"other-{index}"})

    with peer() as receiver:
        receiver.call(rename_gpus)
        arrived = receiver.call(lambda _, it: (it.device.index, it.tolist()), ones(device="cuda:1"))
        assert arrived == (1, [1, 1])


PLAIN = {
    "a view": lambda: ones(4)[1::2],
    "a leaf": lambda: ones().requires_grad_(),
    "a state dict": lambda: nn.Linear(2, 2).to("cuda:0").state_dict(keep_vars=True),
    "COO": lambda: torch.eye(2).to_sparse().to("cuda:0"),
    "CSR": csr,
}


@pytest.mark.parametrize("kind", PLAIN)
@with_cuda_tensors
def test_a_bare_pickler_gives_the_bytes_that_stock_torch_gives(kind):
    obj = PLAIN[kind]()
    # Each export has a counter of its own, so both picklers are given the same export.
    export, exports = torch.UntypedStorage._share_cuda_, {}
    torch.UntypedStorage._share_cuda_ = lambda it: exports.setdefault(it._cdata, export(it))
    ours, file = dumps(obj), io.BytesIO()
    ForkingPickler(file).dump(obj)
    torchshare.uninstall()
    assert ours == file.getvalue() == dumps(obj) and b"rebuild_cuda_tensor" in ours


@with_cuda_tensors
def test_a_bare_pickler_leaves_out_attributes_and_hooks_and_a_channel_keeps_them():
    with peer() as receiver:
        weight = nn.Parameter(ones())
        weight.weight_loader = abs
        weight.register_hook(abs)
        with pytest.warns(TorchShareWarning, match="'weight_loader' and the hook abs, is left out") as caught:
            message = dumps(weight)
        assert len(caught) == 1 and b"torchshare" not in message
        assert receiver.call(lambda _: type(pickle.loads(message))) is nn.Parameter
        assert receiver.call(lambda _, it: (it.weight_loader, len(it._backward_hooks)), weight) == (abs, 1)


@with_cuda_tensors
def test_a_bare_pickler_keeps_what_torch_would_lose():
    def describe(_, message):
        conjugate, sparse, native = pickle.loads(message)
        return conjugate.is_conj(), type(sparse), sparse.requires_grad, native.tolist()

    with peer() as receiver:
        conjugate = torch.tensor([1j]).to("cuda:0").conj()
        sparse = nn.Parameter(torch.eye(2).to_sparse().to("cuda:0"))
        message = dumps([conjugate, sparse, cuda.empty(1).fill_(3)])
        assert receiver.call(describe, message) == (True, nn.Parameter, True, [3])


def rebuild_by_name(*arguments):
    tensor = reductions.rebuild_cuda_tensor(
        *arguments[:6], int(arguments[6].removeprefix("gpu")), *arguments[7:]
    )
    os.environ["REBUILT_BY_NAME"] = "yes"
    return tensor


@pytest.mark.parametrize("registered", [False, True])
@with_cuda_tensors
def test_a_patched_reduce_tensor_is_used(registered):
    """As inference servers do, the patch puts a name of its own in the place of the ordinal."""
    stock = reductions.reduce_tensor

    def reduce_by_name(tensor):
        _, arguments = stock(tensor)
        return rebuild_by_name, (*arguments[:6], f"gpu{arguments[6]}", *arguments[7:])

    with peer() as receiver:
        reductions.reduce_tensor = reduce_by_name
        if registered:
            reductions.init_reductions()
        arrived = receiver.call(lambda _, it: (it.tolist(), os.environ["REBUILT_BY_NAME"]), ones())
        assert arrived == ([1, 1], "yes") and b"rebuild_by_name" in dumps(ones())


def with_attribute(value):
    tensor = torch.zeros(1)
    tensor.label, tensor.on_gpu = "kept", value
    return tensor


def memory_of_another_library():
    address = ctypes.c_void_p()
    assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(address), ctypes.c_size_t(8)) == 0
    interface = {"shape": (2,), "typestr": "<f4", "data": (address.value, False), "version": 2}
    return SimpleNamespace(__cuda_array_interface__=interface)


class TestAnAttributeOfAnotherTensor:
    """Stock torch drops attributes, so one that cannot go must not cost the message."""

    def expect_left_out(self, tensor, reason):
        with pytest.warns(TorchShareWarning, match=f"'on_gpu'.*left out.*{reason}"):
            assert vars(pickle.loads(dumps(tensor))) == {"label": "kept"}

    @pytest.mark.parametrize("route", CudaRoute)
    @with_cuda_tensors
    def test_arrives_where_it_can(self, route):
        with peer() as receiver:
            value = route(ones())
            receiver.call(lambda _, it: it.on_gpu.add_(1).tolist(), with_attribute(value))
            assert value.tolist() == [2, 2]

    @with_cuda_tensors
    def test_is_left_out_if_it_was_received(self):
        with peer() as sender:
            tensor = with_attribute([sender.call(lambda _: ones())])
            self.expect_left_out(tensor, "received from another process")
            assert "on_gpu[0] would be dropped" in str(torchshare.check(tensor))

    @with_cuda_tensors
    def test_is_left_out_if_torch_cannot_export_it(self):
        value = torch.as_tensor(memory_of_another_library())
        self.expect_left_out(with_attribute({"deep": value}), "invalid device pointer")

    @with_cuda_tensors
    def test_is_left_out_by_a_forked_sender(self):
        in_child(self.expect_left_out, with_attribute(ones()), "forked after CUDA")

    @pytest.mark.parametrize("route", CudaRoute)
    @with_cuda_tensors
    def test_is_left_out_by_a_forked_receiver(self, route):
        def receive():
            with pytest.warns(TorchShareWarning, match="'on_gpu'.*left out.*forked after CUDA"):
                assert vars(reader.recv()) == {"label": "kept"}

        reader, writer = torch.multiprocessing.Pipe()
        writer.send(with_attribute(route(ones())))
        in_child(receive)
        assert allocated() == 0 and allocations._unread == {}
