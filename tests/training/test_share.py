import dataclasses

import pytest
import torch
from torch import nn

import torchshare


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
