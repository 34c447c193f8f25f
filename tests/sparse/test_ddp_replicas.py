"""DistributedDataParallel trains a model that its ranks share as one process would."""

import copy
import inspect
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchshare

from .ranks import started

BATCH = torch.linspace(-1, 2, 12).reshape(4, 3).tolist()


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    with started(3, tmp_path_factory.mktemp("ddp")) as call:
        yield call


class Model(nn.Module):
    """Has tied weights, parameters that view one storage, buffers, and a moving average of a weight."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.tied = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)
        self.tied.weight = self.first.weight
        self.gain, self.shift = map(nn.Parameter, torch.ones(2, 3))
        self.view = self.gain.detach()[1:]
        self.average = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.graph = nn.Buffer(torch.eye(4).to_sparse())

    def forward(self, x):
        self.average.lerp_(self.gain.detach(), 0.5)
        return (
            self.tied(self.norm(self.first(self.graph @ x))) * self.gain + self.shift + self.view.sum().item()
        )


def train(model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad(set_to_none=False)
        model(torch.tensor(BATCH)).square().mean().backward()
        optimizer.step()


def job():
    """A model with gradients, and an optimizer that has state."""
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    train(model, optimizer, 1)
    return model, optimizer


def state_of(model):
    return {name: tensor.to_dense().clone() for name, tensor in model.state_dict().items()}


def trained_alone(model, optimizer):
    train(model, optimizer)
    return state_of(model)


def resume(rank, model, checkpoint):
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    optimizer.load_state_dict(checkpoint)
    train(wrapped, optimizer)
    return state_of(model)


def test_ranks_may_load_one_checkpoint_of_an_optimizer_after_they_have_wrapped_the_model(on_ranks):
    model, optimizer = job()
    expected = trained_alone(*job())
    for state in on_ranks(resume, model, optimizer.state_dict()):
        torch.testing.assert_close(state, expected)


def train_in_groups(rank, model, optimizer, groups, options):
    made = [dist.new_group(ranks) for ranks in groups]
    for group, ranks in zip(made, groups, strict=True):
        if rank in ranks:
            wrapped = DistributedDataParallel(model, process_group=group, **options)
    dist.barrier()
    if any(rank in ranks for ranks in groups):
        train(wrapped, optimizer)
        return model.gain.is_shared(), state_of(model)
    return None, None


@pytest.mark.parametrize(
    "groups, options, keeper",
    [
        ([[0, 1, 2]], {}, 0),
        ([[0, 1, 2]], {"init_sync": False, "gradient_as_bucket_view": True}, 0),
        ([[1, 2]], {}, 1),
        ([[0], [1, 2]], {}, None),
    ],
    ids=["all", "without collectives", "a subgroup", "two subgroups"],
)
def test_each_rank_and_the_parent_get_what_one_process_would(on_ranks, groups, options, keeper):
    if not options.keys() <= inspect.signature(DistributedDataParallel).parameters.keys():
        pytest.skip("this torch lacks the option")
    model, optimizer = job()
    expected = trained_alone(*job())
    shared, states = zip(*on_ranks(train_in_groups, model, optimizer, groups, options), strict=True)
    assert shared.count(True) == 1 and keeper in (None, shared.index(True))
    for state in state_of(model), *filter(None, states):
        torch.testing.assert_close(state, expected)


def share_by_torch(model, how, folder):
    for number, parameter in enumerate(model.parameters()):
        if how == "a mapped file":
            mapped = torch.from_file(f"{folder}/{number}", True, parameter.numel())
            parameter.data = mapped.view_as(parameter).copy_(parameter.data)
        else:
            parameter.untyped_storage()._share_fd_cpu_()


def step_and_look(rank, model, again):
    train(DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=0.1))
    dist.barrier()
    return state_of(model), model.weight.is_shared(), again.get(rank).is_shared()


class SentLater:
    """Holds a tensor as a message, so that it arrives only after the model has been wrapped."""

    def __init__(self, tensor):
        self.messages = [bytes(ForkingPickler.dumps(tensor)) for _ in range(3)]

    def get(self, rank):
        return ForkingPickler.loads(self.messages[rank])


@pytest.mark.parametrize("how", ["the heap", "a descriptor", "a mapped file"])
def test_any_kind_of_shared_memory_is_separated_and_can_arrive_again(on_ranks, how, tmp_path):
    model = nn.Linear(3, 1)
    alone = copy.deepcopy(model)
    expected = trained_alone(alone, torch.optim.SGD(alone.parameters(), lr=0.1))
    if how != "the heap":
        share_by_torch(model, how, tmp_path)
    states, shared, again = zip(*on_ranks(step_and_look, model, SentLater(model.weight)), strict=True)
    assert shared == (True, False, False) and again == (True,) * 3
    for state in state_of(model), *states:
        torch.testing.assert_close(state, expected)


def shared_after_wrapping(rank, models):
    DistributedDataParallel(models[rank])
    return [parameter.is_shared() for parameter in models[rank].parameters()]


def test_only_what_an_earlier_rank_holds_is_copied_and_not_what_is_ignored(on_ranks):
    models = [nn.ParameterList(torch.ones(1) for _ in range(3)) for _ in range(3)]
    for model in models:
        model._ddp_params_and_buffers_to_ignore = ["2", ".2"]
    models[2][1], models[2][2] = models[1][1], models[1][2]
    assert on_ranks(shared_after_wrapping, models) == [[True] * 3, [True] * 3, [True, False, True]]


def wrap_with_one_rank_on_stock_torch(rank, model):
    group = dist.new_group([0, 1, 2])
    if rank == 0:
        model = copy.deepcopy(model)
        torchshare.uninstall()
    try:
        DistributedDataParallel(model, process_group=group)
    finally:
        torchshare.install()
    return model.weight.is_shared()


def test_a_rank_without_torchshare_holds_nobody_up(on_ranks):
    assert on_ranks(wrap_with_one_rank_on_stock_torch, nn.Linear(1, 1)) == [False, True, False]
