"""Each test meets a failure of a watched run, follows the manual's remedy, and checks the outcome."""

import copy

import pytest
import torch
from torch.optim import SGD, lr_scheduler

from tests.training.support import Tiny, run, train, wait_until, watched
from torchshare import TorchShareError

from .rows import follows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@follows("A worker can pause only there")
def test_a_worker_reports_so_that_it_can_be_paused():
    def checkpoint(after_step, timeout):
        def watch(run):
            with run.paused(timeout=timeout):
                counts.append(run.count)
                run.stop()

        counts = []
        watched(lambda w: wait_until(lambda: after_step(w) or w.stopping), Tiny(), watch, workers=1)
        return counts[0]

    with pytest.raises(TorchShareError, match="A worker can pause only there"):
        checkpoint(lambda _: None, 0.05)
    assert checkpoint(lambda worker: worker.report(), 60) > 0


@follows("have each stepped a copy")
def test_a_scheduler_is_passed_as_an_argument_and_goes_on_over_two_calls():
    model = Tiny()
    optimizer = SGD(model.parameters(), lr=1)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    with pytest.raises(TorchShareError, match="have each stepped a copy"):
        run(lambda worker: (train(worker, [0]), scheduler.step()), model, optimizer=optimizer)
    for _ in range(2):
        run(train, model, args=([0],), optimizer=optimizer, scheduler=scheduler)
    assert scheduler.get_last_lr() == [0.5**4]


@follows("cannot follow the workers' steps")
def test_a_scheduler_that_needs_a_score_is_stepped_in_the_monitor():
    def work(worker):
        wait_until(lambda: worker.optimizer.step() or worker.optimizer.param_groups[0]["lr"] < 1)
        return worker.optimizer.param_groups[0]["lr"]

    model = Tiny()
    optimizer = SGD(model.parameters(), lr=1)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, min_lr=0.1)
    with pytest.raises(TypeError, match="cannot follow the workers' steps"):
        run(work, model, optimizer=optimizer, scheduler=plateau)
    assert watched(work, model, lambda _: plateau.step(1.0), optimizer=optimizer) == [0.1, 0.1]


@follows("The monitor has replaced")
def test_the_monitor_converts_a_copy():
    def fill(worker):
        worker.model.late.weight.data.fill_(2)
        wait_until(lambda: worker.stopping)

    def export(model, prepare):
        exported = []
        watched(fill, model, lambda run: exported.append(prepare(model).half()) or run.stop())
        return exported[-1].late.weight

    with pytest.raises(TorchShareError, match="The monitor has replaced"):
        export(Tiny(), lambda model: model)
    weight = export(Tiny(), copy.deepcopy)
    assert weight.dtype == torch.half and weight.eq(2).all()
