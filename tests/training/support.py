"""Models, loops and child programs for the training tests."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
import torch
from torch import nn

import torchshare
from tests.support import ROOT, run_command

WAIT_S = 120
START_METHODS = pytest.mark.parametrize("start_method", ["fork", "forkserver"])


class Tiny(nn.Module):
    """Has a parameter that never gets a gradient, and one that gets its first at the third step."""

    def __init__(self, sparse=False):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.table = nn.Embedding(12, 4, sparse=sparse)
        self.late = nn.Embedding(12, 4, sparse=sparse)
        self.unused = nn.Embedding(2, 2, sparse=sparse)
        for parameter in self.parameters():
            nn.init.normal_(parameter, generator=generator)

    def forward(self, rows, step):
        return self.table(rows) + (self.late(rows) if step >= 2 else 0)


class Rebinding(nn.Module):
    def __init__(self, persistent=True):
        super().__init__()
        self.register_buffer("total", torch.zeros(2), persistent)

    def forward(self, x):
        self.total = self.total + x


def run(fn, model=None, **options):
    return torchshare.hogwild(
        fn, Tiny() if model is None else model, **{"workers": 2, "start_method": "fork"} | options
    )


def watched(fn, model, monitor, **options):
    return run(fn, model, monitor=monitor, **{"monitor_every": 0.005, "timeout": WAIT_S} | options)


def pause(run):
    with run.paused():
        pass


def run_steps(model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        rows, targets = torch.randint(12, (6,), generator=generator), torch.randn(6, 4, generator=generator)
        optimizer.zero_grad()
        (model(rows, step) - targets).square().mean().backward()
        optimizer.step()


def train(worker, steps):
    run_steps(worker.model, worker.optimizer, steps)


def take_turns(worker, turn, steps):
    for step in worker.shard(range(steps)):
        wait_until(lambda step=step: turn.item() == step)
        run_steps(worker.model, worker.optimizer, [step])
        turn.add_(1)


def assert_same_weights(actual, expected, **tolerance):
    torch.testing.assert_close(
        actual.state_dict(), expected.state_dict(), **tolerance or {"rtol": 0, "atol": 0}
    )


def wait_until(condition):
    deadline = time.monotonic() + WAIT_S
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def program(command, variables=None, **options):
    """A program in a session of its own, none of which outlives the block."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    environment = os.environ | {"PYTHONPATH": path} | (variables or {})
    with subprocess.Popen(
        list(map(str, command)), env=environment, start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                running = process.poll() is None  # torchrun's ranks have sessions of their own
                for child in psutil.Process(process.pid).children(recursive=True) if running else ():
                    child.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def source(code):
    """A command whose __main__ has no file, as a notebook's has none."""
    return [sys.executable, "-c", textwrap.dedent(code)]


def _without_gloo(output):
    """Some versions of torch print a line for each process group."""
    return "".join(line for line in output.splitlines(True) if not line.startswith("[Gloo]"))


def finish(process):
    output, errors = process.communicate(timeout=WAIT_S)
    assert process.returncode == 0, errors
    return _without_gloo(output)


def output_of(command, **options):
    return _without_gloo(run_command(command, timeout=WAIT_S, **options).stdout)
