import dataclasses
import types

import numpy
import pytest
import torch
from torch import nn

import torchshare
from torchshare._training import sharing

from .support import run, wait_until, watched


def test_reaches_everything_in_nested_containers_in_place():
    @dataclasses.dataclass
    class Bundle:
        norm: nn.Module
        name: str

    norm, tensor, sparse = nn.BatchNorm1d(2), torch.arange(4.0), torch.eye(2).to_sparse()
    view = tensor[2:]
    nested = {"bundle": Bundle(norm, "x"), "others": [(tensor, 3), sparse]}
    nested["self"] = nested
    assert torchshare.share(nested) is nested
    assert all(t.is_shared() for t in (norm.weight, norm.running_mean, tensor, view, sparse))
    assert tensor.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("shared_before", [False, True])
def test_gradients_are_left_private(shared_before):
    model = nn.Linear(2, 1)
    model(torch.ones(2)).backward()
    if shared_before:
        model.share_memory()
    torchshare.share(model)
    assert model.weight.is_shared() and not model.weight.grad.is_shared()
    assert model.weight.grad.tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("make", "text"),
    [(lambda: nn.LazyLinear(2), "forward pass"), (lambda: nn.Linear(2, 2, device="meta"), "meta device")],
)
def test_a_tensor_without_data_is_named_and_nothing_is_moved(make, text):
    model = nn.Sequential(nn.Linear(2, 2), make())
    with pytest.raises(torchshare.TorchShareError, match=rf"Sequential\.1\.weight .*{text}"):
        torchshare.share(model)
    assert not model[0].weight.is_shared()


def test_refuses_what_it_cannot_look_into():
    with pytest.raises(TypeError, match="not generator"):
        torchshare.share(nn.Linear(2, 2).parameters())


def test_looks_into_any_object():
    holder = types.SimpleNamespace(inner=[types.SimpleNamespace(counts=torch.zeros(2))])
    assert torchshare.share(holder).inner[0].counts.is_shared()
    with pytest.raises(TypeError, match="not str"):
        torchshare.share("model.pt")


@pytest.fixture(params=["array", "file"])
def borrowed(request, tmp_path, monkeypatch):
    """A tensor whose memory is borrowed, and counts as too large to copy."""
    monkeypatch.setattr(sharing, "MOST_BORROWED_BYTES", 1000)
    if request.param == "array":
        return torch.from_numpy(numpy.ones(5000, "float32"))
    torch.save(torch.ones(5000), tmp_path / "data")
    return torch.load(tmp_path / "data", mmap=True)


def test_large_borrowed_memory_stays_where_it_is_under_fork(borrowed):
    address = borrowed.data_ptr()
    assert run(lambda _: borrowed.sum().item()) == [5000] * 2 and borrowed.data_ptr() == address


@pytest.mark.parametrize("way", [torch.Tensor.detach, lambda tensor: tensor.data])
@pytest.mark.parametrize("place", [0, 2500, -1])
def test_a_write_to_it_is_an_error_whose_remedy_works(borrowed, way, place):
    def write(_, data):
        way(data["table"])[place] = 7

    with pytest.raises(torchshare.TorchShareError, match=r"own copy of args\[0\]\['table'\].*share\(\)"):
        run(write, args=({"table": borrowed},), workers=1)
    run(write, args=({"table": torchshare.share(borrowed)},), workers=1)
    assert borrowed[place] == 7


def test_the_monitors_write_to_it_is_an_error(borrowed):
    with pytest.raises(torchshare.TorchShareError, match="the monitor wrote to borrowed"):
        watched(lambda _: wait_until(lambda: borrowed[0] == 0), None, lambda _: borrowed.zero_())


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_small_borrowed_memory_is_shared_and_a_writable_file_stays_in_its_file(start_method, tmp_path):
    file = numpy.lib.format.open_memmap(tmp_path / "my data.npy", "w+", "float32", (5,))
    small, mapped = torch.from_numpy(numpy.zeros(2)), torch.from_numpy(file[1:])[1::2]
    run(
        lambda worker: len([each[worker.rank].add_(1) for each in (small, mapped)]), start_method=start_method
    )
    assert small.tolist() == mapped.tolist() == [1, 1]
    assert numpy.load(tmp_path / "my data.npy").tolist() == [0, 0, 1, 0, 1]
