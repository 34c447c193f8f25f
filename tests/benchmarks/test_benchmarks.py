"""The benchmark runs and checks what arrives, and the docs show what its JSON holds. Nothing is timed."""

import json
import mmap
import os
import re
import signal
import sys
import time

import psutil
import pytest
import torch

from benchmarks import footprint, machine, runner
from benchmarks.cases import MIB, Case, Ratio, WrongResult
from benchmarks.processes import FORK, start
from benchmarks.report import __main__ as report
from benchmarks.report import pages, plot, tables
from benchmarks.report.results import Results
from benchmarks.transport import payloads, traffic
from tests.support import ROOT, eventually, needs_heap, run_command


def run_benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    return run_command(command, cwd=ROOT, check=False, timeout=400)


@pytest.mark.slow
@needs_heap
@pytest.mark.timeout(420)
def test_a_quick_run_fills_every_part_of_the_docs(tmp_path):
    done = run_benchmark("--quick", "--out", tmp_path / "run.json")
    assert done.returncode == 0, done.stdout + done.stderr
    results = report.read(tmp_path / "run.json")
    assert {row.suite for row in results.rows} == set(runner.SUITES)
    assert [
        (row.name, title) for row in results.rows for title in row.ratios if not row.quotients(title)
    ] == []
    assert [name for name, part in pages.PARTS.items() if not all(part(results))] == []
    assert "no measurement" in report.why_unfit(results)
    plot.draw(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_suite_that_fails_costs_no_other_results(tmp_path):
    path = tmp_path / "run.json"
    earlier = {"machine": machine.description(), "quick": True, "suites": {"programs": {}}}
    path.write_text(json.dumps(earlier))
    done = run_benchmark("--quick", "--only", "latency/nothing,queue/idle", "--out", path)
    assert done.returncode == 1
    assert "there is no case 'nothing', only round-trip" in done.stdout
    assert list(json.loads(path.read_text())["suites"]) == ["programs", "queue"]


def page(name):
    return (ROOT / name).read_text()


@pytest.mark.parametrize("name", report.PAGES)
def test_the_docs_show_the_published_run(name):
    results = report.read(report.PUBLISHED)
    assert page(name) == pages.fill(page(name), results), "run `python -m benchmarks.report`"
    assert report.why_unfit(results) == ""


def test_the_performance_page_has_a_place_for_every_part():
    marked = re.findall(r"<!-- results: (.*) -->", page("docs/performance.md"))
    assert sorted(marked) == sorted(pages.PARTS.keys() - {"headline"})


@pytest.mark.parametrize("payload", [payloads.Dense(MIB), payloads.Array(MIB)])
@pytest.mark.parametrize("position", [0, 100 * payloads.FLOATS_A_PAGE, -1])
def test_one_wrong_page_is_caught(payload, position):
    message = payload.make(7)
    assert payload.read(message) == 7
    message[position] = 6
    with pytest.raises(WrongResult):
        payload.read(message)


def test_wrong_indices_and_sizes_are_caught():
    payload = payloads.Coo(1000)
    matrix = payload.make(7)
    matrix._indices()[-1, -1] = 0
    with pytest.raises(WrongResult, match="indices"):
        payload.read(matrix)
    with pytest.raises(WrongResult, match="arrived as"):
        payloads.Dense(MIB).read(torch.ones(3))


@pytest.mark.parametrize("stamps", [[0, 1, 1], [0, 1, 3]])
def test_a_repeated_or_lost_message_is_caught(stamps):
    payload = payloads.Dense(64)
    with pytest.raises(WrongResult, match="in the place of message 2"):
        traffic.consume(map(payload.make, stamps).__next__, payload, 0.01)


def test_a_trial_that_goes_wrong_is_recorded_and_the_others_go_on():
    trials = {
        "right": lambda: {"seconds": 1.0, "checksum": 5.0},
        "wrong": lambda: {"seconds": 1.0, "checksum": 6.0},
        "raises": lambda: {"seconds": 1 / 0},
        "loses its producer": lambda: (start(lambda: 1 / 0), time.sleep(60)),
    }
    record = runner.Record(Case("case", "A case", trials))
    for number in range(2):
        record.run_round(number)
    assert record.peers == {"right": {"seconds": [1.0, 1.0]}}
    assert record.errors == {
        "wrong": "its checksum is 6.0, and that of an earlier trial was 5.0",
        "raises": "ZeroDivisionError: division by zero",
        "loses its producer": "its process was killed",
    }


def test_a_trial_leaves_no_process_and_cannot_hang():
    pid = runner.run_trial(lambda: {"pid": start(signal.pause).pid})["pid"]
    eventually(lambda: not is_running(pid))
    with pytest.raises(runner.Failed, match="no result in"):
        runner.run_trial(signal.pause, time_out=0.1)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def run_of(errors=None, **seconds):
    ratio = Ratio("gain", ["one", "other"], "ours", at_least=6)._asdict()
    peers = {peer: {"seconds": rounds} for peer, rounds in seconds.items()}
    case = {"title": "A case", "ratios": [ratio], "peers": peers, "errors": errors or {}}
    return Results({"machine": "a machine", "quick": False, "suites": {"suite": {"case": case}}})


def test_a_ratio_takes_the_faster_rival_of_each_round():
    results = run_of(ours=[1, 2, 1], one=[8, 8, 5], other=[9, 6, 70])
    assert results.rows[0].quotients("gain") == [8, 3, 5]
    assert "| 5.00x (3.00\N{EN DASH}8.00) | 6 or more: MISSED |" in tables.summary(results)
    assert report.why_unfit(results) == ""


def test_a_run_in_which_a_rival_failed_gives_no_ratio_and_is_not_published():
    results = run_of({"other": "it broke"}, ours=[1], one=[8])
    assert results.rows[0].quotients("gain") == []
    assert "suite/case, other: it broke" in report.why_unfit(results)


def growth_with_a_family():
    """A child has 32 MiB that its own child inherits, and a file of 64 MiB that neither has mapped."""
    ready, around = FORK.Event(), footprint.forked_from()

    def family():
        private = mmap.mmap(-1, 32 * MIB, mmap.MAP_PRIVATE)
        private.write(bytes(32 * MIB))
        os.posix_fallocate(os.memfd_create("unmapped"), 0, 64 * MIB)
        if os.fork() == 0:
            ready.set()
        signal.pause()

    before = footprint.memory_of(around)
    child = start(family)
    ready.wait()
    with footprint.stopped(child.pid) as pids:
        return {"processes": len(pids), "bytes": footprint.memory_of(around + pids) - before}


@pytest.mark.slow
def test_each_page_of_a_program_counts_once():
    """It needs a new interpreter, since other tests' processes share pages with this one."""
    script = f"import {__name__} as test; print(*test.runner.run_trial(test.growth_with_a_family).values())"
    processes, grown = map(int, run_command([sys.executable, "-c", script], cwd=ROOT).stdout.split())
    assert processes == 2 and 96 * MIB <= grown < 112 * MIB
