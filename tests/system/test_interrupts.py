"""A real signal handler's exception is told from any other, whatever form the handler has."""

import ast
import functools
import gc
import signal
import sys

import numpy
import pytest
import torch

import torchshare
from tests.support import ROOT, needs_heap
from torchshare._system import interrupts


def plain(number, frame):
    raise TimeoutError


def replaces_itself(*_):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


def deletes_its_arguments(number, frame):
    del number, frame
    raise TimeoutError


def closure_that_deletes_its_arguments(text):
    def handler(number, frame):
        del number, frame
        raise TimeoutError(text)

    return handler


class Forgetful:
    def __call__(self, number, frame):
        del number, frame
        raise TimeoutError


class Watchdog:
    def __call__(self, *arguments):
        raise TimeoutError

    def fire(self, reason, number, frame):
        raise TimeoutError(reason)


@pytest.fixture
def handle():
    before = signal.getsignal(signal.SIGUSR1)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize(
    "handler",
    [
        plain,
        replaces_itself,
        deletes_its_arguments,
        closure_that_deletes_its_arguments("slow"),
        functools.partial(deletes_its_arguments),
        Forgetful(),
        Watchdog(),
        functools.partial(Watchdog().fire, "slow"),
        torch.no_grad()(plain),
    ],
)
def test_a_handlers_exception_is_not_suppressed(handler, handle):
    handle(handler)
    with pytest.raises(TimeoutError), interrupts.suppress(OSError):
        signal.raise_signal(signal.SIGUSR1)


def test_an_error_that_only_resembles_one_is_suppressed(handle):
    @torch.no_grad()
    def fails(*_):
        raise TimeoutError

    handle(torch.no_grad()(plain))
    finished = []
    for arguments in (), (sys._getframe(),):
        with interrupts.suppress(OSError):
            fails(*arguments)
        finished.append(arguments)
    assert len(finished) == 2


def test_the_package_suppresses_no_class_that_a_handler_is_likely_to_raise():
    calls = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in (ROOT / "torchshare").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) == "contextlib.suppress"
        and {"Exception", "BaseException", "OSError", "RuntimeError"} & set(map(ast.unparse, node.args))
    ]
    assert calls == []


@needs_heap
@pytest.mark.parametrize("make", [torchshare.freeze, torchshare.Latest, lambda _: torchshare.Local(list)])
def test_dropping_a_result_runs_no_python_code_in_which_a_handlers_exception_would_be_lost(make):
    kept, calls = [make(numpy.ones(3))], []
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_qualname))
    try:
        kept.clear()
    finally:
        sys.setprofile(None)
    assert calls == []
