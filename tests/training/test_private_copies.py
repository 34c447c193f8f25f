"""What a worker trains is shared, or the parent is told."""

import pytest
import torch
from torch import nn

import torchshare
from tests.support import run_script

from .support import Tiny, assert_same_weights, run_steps
from .test_workers import START_METHODS, run

pytestmark = pytest.mark.filterwarnings("error::torchshare.TorchShareWarning")


class Rebinding(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total = self.total + x


def test_a_rebound_buffer_comes_back_and_is_named_if_workers_could_not_share_it():
    model = Rebinding()
    run(lambda worker: worker.model(1), model, workers=1)
    assert model.total.tolist() == [1, 1]
    with pytest.warns(torchshare.TorchShareWarning, match=r"its own model\.total"):
        run(lambda worker: worker.model(1), model)
    with pytest.warns(torchshare.TorchShareWarning, match=r"model\.total is lost"):
        run(lambda worker: worker.model(torch.ones(3, 2)), model, workers=1)


def test_a_write_to_an_argument_that_fork_has_copied_is_named():
    def count(worker, data, counts):
        counts[worker.rank] += data.sum()

    data, counts = torch.ones(3), torch.zeros(2)
    with pytest.warns(torchshare.TorchShareWarning, match=r"wrote to args\[1\] is lost"):
        run(count, args=(data, counts))
    run(count, args=(data, torchshare.share(counts)))
    assert counts.tolist() == [3, 3]


def replace_data(model):
    model.table.weight.data = model.table.weight.data * 2


@pytest.mark.parametrize("change", [replace_data, nn.Module.double])
def test_training_a_private_copy_is_an_error(change):
    with pytest.raises(torchshare.WorkerError, match=r"private copy of model\.table\.weight"):
        run(lambda worker: change(worker.model))


def test_a_buffer_that_is_rebound_to_anothers_memory():
    def shift(worker):
        worker.model.running_mean, worker.model.running_var = worker.model.running_var, torch.full((1,), 5.0)

    model = nn.BatchNorm1d(1)
    run(shift, model, workers=1)
    assert (model.running_mean.item(), model.running_var.item()) == (1, 5)


def test_a_write_to_a_closure_or_an_attribute_that_fork_has_copied_is_named():
    model, head = Tiny(), nn.Linear(1, 1)
    model.table.count = torch.zeros(1)
    with pytest.warns(torchshare.TorchShareWarning, match=r"head\.bias, model\.table\.count is lost"):
        run(lambda worker: len([nn.init.ones_(head.bias), worker.model.table.count.add_(1)]), model)


def halve_gradients(optimizer, *_):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = None if parameter.grad is None else parameter.grad / 2


def clipping_optimizer(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    optimizer.register_step_pre_hook(halve_gradients)
    return optimizer


@pytest.mark.slow
@START_METHODS
@pytest.mark.parametrize("place", ["argument", "list", "closure", "attribute"])
def test_an_optimizer_is_shared_with_its_hooks_wherever_the_function_finds_it(place, start_method):
    model, plain = Tiny(), Tiny()
    optimizer, plain_optimizer = clipping_optimizer(model), clipping_optimizer(plain)
    if place == "attribute":
        model.optimizer = optimizer
    fn, args = {
        "argument": (lambda w, o: run_steps(w.model, o, range(3)), (optimizer,)),
        "list": (lambda w, o: run_steps(w.model, o[0], range(3)), ([optimizer],)),
        "closure": (lambda w: run_steps(w.model, optimizer, range(3)), ()),
        "attribute": (lambda w: run_steps(w.model, w.model.optimizer, range(3)), ()),
    }[place]
    run(fn, model, args=args, workers=1, start_method=start_method)
    run_steps(model, optimizer, range(3, 5))
    run_steps(plain, plain_optimizer, range(5))
    assert_same_weights(model, plain)


@START_METHODS
def test_a_rate_that_is_a_tensor_is_each_workers_own(start_method):
    model = Tiny()
    optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(1.0))

    def decay(worker):
        return worker.optimizer.param_groups[0]["lr"].div_(2).item()

    assert run(decay, model, optimizer=optimizer, start_method=start_method) == [0.5, 0.5]


@pytest.mark.slow
@START_METHODS
def test_a_scripts_globals_are_the_shared_model_and_optimizer(start_method):
    source = """
        import sys, torch, torchshare

        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        steps = torch.zeros(())

        class Trainer:
            def __init__(self, model):
                self.model = model

        trainer = Trainer(model)

        def train(worker):
            for net in (model, trainer.model):
                optimizer.zero_grad()
                net(torch.ones(1)).backward()
                optimizer.step()
                schedule.step()
                steps.add_(1)

        if __name__ == "__main__":
            torchshare.share(steps)
            torchshare.hogwild(train, model, workers=1, start_method=sys.argv[1])
            print(model.weight.item(), steps.item())
    """
    result = run_script(source, start_method)
    assert result.stdout == "-1.5 2.0\n"
    assert result.stderr.count("Warning") == 1 and "its own copy of schedule (StepLR)" in result.stderr


def test_large_arguments_do_not_hide_what_the_function_reaches():
    data = [[[float(item) for item in range(8)] for _ in range(64)] for _ in range(64)]
    deep = {"counts": [[torch.zeros(1)]]}
    with pytest.warns(torchshare.TorchShareWarning, match=r"wrote to deep\['counts'\]\[0\]\[0\] is lost"):
        run(lambda _, data: len(deep["counts"][0][0].add_(1)), args=(data,), workers=1)
