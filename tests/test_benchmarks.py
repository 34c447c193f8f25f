"""The transport benchmark runs, checks what arrives, and judges its targets. No timing is asserted."""

import json
import sys
from contextlib import closing

import pytest
import torch

from benchmarks.transport import links, payloads, report, runner, suites
from benchmarks.transport.trial import MIB, Message, Outcome, Trial, WrongMessage

from .support import ROOT, needs_heap, run_command


def run_benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks.transport", *map(str, arguments)]
    return run_command(command, cwd=ROOT, check=False, timeout=170)


@needs_heap
def test_a_quick_run_reports_every_suite(tmp_path):
    rows = "csr-1k,loader,ints-pipe,dense-16MiB,idle-dense-4KiB,cap-16MiB,import,shared,dense-64B"
    peers = "torchshare,torch-fd,memcpy"
    done = run_benchmark("--quick", "--rows", rows, "--peers", peers, "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "transport: heap\n" in done.stdout

    results = json.loads((tmp_path / "transport.json").read_text())["suites"]
    assert list(results) == [suite.name for suite in suites.SUITES]
    for name in results:
        assert f"## {name}: " in done.stdout
    row = results["table"]["rows"]["csr-1k"]
    (target,) = row["targets"]
    assert target["measured"] == row["cells"]["torch-fd"]["median"] / row["cells"]["torchshare"]["median"]
    assert target["status"] == ("met" if target["measured"] >= 6 else "MISSED")
    assert {target["status"] for target in results["sizes"]["rows"]["dense-64B"]["targets"]} == {
        "not measured"
    }
    for plot in ("headline", "sizes", "kinds", "latency", "memory"):
        assert (tmp_path / f"{plot}.png").read_bytes().startswith(b"\x89PNG")


def test_peers_that_repack_deliver_the_same_messages():
    if reason := runner.why_unavailable("tensordict-fs"):
        pytest.skip(reason)
    row = suites.SMALL_COO.row("throughput", ["numpy", "tensordict-fs"])
    with closing(runner.Runner()) as turns:
        cells = turns.run_row(row, rounds=2, seconds=0.005)
    assert {column: (cell.error, len(cell.rounds)) for column, cell in cells.items()} == {
        "numpy": ("", 2),
        "tensordict-fs": ("", 2),
    }


def test_a_choice_that_matches_nothing_is_an_error():
    done = run_benchmark("--rows", "nothing")
    assert done.returncode == 1
    assert "no row matches" in done.stderr


@pytest.mark.parametrize("position", [0, 100 * payloads.FLOATS_A_PAGE, -1])
def test_one_wrong_page_is_caught(position):
    payload = payloads.Dense(MIB)
    tensor = payload.make(7)
    assert payload.read(tensor) == 7
    tensor[position] = 6
    with pytest.raises(WrongMessage):
        payload.read(tensor)


def test_wrong_indices_and_sizes_are_caught():
    payload = payloads.Coo(1000)
    matrix = payload.make(7)
    matrix._indices()[-1, -1] = 0
    with pytest.raises(WrongMessage, match="indices"):
        payload.read(matrix)
    with pytest.raises(WrongMessage, match="arrived as"):
        payloads.Dense(MIB).read(torch.ones(3))


def test_a_repeated_message_is_caught():
    link = links.NoSend(Trial("throughput", "no-send", Message("dense", 64)))
    link.run(3)
    link.codec.make = lambda stamp: link.codec.payload.make(3)
    with pytest.raises(WrongMessage, match="repeated"):
        link.run(3)


@pytest.mark.parametrize(
    ("file_system", "figure", "status"),
    [
        ([Outcome([9.0])], 8.0, "met"),
        ([Outcome([1.0]), Outcome([5.0]), Outcome([70.0])], 5.0, "MISSED"),
        ([Outcome([], error="it broke")], None, "not measured"),
    ],
)
def test_a_target_is_judged_against_the_faster_strategy(file_system, figure, status):
    row = suites.DICT.row("throughput", [], suites.faster_than("torch", suites.TORCH, 6))
    rounds = {"torchshare": [Outcome([1.0])], "torch-fd": [Outcome([8.0])], "torch-fs": file_system}
    (verdict,) = report.Result(row, {peer: runner.Cell(rounds[peer]) for peer in rounds}).verdicts()
    assert (verdict.figure, verdict.status) == (figure, status)
