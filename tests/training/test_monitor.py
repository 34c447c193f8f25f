"""A monitor sees every report, and can pause and stop the workers."""

import copy
import math
import multiprocessing
import os
import signal
import threading
import time
import warnings

import numpy
import pytest
import torch
from torch import optim

import torchshare
from torchshare._training import crew

from .support import START_METHODS, WAIT_S, Rebinding, Tiny, pause, run_steps, train, wait_until, watched
from .test_optimizers import CountsInGroup, CountsInPython, Lion, ReplacesState

pytestmark = pytest.mark.filterwarnings("error::torchshare.TorchShareWarning")


def count_until_stopped(worker):
    """Between two reports, a worker's two counters differ for a moment."""
    while not worker.stopping:
        worker.model[worker.rank, 0] += 1
        time.sleep(0.0005)
        worker.model[worker.rank, 1] += 1
        worker.report()
    return int(worker.model[worker.rank, 0])


@START_METHODS
def test_every_report_counts_once_in_the_means(start_method):
    calls = []

    def work(worker):
        for step in range(5000):
            worker.report(2, loss=torch.tensor(float(step), requires_grad=True) * (worker.rank + 1))
            if step % 2000 == 0:
                time.sleep(0.02)

    def watch(run):
        calls.append((run.count, run.elapsed, run.metrics, threading.current_thread(), os.getpid()))

    watched(work, Tiny(), watch, start_method=start_method)
    counts, times, metrics, threads, pids = zip(*calls, strict=True)
    reports = numpy.diff([0, *counts]) / 2
    assert counts[-1] == 20_000 and list(times) == sorted(times)
    assert [bool(means) for means in metrics] == list(reports > 0)
    total = sum(number * means.get("loss", 0) for number, means in zip(reports, metrics, strict=True))
    assert total == pytest.approx(3 * sum(range(5000)))
    assert {*threads} == {threading.current_thread()} and {*pids} == {os.getpid()}


def test_only_numbers_have_means_and_the_last_call_comes_after_the_workers():
    def work(worker):
        for value in (1, 0):
            worker.report(
                0.25, hit=numpy.bool_(value), size=numpy.float32(value), phase="warm", row=torch.ones(2)
            )
        worker.report(0, rank=worker.rank, bad=math.inf, too_large_for_a_float=10**400)

    calls, before = [], multiprocessing.active_children()

    def watch(run):
        with run.paused():
            calls.append((run.count, run.metrics, set(multiprocessing.active_children()) - set(before)))

    watched(work, Tiny(), watch, monitor_every=WAIT_S)
    assert calls == [(1, {"hit": 0.5, "size": 0.5, "rank": 0.5, "bad": math.inf}, set())]


def test_the_last_report_before_a_silence_is_seen():
    def work(worker):
        for step in range(20):
            worker.report(last=step == 19)
        wait_until(lambda: worker.stopping)

    assert watched(work, Tiny(), lambda run: run.metrics.get("last") and run.stop(), workers=1) == [None]


def test_workers_go_on_while_the_monitor_is_busy():
    def work(worker):
        while not worker.stopping:
            worker.model += 1
            worker.report(text="x" * 5000, loss=1.0)

    def watch(run):
        if not seen:
            seen.append(model.item())
            wait_until(lambda: model.item() > seen[0] + 3000)
            run.stop()

    model, seen = torch.zeros(1), []
    watched(work, model, watch, workers=1)
    assert model.item() > seen[0] + 3000


def test_the_monitor_can_empty_a_queue_that_keeps_a_worker_from_exiting():
    def watch(_):
        while not queue.empty():
            received.append(len(queue.get()))

    queue, received = multiprocessing.get_context("fork").Queue(), []
    watched(lambda _: [queue.put("x" * 100_000) for _ in range(5)], Tiny(), watch, monitor_every=0.1)
    assert received == [100_000] * 10


@START_METHODS
def test_a_pause_holds_every_worker_between_two_steps_and_a_stop_returns_their_results(start_method):
    model, pauses = torch.zeros(3, 2), []

    def watch(run):
        with run.paused(), run.paused():
            first = model.clone()
            time.sleep(0.005)
            pauses.append(torch.equal(model, first) and first.sum(0).tolist() == [run.count] * 2)
        if len(pauses) == 10:
            run.stop()

    results = watched(count_until_stopped, model, watch, workers=3, start_method=start_method)
    assert len(pauses) > 10 and all(pauses)
    assert results == model[:, 0].tolist() and min(results) >= 10


def test_a_pause_does_not_wait_for_a_worker_that_has_ended():
    def watch(run):
        with run.paused():
            run.stop()

    results = watched(lambda w: w.rank or count_until_stopped(w), torch.zeros(1, 2), watch)
    assert results[0] > 0 and results[1] == 1


def test_a_worker_that_never_reports_is_named_with_what_to_add(monkeypatch):
    monkeypatch.setattr(crew, "_FIRST_REPORT_S", 0.2)
    with pytest.raises(torchshare.TorchShareError, match=r"worker 0 has never .* add worker\.report\(\)"):
        watched(lambda _: threading.Event().wait(), Tiny(), pause, workers=1)


def test_the_run_goes_on_after_a_pause_that_was_given_up():
    model, errors = torch.zeros(2, 2), []

    def work(worker):
        wait_until(lambda: worker.rank == 0 or worker.model[1].any())
        return count_until_stopped(worker)

    def watch(run):
        try:
            with run.paused(timeout=WAIT_S if errors else 0.2):
                run.stop()
        except torchshare.TorchShareError as error:
            errors.append(error)
            model[1] = 1

    assert min(watched(work, model, watch)) > 1 and len(errors) == 1


@pytest.mark.parametrize("error", [KeyError("no such metric"), KeyboardInterrupt()], ids=repr)
def test_an_exception_in_the_monitor_ends_the_workers_and_is_raised(error):
    def watch(run):
        with run.paused():
            raise error

    before = multiprocessing.active_children()
    with pytest.raises(type(error)) as caught:
        watched(count_until_stopped, torch.zeros(2, 2), watch)
    assert caught.value is error and set(multiprocessing.active_children()) <= set(before)


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: os.kill(os.getpid(), signal.SIGKILL)])
def test_a_failure_during_a_pause_ends_the_run_even_if_the_monitor_catches_it(fault):
    def work(worker):
        wait_until(worker.model.all)
        fault()

    def watch(run):
        model.fill_(1)
        with pytest.raises(torchshare.WorkerError):
            pause(run)

    model = torch.zeros(1)
    with pytest.raises(torchshare.WorkerError, match=r"worker 0 (raised Zero|was killed)"):
        watched(work, model, watch, workers=1)


def test_a_run_cannot_be_paused_after_its_monitor_has_returned():
    runs = []
    watched(lambda _: None, Tiny(), runs.append)
    with pytest.raises(torchshare.TorchShareError, match="only inside"):
        pause(runs[-1])


def test_the_monitor_can_load_a_checkpoint_into_the_running_workers():
    model = Tiny()
    optimizer = optim.Adam(model.parameters())
    run_steps(model, optimizer, range(3))
    saved, loaded_at = copy.deepcopy([model.state_dict(), optimizer.state_dict()]), []

    def work(worker):
        while not worker.stopping:
            run_steps(worker.model, worker.optimizer, [5])
            worker.report()

    def watch(run):
        with run.paused():
            if not loaded_at:
                model.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
                loaded_at.append(run.count)
            elif run.count > loaded_at[0] + 1:
                run.stop()
                loaded_at.append(run.count)

    watched(work, model, watch, optimizer=optimizer, workers=1)
    assert optimizer.state[model.table.weight]["step"] == 3 + loaded_at[-1] - loaded_at[0]


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda model, _: model.double(), r"replaced model\.table\.weight"),
        (lambda _, optimizer: next(iter(optimizer.state.values())).pop("step"), "replaced Adam's step"),
        (lambda _, optimizer: optimizer.add_param_group({"params": [torch.ones(1)]}), "parameter group"),
        (lambda _, optimizer: optimizer.param_groups[0].update(lr=print), "'lr' to a builtin"),
    ],
)
def test_a_change_that_cannot_reach_the_workers_is_an_error(change, text):
    model = Tiny()
    optimizer = optim.Adam(model.parameters())
    with pytest.raises(torchshare.TorchShareError, match=text):
        watched(
            lambda _: threading.Event().wait(), model, lambda _: change(model, optimizer), optimizer=optimizer
        )


@pytest.mark.parametrize("kind", [CountsInPython, CountsInGroup, ReplacesState])
def test_the_last_checkpoint_has_the_state_that_is_no_tensor_updated_in_place(kind):
    def save(_):
        checkpoints.append(copy.deepcopy(optimizer.state_dict()))

    model, plain_model, checkpoints = Tiny(), Tiny(), []
    optimizer, plain = kind(model.parameters(), 0.1), kind(plain_model.parameters(), 0.1)
    watched(train, model, save, args=(range(4),), optimizer=optimizer, workers=1)
    run_steps(plain_model, plain, range(4))
    expected = plain.state_dict()
    torch.testing.assert_close(checkpoints[-1]["state"][0], expected["state"][0], rtol=0, atol=0)
    assert checkpoints[-1]["param_groups"] == expected["param_groups"]


def test_a_setting_that_the_monitor_changes_is_not_taken_for_a_workers_own_state():
    def work(worker):
        wait_until(lambda: worker.optimizer.step() or worker.optimizer.param_groups[0]["decay"] > 0)

    def watch(_):
        optimizer.param_groups[0]["decay"] += 1
        calls.append(None)

    model, calls = Tiny(), []
    optimizer = Lion([{"params": model.parameters(), "decay": 0}], 0.1)
    watched(work, model, watch, optimizer=optimizer)
    assert optimizer.param_groups[0]["decay"] == len(calls)


def test_a_buffer_that_the_monitor_rebinds_stays_shared():
    def work(worker):
        wait_until(lambda: worker.report() or worker.stopping)
        worker.model.total.add_(10)

    def watch(run):
        if not model.total.any():
            with run.paused():
                model(1)
                run.stop()

    model = Rebinding()
    watched(work, model, watch, workers=1)
    assert model.total.tolist() == [11, 11]
    with pytest.raises(torchshare.TorchShareError, match=r"monitor has replaced model\.total"):
        watched(lambda _: threading.Event().wait(), model, lambda _: model(torch.ones(3, 2)))


def test_a_pause_shows_a_buffer_that_the_only_worker_rebinds():
    def watch(run):
        with run.paused():
            seen.append(model.total[0] == run.count)
        if run.count > 3:
            run.stop()

    model, seen = Rebinding(), []
    watched(lambda w: wait_until(lambda: w.model(1) or w.report() or w.stopping), model, watch, workers=1)
    assert len(seen) > 1 and all(seen)


def test_the_last_call_may_convert_the_model():
    model = Tiny()
    watched(lambda _: None, model, lambda _: model.double(), monitor_every=WAIT_S)
    assert model.table.weight.dtype == torch.float64


@pytest.mark.parametrize("reads_stopping", [False, True])
def test_a_stop_that_no_worker_looks_for_is_named(reads_stopping, monkeypatch):
    def work(worker):
        if reads_stopping:
            assert not worker.stopping
        worker.report()
        wait_until(lambda: worker.model.item() > 3)

    def watch(run):
        if run.count:
            run.stop()
            model.add_(1)

    monkeypatch.setattr(crew, "_UNREAD_STOP_S", 0)
    model = torch.zeros(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        watched(work, model, watch, workers=1)
    assert sum("if worker.stopping: break" in str(each.message) for each in caught) == (not reads_stopping)
