"""What a worker trains is shared, or comes back, or raises."""

import copy
import itertools

import pytest
import torch
from torch import nn

import torchshare
from tests.support import run_script

from .support import START_METHODS, Rebinding, Tiny, assert_same_weights, run, run_steps

pytestmark = pytest.mark.filterwarnings("error::torchshare.TorchShareWarning")


@START_METHODS
def test_a_buffer_that_one_worker_rebinds_comes_back_in_any_shape(start_method):
    def work(worker, x):
        if worker.rank == 1:
            worker.model(x)
            other(x)
            worker.model.register_buffer("new", x * 2)

    model, other = Rebinding(), Rebinding()
    run(work, model, args=(torch.ones(2),), start_method=start_method)
    assert model.total.tolist() == other.total.tolist() == [1, 1] and model.new.tolist() == [2, 2]
    run(work, model, args=(torch.ones(1, 2, dtype=torch.float64),), start_method=start_method)
    assert model.total.tolist() == other.total.tolist() == [[2, 2]] and model.total.dtype == torch.float64


def test_a_buffer_that_two_workers_rebind_is_refused_without_waiting_for_their_end():
    def work(worker):
        own = torch.optim.SGD([torch.zeros(1)])
        for _ in itertools.count():
            worker.model(1)
            own.step()

    with pytest.raises(torchshare.WorkerError, match=r"each assigned to model\.total.*persistent=False"):
        run(work, Rebinding())


def test_a_buffer_that_is_not_persistent_may_be_each_workers_own():
    assert run(lambda w: w.model(w.rank + 1) or w.model.total.tolist(), Rebinding(False)) == [[1, 1], [2, 2]]


@START_METHODS
def test_another_module_may_be_converted_but_not_changed_in_private(start_method):
    def update(_):
        teacher.bias.data = teacher.bias.data + 1

    teacher = nn.BatchNorm1d(2)
    assert run(lambda _: teacher.double().bias.dtype, start_method=start_method) == [torch.float64] * 2
    assert teacher.running_mean.dtype == torch.float32
    with pytest.raises(torchshare.WorkerError, match=r"private copy of teacher\.bias"):
        run(update, start_method=start_method)


@pytest.mark.parametrize(
    ("model", "replace"), [(Tiny, copy.deepcopy), (lambda: torch.ones(2), lambda weights: weights - 1)]
)
def test_the_workers_model_may_be_wrapped_but_not_replaced(model, replace):
    run(lambda worker: setattr(worker, "model", [worker.model]), model())
    with pytest.raises(torchshare.WorkerError, match=r"private copy of worker\.model"):
        run(lambda worker: setattr(worker, "model", replace(worker.model)), model())


@START_METHODS
def test_a_generator_of_the_programs_goes_on_over_two_calls(start_method):
    generator, plain = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    for _ in range(2):
        drawn = run(lambda _: torch.rand((), generator=generator).item(), start_method=start_method)
        assert drawn == [torch.rand((), generator=plain).item()] * 2


def replace_data(model):
    model.table.weight.data = model.table.weight.data * 2


@pytest.mark.parametrize("change", [replace_data, nn.Module.double])
def test_training_a_private_copy_is_an_error(change):
    with pytest.raises(torchshare.WorkerError, match=r"private copy of model\.table\.weight"):
        run(lambda worker: change(worker.model))


def test_a_parameter_group_that_a_worker_adds_is_an_error():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam([model.weight])
    with pytest.raises(torchshare.WorkerError, match="added a parameter group to optimizer"):
        run(lambda w: w.optimizer.add_param_group({"params": [w.model.bias]}), model, optimizer=optimizer)


@START_METHODS
def test_an_empty_tensor_that_a_worker_fills_is_an_error(start_method):
    with pytest.raises(torchshare.WorkerError, match=r"memory to args\[0\], which was empty"):
        run(lambda _, out: len(torch.ones(8, out=out)), args=(torch.empty(0),), start_method=start_method)


def test_a_buffer_that_is_rebound_to_anothers_memory():
    def shift(worker):
        worker.model.running_mean, worker.model.running_var = worker.model.running_var, torch.full((1,), 5.0)

    model = nn.BatchNorm1d(1)
    run(shift, model, workers=1)
    assert (model.running_mean.item(), model.running_var.item()) == (1, 5)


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
            torchshare.hogwild(train, model, workers=1, start_method=sys.argv[1])
            print(model.weight.item(), steps.item(), schedule.last_epoch)
    """
    result = run_script(source, start_method)
    assert (result.stdout, result.stderr) == ("-1.5 2.0 2\n", "")
