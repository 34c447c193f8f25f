"""A storage that moves keeps its old memory exactly while an array or a DLPack export may point there."""

import gc
import io
import pickle
import threading
import weakref
from multiprocessing.reduction import ForkingPickler

import numpy
import pytest
import torch
from torch.utils.dlpack import to_dlpack

import torchshare
from tests.support import eventually, needs_heap, settled

pytestmark = needs_heap
MIB = 1 << 20


def send(obj):
    pickle.loads(ForkingPickler.dumps(obj))


SHARERS = pytest.mark.parametrize("share", [torch.Tensor.share_memory_, send])
EXPORTS = {
    "numpy": torch.Tensor.numpy,
    "asarray": numpy.asarray,
    "slice of an array": lambda tensor: tensor.numpy()[1:],
    "array of a view": lambda tensor: tensor[1:].numpy(),
    "from_dlpack": numpy.from_dlpack,
    "tensor from dlpack": torch.from_dlpack,
    "capsule": to_dlpack,
    "capsule of a view": lambda tensor: to_dlpack(tensor[1:]),
    "capsule of an alias": lambda tensor: to_dlpack(tensor.detach()),
}
FORMS = {
    "whole": lambda tensor: [tensor],
    "view": lambda tensor: [tensor.view(2, -1).T],
    "several views": lambda tensor: [tensor[:2], tensor[2:]],
    "state of a parameter": lambda tensor: [tensor.detach(), torch.nn.Parameter(tensor)],
    "sparse": lambda tensor: [torch.sparse_coo_tensor(torch.arange(4)[None], tensor, (4,))],
}


@pytest.fixture(autouse=True)
def quick_reviews():
    """A review looks at each object that the collector knows, and those of the imports are of no interest."""
    gc.freeze()
    yield
    gc.unfreeze()


@SHARERS
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("export", [None, *EXPORTS])
def test_a_borrowed_buffer_is_kept_only_for_an_export(share, form, export):
    source = numpy.ones(4)
    tensor, alive = torch.from_numpy(source), weakref.ref(source)
    exported = export and EXPORTS[export](tensor)
    users = FORMS[form](tensor)
    del source, tensor
    share(users[0])
    torchshare.trim()
    assert (alive() is not None) == (exported is not None)
    del exported
    torchshare.trim()
    assert alive() is None and users[0].is_shared()


@SHARERS
@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_of_torchs_own_memory_stays_readable(share, export):
    before, tensor = settled().kept_bytes, torch.full((MIB,), 5.0)
    exported = EXPORTS[export](tensor)
    share(tensor)
    tensor.add_(1)
    assert settled().kept_bytes == before + 4 * MIB
    churn = [torch.zeros(MIB) for _ in range(4)]
    values = exported if isinstance(exported, numpy.ndarray) else torch.from_dlpack(exported)
    assert (values == 5).all() and (tensor == 6).all() and churn


def test_a_list_of_all_objects_does_not_hide_an_array():
    source = numpy.ones(4)
    tensor, alive = torch.from_numpy(source), weakref.ref(source)
    array = tensor.numpy()
    everything = gc.get_objects()
    del source
    tensor.share_memory_()
    torchshare.trim()
    assert alive() is not None and array.tolist() == [1] * 4 and everything


def anonymous_bytes():
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))


def test_a_model_in_training_leaves_one_copy_unasked():
    model = torch.nn.Linear(4096, 8192)
    loss = model(torch.ones(4096)).sum()
    loss.backward()
    before = anonymous_bytes()
    send(model.state_dict())
    assert anonymous_bytes() < before - 100 * MIB and loss.grad_fn is not None


@pytest.mark.parametrize("loader", ["torch", "safetensors"])
@pytest.mark.parametrize("share", [torch.nn.Module.share_memory, lambda model: send(model.state_dict())])
def test_loaded_weights_leave_one_copy(loader, share, tmp_path):
    before, weights = settled().kept_bytes, torch.nn.Linear(64, 64).state_dict()
    if loader == "torch":
        torch.save(weights, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()))
    else:
        safetensors = pytest.importorskip("safetensors.torch")
        safetensors.save_file(weights, tmp_path / "weights")
        loaded = safetensors.load_file(tmp_path / "weights")
    model = torch.nn.Linear(64, 64, device="meta")
    model.load_state_dict(loaded, assign=True)
    del loaded
    share(model)
    assert settled().kept_bytes == before and torch.equal(model.weight, weights["weight"])
    with open("/proc/self/maps") as maps:
        assert str(tmp_path) not in maps.read()


def test_cycles_of_freeing_regrowing_and_sending_keep_no_block():
    before, tensor = settled().blocks, torch.ones(1000)
    for number in range(20):
        send(tensor)
        assert torchshare.stats().blocks == before + 1
        tensor.untyped_storage().resize_(0)
        tensor.untyped_storage().resize_(4000)
        tensor.fill_(number)


def test_an_array_of_a_block_survives_those_cycles():
    tensor = torch.ones(1000).share_memory_()
    array = tensor.numpy()
    for _ in range(3):
        tensor.untyped_storage().resize_(0).resize_(4000)
        send(tensor.fill_(2))
        torchshare.trim()
    churn = [torchshare.empty(1000).fill_(7) for _ in range(4)]
    assert (array == 1).all() and churn


@pytest.mark.parametrize("export", [False, True])
@pytest.mark.parametrize("view", [lambda weight: weight[0], lambda weight: weight.chunk(2)[0]])
def test_views_of_a_parameter_that_was_stepped(view, export):
    before, weight = settled().kept_bytes, torch.nn.Parameter(torch.ones(2, 512))
    with torch.no_grad():
        row = view(weight)
        capsule = export and to_dlpack(row)
        weight.add_(1)
    send(weight)
    assert settled().kept_bytes - before == (4096 if capsule else 0)


def test_an_array_that_another_thread_makes_during_the_move():
    for _ in range(5):
        tensor, arrays, go = torch.ones(16 * MIB), [], threading.Event()
        thread = threading.Thread(target=lambda t=tensor, a=arrays, g=go: g.wait() and a.append(t.numpy()))
        thread.start()
        go.set()  # The thread runs once the copy lets go of the GIL.
        tensor.share_memory_()
        thread.join()
        assert arrays[0].min() == 1


def test_an_alias_of_a_local_tensor_leaves_one_copy():
    before, tensor = settled().kept_bytes, torch.ones(1000)
    send(tensor.detach())
    assert settled().kept_bytes == before


def test_memory_returns_unasked_once_its_array_is_gone():
    tensor = torch.ones(32 * MIB)
    array = tensor.numpy()
    send(tensor)
    before = anonymous_bytes()
    del array
    eventually(lambda: send(torch.ones(1)) or anonymous_bytes() < before - 100 * MIB)
