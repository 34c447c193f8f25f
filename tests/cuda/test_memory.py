"""torchshare.cuda.empty and torchshare.cuda.share."""

from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.multiprocessing import reductions

import torchshare
from tests.support import programs_in
from torchshare import TorchShareError, cuda
from torchshare._commands.selftest.cuda import raw
from torchshare._compat import storages
from torchshare._cuda import allocations
from torchshare._cuda import move as _move

from .simulation import OUT_OF_MEMORY, UNKNOWN, driver, forget, held, trace, with_cuda_tensors

pytestmark = pytest.mark.filterwarnings("error::torchshare.TorchShareWarning")


def allocation_of(tensor):
    return allocations.containing(tensor.data_ptr())


def ramp(size, device="cuda:0"):
    return torch.arange(float(size)).to(device)


@pytest.mark.parametrize(
    ("size", "dtype"),
    [((2, 3), None), (((5,),), torch.int8), (((),), torch.complex128), ((4, 0), torch.bool)],
)
@with_cuda_tensors
def test_empty_is_like_torch_empty(size, dtype):
    tensor, like = cuda.empty(*size, dtype=dtype, device="cuda:1"), torch.empty(*size, dtype=dtype)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == (like.shape, like.stride(), like.dtype)
    assert (tensor.device, tensor.untyped_storage().nbytes()) == (torch.device("cuda:1"), like.nbytes)
    assert tensor.fill_(1).tolist() == like.fill_(1).tolist()
    assert like.numel() == 0 or allocation_of(tensor).device == 1
    del tensor
    assert held() == {}


@with_cuda_tensors
def test_empty_refuses_bad_arguments():
    with pytest.raises(TorchShareError, match=r"not a CUDA device.*torchshare\.empty"):
        cuda.empty(1, device="cpu")
    with pytest.raises(TorchShareError, match="no cuda:2"):
        cuda.empty(1, device=2)
    with pytest.raises(RuntimeError, match="negative"):
        cuda.empty(-1)
    with pytest.raises(TorchShareError, match=r"1,099,511,627,776 bytes on cuda:0.*OUT_OF_MEMORY"):
        cuda.empty(1 << 40, dtype=torch.uint8)
    assert held() == {}


@with_cuda_tensors
def test_small_tensors_fill_an_allocation_and_never_overlap():
    tensors = [cuda.empty(1000).fill_(number) for number in range(600)]
    assert held()["mappings"] == 2
    assert all(tensor.data_ptr() % 512 == 0 for tensor in tensors)
    assert all(set(tensor.tolist()) == {number} for number, tensor in enumerate(tensors))
    dropped = tensors.pop().data_ptr()
    assert cuda.empty(1000).data_ptr() != dropped
    del tensors
    assert held() == {}


@with_cuda_tensors
def test_torchs_cache_is_emptied_when_memory_runs_out():
    cuda.empty(1)
    forget()
    cuda.empty(1)
    position = trace().index("cuMemCreate")
    ramp(2)
    assert torch.cuda.memory_reserved() > 0
    driver().simulatorFail(position, OUT_OF_MEMORY)
    assert cuda.empty(1).fill_(2).item() == 2
    assert torch.cuda.memory_reserved() == 0


@with_cuda_tensors
def test_an_allocation_that_finds_no_room_waits_for_the_releases():
    first = cuda.empty(3 << 30, dtype=torch.uint8)  # the simulated GPU has 4 GiB
    raw.fill_later(0, first.data_ptr(), 7, 4)
    del first
    assert cuda.empty(3 << 30, dtype=torch.uint8).numel() == 3 << 30


@with_cuda_tensors
def test_dropping_a_tensor_does_not_wait_for_the_device():
    tensor = cuda.empty(4)
    with raw.busy(0):
        del tensor
        assert driver().simulatorMappings() == 1
    assert held() == {}


@with_cuda_tensors
def test_a_model_moves_to_one_allocation_with_its_ties():
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(50)), nn.BatchNorm1d(3)).to("cuda:0")
    model[1].weight = model[0].weight
    model[2].bias = nn.Parameter(model[0].weight.detach()[1])
    model.table = {"plain": [ramp(2)], "cpu": torch.ones(1), "cycle": model}
    before = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    weight = model[0].weight

    assert cuda.share(model) is model

    assert {name: tensor.tolist() for name, tensor in model.state_dict().items()} == before
    assert all(allocation_of(tensor) for tensor in [*model.state_dict().values(), *model.table["plain"]])
    assert held()["mappings"] == 1 and model[0].weight is weight and weight.requires_grad
    weight.detach().fill_(5)
    assert model[2].bias.tolist() == [5, 5, 5]
    address = weight.data_ptr()
    assert cuda.share(model)[0].weight.data_ptr() == address


@with_cuda_tensors
def test_attributes_and_an_optimizers_state_move_too():
    model = torch.nn.Linear(2, 2).to("cuda:0")
    model.mask, model.weight.tag, momentum = (torch.ones(2, device="cuda:0") for _ in range(3))
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.weight]["momentum_buffer"] = momentum
    torchshare.share(model), cuda.share([optimizer])
    assert all(allocations.contains(each.data_ptr()) for each in (model.mask, model.weight.tag, momentum))


@with_cuda_tensors
def test_hogwild_refuses_to_fork_a_job_that_reaches_a_gpu():
    with pytest.raises(ValueError, match=r"GPU that holds args\[0\]"):
        torchshare.hogwild(print, torch.ones(1), args=(torch.ones(1, device="cuda:0"),), start_method="fork")


@with_cuda_tensors
def test_each_device_gets_its_own_allocation():
    with torch.inference_mode():
        frozen = ramp(2)
    tensors = [ramp(4)[2:], ramp(2, "cuda:1"), frozen]
    cuda.share(iter(tensors))
    assert [(allocation_of(it).device, it.tolist()) for it in tensors] == [
        (0, [2, 3]),
        (1, [0, 1]),
        (0, [0, 1]),
    ]


@with_cuda_tensors
def test_a_graph_built_before_the_move_stays_valid():
    weight = nn.Parameter(ramp(3))
    square = weight * weight
    cuda.share(weight)
    assert square.grad_fn._saved_self.tolist() == [0, 1, 2]  # raises if the tensor counts as modified


@with_cuda_tensors
def test_a_view_that_was_not_passed_follows():
    base = ramp(4)
    view = base[2:]
    cuda.share(base).fill_(9)
    assert view.tolist() == [9, 9]


@with_cuda_tensors
def test_on_a_torch_that_cannot_move_a_storage_share_raises():
    storages.swap = None
    with pytest.raises(TorchShareError, match="cannot move a storage in place"):
        cuda.share(ramp(2))


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
@with_cuda_tensors
def test_sparse_layouts_move_whole(layout):
    blocks = {"blocksize": (2, 2)} if layout.startswith("b") else {}
    dense = torch.eye(4)
    tensor = nn.Parameter(dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks).to("cuda:0"))
    parts = _move._storages_of(cuda.share(tensor))
    assert len(parts) == (2 if layout == "coo" else 3) and all(map(allocation_of, parts))
    assert torch.equal(tensor.detach().cpu().to_dense(), dense)


@with_cuda_tensors
def test_a_move_waits_for_pending_work():
    other = cuda.empty(4, dtype=torch.uint8).zero_()
    tensor = ramp(2)
    raw.fill_later(0, other.data_ptr(), 7, 4)
    copy, seen = torch.UntypedStorage.copy_, []
    torch.UntypedStorage.copy_ = lambda *both: (seen.append(other.tolist()), copy(*both))
    cuda.share(tensor)
    assert seen == [[7] * 4]


@with_cuda_tensors
def test_a_failure_halfway_loses_nothing_and_the_move_can_be_finished():
    _move._BATCH_BYTES = 3 << 20
    cuda.share(ramp(1 << 19))
    forget()
    kept = cuda.share(ramp(1 << 19))
    tensors = [ramp(1 << 19) for _ in range(3)]
    driver().simulatorFail(len(trace()) + trace().index("cuMemCreate"), UNKNOWN)  # in the second batch
    with pytest.raises(TorchShareError, match="cuMemCreate"):
        cuda.share(tensors)
    assert [bool(allocation_of(tensor)) for tensor in tensors] == [True, False, False]
    assert all(allocation_of(tensor) and torch.equal(tensor, kept) for tensor in cuda.share(tensors))


EXPORTS = {
    "a bare pickler": ForkingPickler.dumps,
    "as a storage": lambda tensor: ForkingPickler.dumps(tensor.untyped_storage()),
    "reduce_tensor": reductions.reduce_tensor,
    "_share_cuda_": lambda tensor: tensor.untyped_storage()._share_cuda_(),
}


@pytest.mark.parametrize("way", EXPORTS)
@with_cuda_tensors
def test_a_storage_that_torch_has_shared_is_not_cut_off(way):
    tensor = ramp(2)
    EXPORTS[way](tensor)
    EXPORTS[way](ramp(2))  # takes the first one's place in torch's cache
    other = ramp(2)
    with pytest.raises(TorchShareError, match="Share it before sending"):
        cuda.share([other, tensor])
    assert allocation_of(tensor) is None and allocation_of(other) is None
    _move.move_where_possible([other, tensor])
    assert allocation_of(tensor) is None and allocation_of(other)


@with_cuda_tensors
def test_a_check_does_not_keep_a_tensor_from_moving():
    tensor = ramp(2)
    assert torchshare.check(tensor).ok
    assert allocation_of(cuda.share(tensor))


@with_cuda_tensors
def test_the_program_of_the_manual():
    (program,), names = programs_in("docs/cuda.md"), {}
    exec(program, names)
    assert allocation_of(names["batch"]) and allocation_of(names["model"].weight)
