"""Functions and classes among a new process's start-up data: by value where the child cannot import them."""

import multiprocessing
import sys
import textwrap
import threading

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support import TIMEOUT, run_command, run_script

CONTEXT = multiprocessing.get_context("forkserver")
FLAVOUR = "as imported"


def flavour():
    return FLAVOUR


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_closure_shares_its_objects_with_the_arguments(method, monkeypatch):
    context = multiprocessing.get_context(method)
    queue, weights, notes = context.Queue(), torch.zeros(2), []
    monkeypatch.setattr(sys.modules[__name__], "FLAVOUR", "changed")

    def target(same_notes, named, scale=lambda x: x * 3):
        weights.add_(scale(1))
        queue.put((same_notes is notes, named is flavour, named()))

    process = context.Process(target=target, args=(notes, flavour))
    process.start()
    assert queue.get(timeout=TIMEOUT) == (True, True, "as imported")
    process.join(TIMEOUT)
    assert weights.tolist() == [3, 3] and process.exitcode == 0


def test_a_loader_takes_a_local_dataset_a_transform_and_a_collate_fn():
    class Squares(torch.utils.data.Dataset):
        def __init__(self, transform):
            super().__init__()
            self.transform = transform

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.transform(index)

    power = 2
    loader = DataLoader(
        Squares(lambda x: x**power),
        batch_size=2,
        num_workers=1,
        collate_fn=lambda batch: torch.tensor(batch) + 1,
        worker_init_fn=lambda _: torch.manual_seed(0),
        multiprocessing_context=CONTEXT,
        timeout=TIMEOUT,
    )
    assert [batch.tolist() for batch in loader] == [[1, 2], [5, 10]]


def test_what_cannot_be_pickled_is_blamed_and_not_a_lambda_beside_it():
    process = CONTEXT.Process(target=lambda _: None, args=({"guard": threading.Lock()},))
    with pytest.raises(TypeError, match=r"_thread\.lock") as caught:
        process.start()
    assert "['guard']" in "".join(getattr(caught.value, "__notes__", [])) + str(caught.value)


PROGRAM = """
    import collections, multiprocessing, os, torch, torchshare

    def top_level():
        return PID

    PID = os.getpid()
    if __name__ == "__main__":
        Pair = collections.namedtuple("Pair", "total pid")
        STEP, counter = 2, torch.zeros(1)

        class Net(torch.nn.Linear):
            def forward(self, x):
                return helper(x)

        def helper(x):
            return x + STEP

        def work(net, queue, depth):
            counter.add_(1)
            if depth:
                child = multiprocessing.get_context("spawn").Process(target=work, args=(net, queue, 0))
                child.start()
                child.join()
            else:
                queue.put(Pair(net(torch.ones(1)), top_level()))

        context = multiprocessing.get_context("forkserver")
        queue = context.Queue()
        process = context.Process(target=work, args=(Net(1, 1), queue, 1))
        process.start()
        pair = queue.get(timeout=80)
        process.join()
        assert type(pair) is Pair and pair.total.item() == 3 and counter.item() == 2
        print("the sender's globals" if pair.pid == PID else "its own globals")
"""


@pytest.mark.slow
def test_what_a_scripts_guard_defines_goes_by_value_and_the_rest_by_name():
    assert run_script(PROGRAM).stdout == "its own globals\n"


def test_all_that_a_notebook_defines_goes_by_value():
    """Like a notebook, `python -c` has a main module that no child can import."""
    assert run_command([sys.executable, "-c", textwrap.dedent(PROGRAM)]).stdout == "the sender's globals\n"


NOTEBOOK = """
    import functools, multiprocessing, threading, torchshare

    @functools.lru_cache(maxsize=7)
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    class Cached:
        @functools.cache
        def method(self):
            return fibonacci(10)

        @functools.cached_property
        def value(self):
            return self.method()

    def work(cached, function):
        print(cached.value, vars(cached), function is fibonacci, function.cache_info().maxsize)

    class Locked(Cached):
        lock = threading.Lock()

    GUARD = threading.Lock()

    def guarded():
        with GUARD.get(), Locked.lock.get():
            print("entered")

    def closure(held):
        return lambda: held

    def run(target, *args):
        process = multiprocessing.get_context("forkserver").Process(target=target, args=args)
        try:
            process.start()
        except TypeError as error:
            print(error, flush=True)
        else:
            process.join()

    multiprocessing.set_forkserver_preload(["torchshare"])
    run(work, Cached(), fibonacci)
    run(id, Locked())
    run(closure(GUARD))
    Locked.lock = torchshare.Local(threading.Lock)
    run(guarded)
    GUARD = torchshare.Local(threading.Lock)
    run(guarded)
"""


def test_a_notebooks_caches_go_by_value_and_what_cannot_go_raises_in_the_parent():
    result = run_command([sys.executable, "-c", textwrap.dedent(NOTEBOOK)])
    cached, *errors, remedied = result.stdout.splitlines()
    assert (cached, remedied) == ("55 {'value': 55} True 7", "entered"), result.stderr
    for error, path in zip(errors, ["Locked.lock", "the variable 'held'", "the global 'GUARD'"], strict=True):
        assert f"It is at {path}" in error and "torchshare.Local(factory)" in error
