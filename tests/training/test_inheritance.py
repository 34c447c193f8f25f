"""A worker that is not forked has the parent's settings and globals."""

import contextlib
import contextvars
import multiprocessing
import os
import queue
import random
import sys
import threading
from dataclasses import MISSING
from os import environ
from random import random as draw

import numpy
import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

import torchshare
from tests.support import run_script

from .support import START_METHODS, run

LOCK = threading.Lock()
QUEUE = multiprocessing.get_context("fork").SimpleQueue()
LOG = None
TASKS, CHOICE, SOURCE = queue.Queue(), contextvars.ContextVar("choice"), open(__file__, "rb", 0)  # noqa: SIM115
RATE = 0.1


class Config:
    rate = 0.1

    def scale(self):
        return 1


def unforked(fn):
    return run(fn, workers=1, start_method="forkserver")[0]


def read_settings(_=None):
    backends = torch.backends
    precisions = [backends, backends.cuda.matmul, backends.cudnn, backends.mkldnn]
    precisions += [getattr(each, op, None) for each in precisions[2:] for op in ("conv", "rnn")]
    return [
        [getattr(each, "fp32_precision", None) for each in precisions],
        backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        backends.cuda.flash_sdp_enabled(),
        backends.cudnn.benchmark,
        (torch.ones(1, 1) @ torch.ones(1, 1)).dtype,
        torch.ones(1).is_inference(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        backends.mha.get_fastpath_enabled(),
        torch.sparse.check_sparse_tensor_invariants.is_enabled(),
        numpy.geterr(),
        torch.tensor(1e-40, dtype=torch.float32).item(),
    ]


def change_switches(_):
    torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.use_deterministic_algorithms(True)
    torch.set_flush_denormal(True)
    torch.backends.mha.set_fastpath_enabled(False)
    torch.sparse.check_sparse_tensor_invariants.enable()
    numpy.seterr(divide="raise")


def mix_precisions(_):
    if hasattr(torch.backends, "fp32_precision"):
        torch.backends.fp32_precision = "tf32"
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        torch.backends.mkldnn.rnn.fp32_precision = "bf16"


def enter_modes(stack):
    stack.enter_context(torch.autocast("cpu"))
    stack.enter_context(torch.inference_mode())


@pytest.mark.slow
def test_torchs_settings():
    def change_and_compare(_):
        for change in (enter_modes, change_switches, mix_precisions):
            with contextlib.ExitStack() as stack:
                change(stack)
                assert unforked(read_settings) == read_settings(), change

    run(change_and_compare, workers=1)  # in a process of its own, whose settings need not be restored


def test_globals_and_class_attributes_are_as_at_the_call(monkeypatch):
    monkeypatch.setitem(globals(), "RATE", 0.5)
    monkeypatch.setattr(Config, "rate", 0.25)
    monkeypatch.setattr(Config, "scale", lambda _: 2)
    assert unforked(lambda _: (globals()["RATE"], Config.rate, Config().scale())) == (0.5, 0.25, 2)


@START_METHODS
def test_a_librarys_globals_are_the_workers_own(start_method):
    def work(_):
        random.seed(1)
        return environ is os.environ, MISSING is sys.modules["dataclasses"].MISSING, draw()

    assert run(work, workers=1, start_method=start_method) == [(True, True, random.Random(1).random())]


def test_a_global_that_cannot_be_pickled_is_the_workers_own_if_its_import_makes_the_same():
    assert unforked(lambda _: LOCK.acquire()) is True


@pytest.mark.parametrize(
    ("change", "read"),
    [
        (lambda: TASKS.put(1), lambda _: TASKS.qsize()),
        (lambda: CHOICE.set(1), lambda _: CHOICE.get(0)),
        (lambda: SOURCE.read(1), lambda _: SOURCE.tell()),
    ],
)
def test_such_a_global_raises_once_the_parent_has_changed_its_state(change, read):
    assert unforked(read) == 0
    change()
    with pytest.raises(torchshare.WorkerError, match="could not be sent"):
        unforked(read)


@pytest.mark.parametrize(
    ("name", "use"), [("LOG", lambda _: LOG and LOG.write("x")), ("QUEUE", lambda _: QUEUE.put(1))]
)
def test_any_other_such_global_raises_if_it_is_used(name, use, monkeypatch, tmp_path):
    with open(tmp_path / "log", "w") as log:
        monkeypatch.setitem(globals(), "LOG", log)
        assert unforked(lambda worker: worker.rank and use(worker)) == 0
        with pytest.raises(torchshare.WorkerError, match=f"the global {name} could not be sent"):
            unforked(use)


@pytest.mark.slow
def test_a_tensor_that_pickling_leaves_out_is_shared_all_the_same():
    """Its holder cannot be pickled, goes by name, or makes a new tensor as it is loaded."""
    source = """
        import enum, torch, torchshare

        class Single:
            def __reduce__(self):
                return "single"

        class Remakes:
            def __getstate__(self):
                return 1

            def __setstate__(self, _):
                self.count = torch.zeros(1)

        class Kinds(enum.Enum):
            ONE = 1

        teacher = torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1))
        single, remakes = Single(), Remakes()
        single.count, remakes.count, Kinds.ONE.count = (torch.zeros(1) for _ in range(3))

        def count(_):
            counts = teacher.bias.data, single.count, remakes.count, Kinds.ONE.count
            return [each.add_(1).item() for each in counts]

        if __name__ == "__main__":
            teacher.bias.data.zero_()
            for time, method in enumerate(["forkserver", "fork", "forkserver"], 1):
                [counts] = torchshare.hogwild(count, torch.ones(1), workers=1, start_method=method)
                assert counts == [time] * 4, (method, counts)
            assert count(None) == [4] * 4
    """
    run_script(source)


@START_METHODS
def test_hooks_of_all_modules_and_optimizers_run_once(start_method):
    def step(worker):
        worker.model(torch.ones(1)).backward()
        worker.optimizer.step()

    def add(amount):
        return lambda *_: calls.add_(amount) and None

    calls, model = torch.zeros(()), torch.nn.Linear(1, 1)
    with register_module_forward_hook(add(1)), register_optimizer_step_post_hook(add(10)):
        run(step, model, workers=1, optimizer=torch.optim.SGD(model.parameters()), start_method=start_method)
    assert calls == 11
