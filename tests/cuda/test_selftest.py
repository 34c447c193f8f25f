import sys

import pytest

from torchshare._commands.selftest import cuda as selftest
from torchshare._commands.selftest.cuda import driver_checks, tensor_checks
from torchshare._commands.selftest.cuda.harness import expect

from . import on_hardware
from .simulation import in_child, needs_stand_in, python


def test_the_driver_half_passes_but_is_not_taken_for_the_whole(simulator):
    script = "import torch; torch.version.cuda = None\n"
    script += "from torchshare._commands.selftest.cuda import run; exit(run())"
    result = python("-c", script, simulator=simulator)
    *checks, last = result.stdout.splitlines()
    assert checks == [f"ok    driver: {name}" for name in driver_checks.CHECKS], result.stderr
    assert "this build of torch" in last and (result.returncode, result.stderr) == (1, "")


@needs_stand_in
def test_every_check_passes_on_the_stand_in():
    result = python("-m", "torchshare", "selftest", "--cuda")
    names = [f"driver: {name}" for name in driver_checks.CHECKS]
    names += [f"tensor: {name}" for name in tensor_checks.CHECKS]
    assert result.stdout.splitlines() == [f"ok    {name}" for name in names], result.stderr
    assert result.returncode == 0 and "simulated driver" not in result.stderr


def test_the_gpu_target_runs_on_after_a_failure_and_keeps_its_time_limits(monkeypatch, capfd):
    def step(name, code, limit_s=60):
        return on_hardware.Step(name, [sys.executable, "-c", code], limit_s)

    steps = [step("fails", "exit(3)"), step("hangs", "import signal; signal.pause()", 0.2), step("last", "")]
    monkeypatch.setattr(on_hardware, "BUILD", step("build", ""))
    monkeypatch.setattr(on_hardware, "CHECKS", steps)
    assert on_hardware.main() == 1
    summary = [line.partition(" after ")[0] for line in capfd.readouterr().out.splitlines()[-4:]]
    assert summary == ["build: passed", "fails: FAILED with status 3", "hangs: TIMED OUT", "last: passed"]


@pytest.mark.parametrize(
    ("check", "line", "status"),
    [
        (lambda _: expect("one", 2, 1), "FAIL  driver: it: AssertionError('one: expected 1, found 2')", 1),
        (driver_checks.CHECKS["reordered devices"], "skip  driver: it: it takes two GPUs", 0),
    ],
)
def test_a_failure_fails_the_run_and_a_skip_does_not(check, line, status, capfd, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPUS", "s")
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr(driver_checks, "CHECKS", {"it": check})
    monkeypatch.setattr(tensor_checks, "CHECKS", {})
    monkeypatch.setattr(selftest, "_START_METHOD", "fork")
    in_child(lambda: expect("the status", selftest.run(), status))
    assert capfd.readouterr().out == f"{line}\n"
