"""`scheduler=` follows the steps of all workers, and the monitor's changes reach them all."""

import collections
import os
import random
import warnings

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr

import torchshare

from .support import (
    START_METHODS,
    Tiny,
    assert_same_weights,
    pause,
    run,
    run_steps,
    take_turns,
    train,
    wait_until,
    watched,
)

# Older torch's SequentialLR warns of its own call of step(0), in a plain loop too.
OWN_WARNING = "The epoch parameter"
pytestmark = pytest.mark.filterwarnings("error::UserWarning", f"ignore:{OWN_WARNING}")


class Remembers(lr.LRScheduler):
    """Changes a list in place, and holds a large table and a function that pickle cannot name."""

    def __init__(self, optimizer):
        self.table = [1 / (1 + step) for step in range(5000)]
        self.blend = lambda rates: sum(rates) / len(rates)
        self.history = []
        super().__init__(optimizer)

    def get_lr(self):
        self.history.append(self.table[self.last_epoch])
        return [0.1 * self.blend(self.history)]


class Noisy(lr.LRScheduler):
    """Changes a generator, a deque and a tensor in place."""

    def __init__(self, optimizer):
        self.source, self.recent, self.total = random.Random(0), collections.deque(maxlen=3), torch.zeros(2)
        super().__init__(optimizer)

    def get_lr(self):
        self.recent.append(self.source.random())
        return [sum(self.recent) / self.total.add_(1).sum().item()]


class Decay:
    factor = 1.0

    def __call__(self, _):
        self.factor *= 0.9
        return self.factor


SCHEDULERS = {
    "cosine": lambda o: lr.CosineAnnealingLR(o, 12),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 3, 2),
    "one cycle": lambda o: lr.OneCycleLR(o, 0.1, total_steps=20),
    "lambda": lambda o: lr.LambdaLR(o, lambda step: 1 / (1 + step)),
    "callable with state": lambda o: lr.LambdaLR(o, Decay()),
    "sequential": lambda o: lr.SequentialLR(o, [lr.LinearLR(o, 0.1, total_iters=3), lr.StepLR(o, 2)], [3]),
    "chained": lambda o: lr.ChainedScheduler([lr.ConstantLR(o, total_iters=4), lr.MultiStepLR(o, [2, 9])]),
    "own class": Remembers,
    "random": Noisy,
}


def setup(name, rate=0.1):
    model = Tiny()
    optimizer = optim.Adam(model.parameters(), lr=rate)
    return model, optimizer, SCHEDULERS[name](optimizer)


def plain_loop(model, optimizer, scheduler, steps):
    rates = []
    for step in steps:
        run_steps(model, optimizer, [step])
        if scheduler is not None:
            scheduler.step()
        rates.append(float(optimizer.param_groups[0]["lr"]))
    return rates


@pytest.mark.slow
@START_METHODS
@pytest.mark.parametrize("name", SCHEDULERS)
def test_one_worker_over_two_calls_and_then_the_parent_equal_a_plain_loop(name, start_method):
    model, optimizer, scheduler = setup(name)
    plain = setup(name)
    options = {"optimizer": optimizer, "scheduler": scheduler, "workers": 1, "start_method": start_method}

    def work(worker, steps):
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", OWN_WARNING)
        return plain_loop(worker.model, worker.optimizer, None, steps)

    for steps in (range(5), range(5, 8)):
        assert run(work, model, args=(steps,), **options) == [plain_loop(*plain, steps)]
        assert scheduler.get_last_lr() == plain[2].get_last_lr()
    assert plain_loop(model, optimizer, scheduler, range(8, 12)) == plain_loop(*plain, range(8, 12))
    assert_same_weights(model, plain[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tensor_rate", "start_method"),
    [
        *((name, False, "fork") for name in SCHEDULERS),
        ("cosine", True, "fork"),
        ("cosine", True, "forkserver"),
    ],
)
def test_workers_that_take_turns_equal_a_plain_loop(name, tensor_rate, start_method):
    (model, optimizer, scheduler), plain = (
        setup(name, torch.tensor(0.1) if tensor_rate else 0.1) for _ in "ab"
    )
    args = torchshare.share(torch.zeros(())), 11
    run(
        take_turns,
        model,
        args=args,
        optimizer=optimizer,
        scheduler=scheduler,
        workers=3,
        start_method=start_method,
    )
    plain_loop(*plain, range(11))
    assert_same_weights(model, plain[0])
    assert plain_loop(model, optimizer, scheduler, range(3)) == plain_loop(*plain, range(3))


def step_and_report(worker, steps):
    for _ in range(steps):
        worker.optimizer.step()
        worker.report()


@pytest.mark.parametrize("workers", [1, 2, 6])
def test_the_scheduler_steps_once_for_each_step_however_many_workers_there_are(workers, tmp_path):
    def factor(step):
        os.write(log.fileno(), b"%d\n" % step)
        return 1 / (1 + step)

    def watch(run):
        with run.paused():
            assert scheduler.last_epoch == run.count

    model = Tiny()
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    with open(tmp_path / "steps", "ab") as log:
        scheduler = lr.LambdaLR(optimizer, factor)
        options = {"optimizer": optimizer, "scheduler": scheduler, "workers": workers}
        watched(step_and_report, model, watch, args=(1200 // workers,), **options)
    assert list(map(int, (tmp_path / "steps").read_text().split())) == list(range(1201))
    assert (scheduler.last_epoch, optimizer.param_groups[0]["lr"]) == (1200, 1 / 1201)


def test_a_monitor_that_only_looks_changes_nothing():
    (model, optimizer, scheduler), plain = setup("one cycle"), setup("one cycle")

    def work(worker):
        for step in range(19):
            train(worker, [step])
            worker.report()

    watched(work, model, pause, optimizer=optimizer, scheduler=scheduler, workers=1, monitor_every=1e-4)
    plain_loop(*plain, range(19))
    assert_same_weights(model, plain[0])


@pytest.mark.slow
@START_METHODS
@pytest.mark.parametrize("scheduled", [False, True])
def test_what_the_monitor_changes_reaches_every_worker_at_its_next_step(scheduled, start_method):
    model = torch.zeros(3, requires_grad=True)
    optimizer = optim.SGD([model], lr=1.0)
    plateau = lr.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    scheduler = lr.StepLR(optimizer, 10**9) if scheduled else None
    expected, counts = [0.0], [0]

    def work(worker):
        worker.optimizer.param_groups[0]["own"] = worker.rank
        worker.model.grad = torch.zeros(3)
        worker.optimizer.register_step_post_hook(lambda o, *_: used.append(o.param_groups[0]["lr"]))
        while not worker.stopping:
            worker.optimizer.step()
            worker.report()
        return sum(used), worker.optimizer.param_groups[0]["own"]

    def watch(run):
        with run.paused():
            expected[0] += (run.count - counts[-1]) * optimizer.param_groups[0]["lr"]
            counts.append(run.count)
            plateau.step(1.0)
            if len(counts) > 5:
                run.stop()

    used = []
    results = watched(work, model, watch, optimizer=optimizer, scheduler=scheduler, start_method=start_method)
    assert sum(total for total, _ in results) == expected[0] and [own for _, own in results] == [0, 1]
    assert optimizer.param_groups[0]["lr"] == 0.5 ** (len(counts) - 2)


@START_METHODS
def test_each_of_a_list_of_optimizers_has_its_own_schedule(start_method):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.Linear(2, 1))
        optimizers = [optim.SparseAdam(model[0].parameters()), optim.Adam(model[1].parameters())]
        return model, optimizers, [lr.ExponentialLR(each, 0.5) for each in optimizers]

    def loop(model, optimizers, schedulers=()):
        assert type(optimizers) is list
        for step in range(6):
            model.zero_grad()
            model(torch.tensor([step % 5])).sum().backward()
            for each in (*optimizers[: 1 + step % 2], *schedulers[: 1 + step % 2]):
                each.step()

    (model, optimizers, schedulers), plain = make(), make()
    options = {"optimizer": optimizers, "scheduler": schedulers, "workers": 1, "start_method": start_method}
    run(lambda worker: loop(worker.model, worker.optimizer), model, **options)
    loop(*plain)
    assert_same_weights(model, plain[0])
    assert [each.last_epoch for each in schedulers] == [6, 3]


@pytest.mark.slow
@START_METHODS
@pytest.mark.parametrize("where", ["between calls", "in the monitor"])
def test_the_parent_steps_a_scheduler_without_a_warning_from_torch(where, start_method):
    model, optimizer, scheduler = setup("lambda")
    options = {"monitor": lambda _: scheduler.step(), "monitor_every": 999} if "monitor" in where else {}
    run(train, model, optimizer=optimizer, args=([0],), start_method=start_method, **options)
    if not options:
        scheduler.step()
    assert run(lambda w: w.optimizer.param_groups[0]["lr"], model, optimizer=optimizer) == [0.05, 0.05]


def test_torch_still_warns_if_no_worker_has_stepped():
    model, optimizer, scheduler = setup("lambda")
    run(lambda _: None, model, optimizer=optimizer)
    with pytest.warns(UserWarning, match=r"before `optimizer\.step"):
        scheduler.step()


@pytest.mark.slow
@START_METHODS
def test_a_scheduler_that_one_worker_steps_comes_back_and_one_that_two_step_is_refused(start_method):
    (model, optimizer, scheduler), plain = setup("sequential"), setup("sequential")
    options = {"optimizer": optimizer, "start_method": start_method}

    def work(worker):
        return plain_loop(worker.model, worker.optimizer, scheduler, range(4))

    for _ in range(2):
        assert run(work, model, workers=1, **options) == [plain_loop(*plain, range(4))]
    assert scheduler.state_dict() == plain[2].state_dict()
    with pytest.raises(torchshare.WorkerError, match=r"each stepped a copy of scheduler.*as scheduler="):
        run(work, model, **options)
    with pytest.raises(torchshare.WorkerError, match=r"Remove scheduler\.step\(\)"):
        run(work, model, scheduler=scheduler, **options)


@pytest.mark.parametrize("change", [lambda rate: rate / 2, lambda _: 0.3], ids=["relative", "absolute"])
@pytest.mark.parametrize("name", ["chained", "cosine", "sequential"])
def test_a_change_of_the_rate_counts_from_the_step_that_the_monitor_saw(name, change):
    (model, optimizer, scheduler), plain = setup(name), setup(name)
    stage = torch.zeros(())

    def work(worker):
        train(worker, [0])
        stage.fill_(1)
        wait_until(lambda: stage == 2)
        train(worker, range(9))
        stage.fill_(3)
        wait_until(lambda: stage == 4)
        train(worker, [0])

    def watch(_):
        if stage == 1 and seen:  # this call has begun after the first step
            stage.fill_(2)
            wait_until(lambda: stage == 3)
            optimizer.param_groups[0]["lr"] = change(optimizer.param_groups[0]["lr"])
        elif stage == 3:
            stage.fill_(4)
        seen[:] = [1] * int(stage)

    seen = []
    watched(work, model, watch, optimizer=optimizer, scheduler=scheduler, workers=1)
    plain_loop(*plain, [0])
    plain[1].param_groups[0]["lr"] = change(plain[1].param_groups[0]["lr"])
    assert optimizer.param_groups[0]["lr"] == plain_loop(*plain, range(10))[-1]


def test_a_large_container_that_a_scheduler_changes_is_refused():
    class Counts(Remembers):
        def get_lr(self):
            self.table[0] += 1
            return super().get_lr()

    model = Tiny()
    optimizer = optim.SGD(model.parameters())
    with pytest.raises(torchshare.WorkerError, match="has changed 'table'"):
        run(train, model, args=(range(3),), optimizer=optimizer, scheduler=Counts(optimizer))


def test_after_a_failure_the_scheduler_stands_at_the_steps_that_were_taken():
    model, optimizer, scheduler = setup("cosine")
    with pytest.raises(torchshare.WorkerError, match="ZeroDivisionError"):
        run(lambda w: w.rank and (train(w, range(7)), 1 / 0), model, optimizer=optimizer, scheduler=scheduler)
    assert scheduler.last_epoch == 7


def test_a_scheduler_whose_state_cannot_be_passed_on_is_refused():
    class Draws(lr.StepLR):
        def get_lr(self):
            self.source = object()
            return super().get_lr()

    model = Tiny()
    optimizer = optim.SGD(model.parameters())
    with pytest.raises(torchshare.WorkerError, match="has set 'source' to"):
        run(train, model, args=(range(3),), optimizer=optimizer, scheduler=Draws(optimizer, 1))


def test_the_scheduler_stands_at_the_total_after_a_monitor_has_replaced_the_model():
    model, optimizer, scheduler = setup("cosine")
    began, stepped = torchshare.share([torch.zeros(()), torch.zeros(())])

    def work(worker):
        wait_until(began.all)
        train(worker, range(3))
        stepped.fill_(1)

    def watch(_):
        began.fill_(1)
        wait_until(stepped.all)
        model.double()

    with pytest.raises(torchshare.TorchShareError, match="has replaced"):
        watched(work, model, watch, optimizer=optimizer, scheduler=scheduler, workers=1)
    assert scheduler.last_epoch == 3
