"""The methods of torchshare.Queue, with a heap and without one."""

import contextlib
import copy
import gc
import multiprocessing.queues
import multiprocessing.synchronize
import os
import pickle
import queue
import random
import signal
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import torchshare
from tests.support import TIMEOUT, eventually

pytestmark = pytest.mark.usefixtures("transport")
FORK = multiprocessing.get_context("fork")


class FailsToLoad:
    def __reduce__(self):
        return int, ("no number",)


def outcome(action, *arguments):
    try:
        return action(*arguments)
    except (queue.Empty, queue.Full) as error:
        return queue.Empty if isinstance(error, queue.Empty) else queue.Full


class Model(queue.Queue):
    def put_many(self, items, block):
        if 0 < self.maxsize < self.qsize() + len(items):
            raise queue.Full
        for item in items:
            self.put(item, block)

    def get_many(self, most, block):
        return [self.get(block) for _ in range(max(min(most, self.qsize()), 1))]


@pytest.mark.slow
@pytest.mark.parametrize("maxsize", [-1, 0, 1, 3, 20])
def test_random_calls_give_what_the_queue_of_threads_gives(maxsize, blocks):
    rng, model, real = random.Random(maxsize), Model(maxsize), torchshare.Queue(maxsize)

    def item():
        return rng.choice([None, rng.random(), rng.randbytes(int(2 ** rng.uniform(0, 17)))])

    calls = [
        lambda: ("put_nowait", item()),
        lambda: ("put", item(), True, rng.choice([0, -1, 1e-4])),
        lambda: ("put_many", [item() for _ in range(rng.randrange(5))], False),
        lambda: ("get_nowait",),
        lambda: ("get", True, rng.choice([0, 1e-4])),
        lambda: ("get_many", rng.randrange(1, 6), False),
        lambda: (rng.choice(["qsize", "empty", "full"]),),
    ]
    for _ in range(1000):
        name, *arguments = rng.choice(calls)()
        # Unlike multiprocessing's queue, that of threads refuses a negative time-out.
        for_model = [0 if argument == -1 else argument for argument in arguments]
        assert outcome(getattr(real, name), *arguments) == outcome(getattr(model, name), *for_model)
    assert outcome(real.get_many, 10**30, False) == outcome(model.get_many, 10**30, False)
    assert real.empty() and blocks() == 0


def test_a_time_out_is_kept():
    q = torchshare.Queue(1)
    for wait, error in (
        (lambda: q.get(timeout=0.12), queue.Empty),
        (lambda: q.put(2, timeout=0.12), queue.Full),
    ):
        start = time.monotonic()
        with pytest.raises(error):
            wait()
        assert time.monotonic() - start >= 0.12
        outcome(q.put_nowait, 1)
    assert q.get() == 1


def test_bad_arguments():
    q = torchshare.Queue[int](2)
    assert q.maxsize == 2 and repr(q) == "<torchshare.Queue maxsize=2 qsize=0>"
    with pytest.raises(TypeError):
        torchshare.Queue(1.5)
    with pytest.raises(TypeError):
        q.get(timeout="soon")
    with pytest.raises(ValueError, match="at least 1"):
        q.get_many(0)
    with pytest.raises(ValueError, match="can never be in a queue of maxsize 2"):
        q.put_many(range(3))
    for copier in copy.copy, pickle.dumps:
        with pytest.raises(torchshare.TorchShareError, match="cannot be copied or saved"):
            copier(q)
    assert q.empty()


def test_a_closed_queue_raises_value_error_also_in_a_thread_that_waits():
    q = torchshare.Queue()
    waiter = ThreadPoolExecutor(1).submit(q.get, timeout=TIMEOUT)
    q.close(), q.close(), q.cancel_join_thread(), q.join_thread()
    tensor = torch.ones(2)
    for call in (
        waiter.result,
        q.get,
        q.qsize,
        lambda: q.put(tensor),
        lambda: q.put_many([]),
        lambda: q.get_many(1),
    ):
        with pytest.raises(ValueError, match="is closed"):
            call()
    assert not tensor.is_shared()


def test_a_put_on_a_full_queue_moves_nothing():
    q, tensor = torchshare.Queue(2), torch.ones(2)
    q.put(0)
    with pytest.raises(queue.Full):
        q.put_many([tensor, tensor], False)
    q.put(1)
    for put in q.put_nowait, lambda item: q.put(item, timeout=0.01):
        with pytest.raises(queue.Full):
            put(tensor)
    assert not tensor.is_shared() and q.get_many(5) == [0, 1]


@pytest.mark.parametrize(
    ("bad", "error"),
    [(threading.Lock(), TypeError), (torch.ones(1, requires_grad=True) * 2, torchshare.TorchShareError)],
)
def test_an_item_that_cannot_be_sent_raises_in_put_and_changes_nothing(bad, error, blocks):
    q = torchshare.Queue(3)
    for put in q.put, q.put_many:
        with pytest.raises(error):
            put([torch.ones(2), bad, torch.ones(2)])
    q.put_many(iter(range(3)))
    assert q.get_many(3) == [0, 1, 2] and blocks() == 0


def finish(function, *arguments):
    child = FORK.Process(target=function, args=arguments, daemon=True)
    child.start()
    child.join(TIMEOUT)
    child.kill()
    assert child.exitcode == 0


def test_get_many_returns_the_items_before_one_that_fails_to_load(blocks):
    q, results = torchshare.Queue(4), torchshare.Queue()

    def work():
        results.put(q.get_many(4))
        q.put_many([4, 5], False)

    q.put_many([0, 1, [torch.ones(2), FailsToLoad(), torch.ones(2)], 3])
    finish(work)
    assert results.get_nowait() == [0, 1] and q.qsize() == 4 and q.full()
    with pytest.raises(ValueError, match="no number"):
        q.get_many(4)
    assert q.get_many(4) == [3, 4, 5]
    eventually(lambda: blocks() == 0)


class FailsHere:
    """Fails to load in the process that has made it."""

    def __reduce__(self):
        return fail_in, (os.getpid(),)


def fail_in(pid):
    if pid == os.getpid():
        raise Unusual("a", "b")


class Unusual(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def test_the_error_of_a_bad_item_is_raised_once_even_if_it_cannot_be_pickled():
    q = torchshare.Queue()
    q.put_many([0, FailsHere(), 1, FailsHere()])
    for before in [0], [1]:
        assert q.get_many(9) == before
        with pytest.raises((Unusual, torchshare.TorchShareError), match="a and b"):
            q.get_many(9)
    assert q.empty()


def interrupt(*_):
    raise TimeoutError


class Interrupts:
    def __reduce__(self):
        return signal.raise_signal, (signal.SIGUSR1,)


def test_a_forked_child_does_not_deliver_what_its_parent_has_taken():
    q, before = torchshare.Queue(), signal.signal(signal.SIGUSR1, interrupt)
    q.put_many([0, Interrupts()])
    with pytest.raises(TimeoutError):
        q.get_many(2)
    signal.signal(signal.SIGUSR1, lambda *_: None)
    finish(pytest.raises, queue.Empty, q.get_nowait)
    assert q.get_many(2) == [0, None] and q.empty()
    signal.signal(signal.SIGUSR1, before)


def fail_like_a_handler():
    interrupt(int(signal.SIGUSR1), sys._getframe())


class LooksInterrupted:
    def __reduce__(self):
        return fail_like_a_handler, ()


def test_an_item_whose_error_looks_like_a_handlers_does_not_stop_the_queue():
    q = torchshare.Queue()
    q.put_many([LooksInterrupted(), "next"])
    with pytest.raises(TimeoutError):
        q.get()
    with contextlib.suppress(TimeoutError):
        assert q.get() == "next"
        q.put("next")
    assert q.get_nowait() == "next"


def fail():
    raise ValueError


class FailsInPython:
    def __reduce__(self):
        return fail, ()


def test_an_error_that_was_never_raised_does_not_keep_the_queue_alive():
    def use():
        q = torchshare.Queue()
        q.put_many([0, FailsInPython()])
        assert q.get_many(2) == [0]
        return weakref.ref(q)

    reference = use()
    gc.collect()
    assert reference() is None


def start_waiting(wait):
    """Returns a child that is asleep in `wait`."""
    started = FORK.Semaphore(0)
    child = FORK.Process(target=lambda: (started.release(), wait()), daemon=True)
    child.start()
    assert started.acquire(timeout=TIMEOUT)
    eventually(lambda: Path(f"/proc/{child.pid}/stat").read_text().rpartition(") ")[2][0] == "S")
    return child


def test_a_process_that_is_killed_while_it_waits_costs_the_others_nothing():
    q = torchshare.Queue(2)
    for wait in q.get, lambda: q.put_many([8, 9]), lambda: q.put(9):
        child = start_waiting(wait)
        child.kill(), child.join(TIMEOUT)
        finish(outcome, q.put_nowait, q.qsize())
    assert q.get_many(2) == [0, 1]
    q.put_many([2, 3], False)


@pytest.mark.parametrize(("others", "ours"), [(1, 6), (4, 1), (2, 8)])
def test_a_put_gets_its_turn_beside_producers_that_keep_the_queue_full(others, ours):
    q = torchshare.Queue(8)

    def flood():
        while True:
            q.put_many([None] * others)

    producers = [FORK.Process(target=flood, daemon=True) for _ in range(2)]
    for producer in producers:
        producer.start()
    eventually(q.full)
    with ThreadPoolExecutor(1) as pool:
        put = pool.submit(q.put_many, ["ours"] * ours, timeout=TIMEOUT)
        while q.get(timeout=TIMEOUT) is None and not (put.done() and put.exception()):
            time.sleep(0.003)  # The producers are faster than the consumer.
        put.result()
    for producer in producers:
        producer.kill(), producer.join(TIMEOUT)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_turn_of_a_producer_that_is_killed_or_stopped_lapses(number):
    q = torchshare.Queue(4)
    q.put_many(range(3))
    child = start_waiting(lambda: q.put_many(range(4)))

    eventually(lambda: has_turn(q))
    os.kill(child.pid, number)
    q.put_many([0, 0], timeout=TIMEOUT)
    child.kill(), child.join(TIMEOUT)


def has_turn(q):
    """Leaves two items in a queue of four if another producer has the turn, or else three as before."""
    with ThreadPoolExecutor(1) as other:
        other.submit(q.get).result()
        return outcome(q.put_many, [0, 0], False) is queue.Full or (other.submit(q.get).result() and False)


def test_a_consumer_can_put_an_item_back_while_a_producer_has_the_turn():
    q = torchshare.Queue(4)
    q.put_many(range(3))
    child = start_waiting(lambda: q.put_many("abcd"))
    eventually(lambda: has_turn(q))
    for _ in range(10):
        q.put_nowait(q.get())
    assert [q.get(timeout=TIMEOUT) for _ in range(6)][2:] == list("abcd")
    child.join(TIMEOUT)


def test_it_needs_no_value_of_a_semaphore_and_no_lock_for_writers(monkeypatch, configure):
    """On macOS a semaphore cannot be read, and is small. On Windows a standard queue has no `_wlock`."""

    def unreadable(_):
        raise NotImplementedError

    monkeypatch.setattr(multiprocessing.synchronize.Semaphore, "get_value", unreadable)
    monkeypatch.setattr(multiprocessing.queues.Queue, "qsize", unreadable)
    monkeypatch.setattr(multiprocessing.synchronize, "SEM_VALUE_MAX", 100)
    configure(transport="torch")
    with monkeypatch.context() as windows:
        windows.setattr(multiprocessing.queues, "sys", types.SimpleNamespace(platform="win32"))
        q = torchshare.Queue()
    assert q._transport.pipe._wlock is None
    q.put_many(range(200), False)
    assert q.qsize() == 200 and not q.full() and q.get_many(200) == list(range(200))


def test_a_signal_handler_uses_the_queue_that_its_thread_waits_for():
    q = torchshare.Queue(1)
    for handle, wait in (lambda: q.put("stop"), q.get), (q.get, lambda: q.put(2)):
        before = signal.signal(signal.SIGUSR1, lambda *_, handle=handle: handle())
        child = start_waiting(wait)
        signal.signal(signal.SIGUSR1, before)
        os.kill(child.pid, signal.SIGUSR1)
        child.join(TIMEOUT)
        assert child.exitcode == 0
        outcome(q.put_nowait, 1)
    assert q.get_nowait() == 2


def test_a_time_out_is_kept_after_a_producer_has_abandoned_its_items():
    q = torchshare.Queue()

    def drain():
        with pytest.raises(queue.Empty):
            while True:
                q.get(timeout=0.01)

    finish(lambda: (q.cancel_join_thread(), q.put_many([bytes(1000)] * 200)))
    finish(drain)


def test_no_item_comes_between_those_of_a_batch():
    q = torchshare.Queue()
    # Each batch is larger than a pipe, so both producers are writing at the same time.
    producers = [FORK.Process(target=q.put_many, args=([name * 10_000] * 30,), daemon=True) for name in "ab"]
    for producer in producers:
        producer.start()
    eventually(lambda: q.qsize() == 60)
    assert "".join(q.get(timeout=TIMEOUT)[0] for _ in range(60)) in ("a" * 30 + "b" * 30, "b" * 30 + "a" * 30)
    for producer in producers:
        producer.join(TIMEOUT)


def produce(q, name):
    for number in range(0, 300, 3):
        q.put((name, number))
        q.put_many([(name, number + 1), (name, number + 2)])


def consume(q, results):
    results.put(list(iter(q.get, None)))


def test_threads_and_processes_at_both_ends():
    q, results = torchshare.Queue(3), torchshare.Queue()
    kinds = [FORK.Process, FORK.Process, threading.Thread, threading.Thread]
    producers = [kind(target=produce, args=(q, name), daemon=True) for name, kind in enumerate(kinds)]
    consumers = [kind(target=consume, args=(q, results), daemon=True) for kind in kinds]
    for pair in zip(producers, consumers, strict=True):
        pair[0].start(), pair[1].start()
    for producer in producers:
        producer.join(TIMEOUT)
    for _ in consumers:
        q.put(None, timeout=TIMEOUT)
    shares = [results.get(timeout=TIMEOUT) for _ in consumers]
    assert sorted(item for share in shares for item in share) == [
        (n, i) for n in range(4) for i in range(300)
    ]
    for share in shares:
        assert sorted(share, key=lambda item: item[0]) == sorted(share)
    for consumer in consumers:
        consumer.join(TIMEOUT)


class Labelled(torchshare.Queue):
    __slots__ = ("label",)

    def __init__(self, label):
        super().__init__(2)
        self.label, self.size = label, 2


class Guarded(torchshare.Queue):
    def __init__(self):
        super().__init__()
        self.lock, self.factor = threading.Lock(), 2

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())


def double(requests, answers):
    assert answers.size == 2 and not requests.lock.locked()
    answers.put((answers.label, answers.maxsize, requests.get(timeout=TIMEOUT).mul_(requests.factor)))
    requests.get(timeout=TIMEOUT)  # On torch's transport a tensor needs its sender.


def test_it_is_an_argument_under_every_start_method_with_the_state_of_its_subclass(method):
    requests, answers, tensor = Guarded(), Labelled("answers"), torch.ones(3)
    requests.put(tensor)
    child = multiprocessing.get_context(method).Process(target=double, args=(requests, answers), daemon=True)
    child.start()
    label, maxsize, doubled = answers.get(timeout=TIMEOUT)
    requests.put(None)
    child.join(TIMEOUT)
    assert (label, maxsize, doubled.tolist(), tensor.tolist()) == ("answers", 2, [2] * 3, [2] * 3)
