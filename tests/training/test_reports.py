"""`worker.report()`: the bar, many names, and signal handlers."""

import multiprocessing
import os
import pty
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torchshare._training import reports

from .support import WAIT_S, Tiny, run, wait_until, watched


def report(worker):
    for step in range(500):
        worker.report(2, loss=torch.tensor(step / 4, requires_grad=True) * 1)


def test_reports_feed_one_bar_on_a_terminal(monkeypatch):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as screen, open(terminal, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        run(report, progress=False)
        print("start", file=terminal, flush=True)
        run(report, progress=2000)
        shown = b""
        while shown.count(b"\n") < 2:
            shown += screen.read(4096)
    assert shown.startswith(b"start")
    assert re.search(rb"100% \|#+\| 2,000/2,000 \[\S+, \S+ it/s, loss=124.8\]\S*\r\n$", shown)


def test_the_bar_is_quiet_without_a_terminal(capfd):
    run(report)
    assert capfd.readouterr() == ("", "")


def test_control_characters_in_metrics_do_not_reach_the_terminal(monkeypatch):
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as screen, open(terminal, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        run(lambda worker: worker.report(**{"a\x1b[2J": "b\x07"}), workers=1)
        shown = b""
        while b"\n" not in shown:
            shown += screen.read(4096)
    assert b"a [2J=b ]" in shown and b"\x07" not in shown


@pytest.mark.parametrize("names", [10_000, 80_000])
def test_the_work_is_in_proportion_to_the_number_of_names(names):
    def work(worker):
        handled, add = [], reports.Totals.add
        reports.Totals.add = lambda totals, entries: (
            handled.append(sum(map(len, entries))),
            add(totals, entries),
        )
        for number in range(names):
            worker.report(**{f"name {number}": number})
        return sum(handled)

    seen = {}
    [handled_bytes] = watched(
        work, Tiny(), lambda run: seen.update(run.metrics), workers=1, monitor_every=WAIT_S
    )
    assert seen == {f"name {number}": number for number in range(names)}
    assert 0 < handled_bytes < 400 * names


def test_every_report_from_a_signal_handler_counts():
    def work(worker):
        alarms = []
        signal.signal(signal.SIGALRM, lambda *_: (alarms.append(1), worker.report(1000, alarm=1)))
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        steps = 0
        while len(alarms) < 300:
            worker.report(loss=0.5)
            steps += 1
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        return steps + 1000 * len(alarms)

    def watch(run):
        with run.paused():
            counts.append(run.count)

    counts = []
    assert watched(work, Tiny(), watch, workers=1) == counts[-1:]


def report_in_handler(worker):
    signal.signal(signal.SIGUSR1, lambda *_: worker.report(0))
    signal.raise_signal(signal.SIGUSR1)


def report_in_thread(worker):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(worker.report, 0).result()


@pytest.mark.parametrize("report_aside", [report_in_handler, report_in_thread])
def test_a_report_from_beside_the_loop_neither_waits_nor_pauses_in_mid_step(report_aside):
    def work(worker):
        worker.report()
        while not worker.stopping:
            worker.model[0] += 1
            report_aside(worker)
            worker.model[1] += 1
            worker.report()

    def watch(run):
        with run.paused():
            between_steps.append(bool(model[0] == model[1]))
        if len(between_steps) == 20:
            run.stop()

    model, between_steps = torch.zeros(2), []
    watched(work, model, watch, workers=1)
    assert all(between_steps)


def test_what_a_handler_raises_during_a_pause_comes_after_it_and_later_pauses_hold():
    def interrupt(*_):
        model[1] = 1
        raise TimeoutError

    def work(worker):
        signal.signal(signal.SIGUSR1, interrupt)
        caught = 0
        while not worker.stopping:
            try:
                worker.model[0] += 1
                worker.report()
            except TimeoutError:
                caught += 1
        return caught

    def watch(run):
        with run.paused():
            before = model[0].item()
            if not held:
                [worker] = set(multiprocessing.active_children()) - others
                os.kill(worker.pid, signal.SIGUSR1)
                wait_until(lambda: model[1])
            time.sleep(0.02)
            held.append(model[0].item() == before)
        if len(held) == 4:
            run.stop()

    model, held, others = torch.zeros(2, dtype=torch.int64), [], set(multiprocessing.active_children())
    assert watched(work, model, watch, workers=1) == [1] and all(held)
