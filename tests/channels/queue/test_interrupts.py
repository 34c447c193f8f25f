"""A signal handler runs while a torchshare.Queue waits, and its exception costs no slot, message or block."""

import functools
import itertools
import multiprocessing
import os
import signal
import threading

import pytest
import torch

import torchshare
from tests.channels.test_interrupts import assert_intact, hooked, plain, raised_at
from tests.support import TIMEOUT, eventually, needs_heap, run_script
from torchshare._channels import loading

pytestmark = needs_heap


@pytest.mark.slow
@pytest.mark.parametrize("make", [plain, hooked])
@pytest.mark.parametrize("count", [1, 2])
def test_an_interrupt_at_every_point_of_a_put(make, count, blocks):
    q = torchshare.Queue(2)
    for point in itertools.count():
        messages = [make() for _ in range(count)]
        put = functools.partial(q.put, *messages) if count == 1 else functools.partial(q.put_many, messages)
        if not raised_at(put, point, TimeoutError):
            break
        assert q.qsize() in (0, count)
        for _ in range(q.qsize()):
            assert_intact(q.get_nowait())
    assert len(q.get_many(2)) == count
    del messages, put
    assert point > 10 and blocks() == 0


@pytest.mark.parametrize("make", [plain, hooked])
def test_an_interrupt_at_every_point_of_a_get(make, blocks):
    q, lost = torchshare.Queue(2), []
    for point in itertools.count():
        q.put_many([make(), make()])
        if not raised_at(functools.partial(q.get_many, 2), point, KeyboardInterrupt):
            break
        if q.empty():
            lost.append(point)
            continue
        for _ in range(2):
            assert_intact(q.get_nowait())
    # The last point is the return itself, where no function can keep its result from being dropped.
    assert lost == [point - 1] and point > 2 and blocks() == 0


@pytest.fixture
def handler():
    def raise_timeout(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, raise_timeout)
    yield
    signal.signal(signal.SIGUSR1, before)


def test_a_handler_ends_a_wait(handler, blocks):
    q = torchshare.Queue(1)
    for wait in q.get, lambda: q.put(torch.ones(2)):
        with pytest.raises(TimeoutError):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGUSR1)).start()
            wait()
        if q.empty():
            q.put("only")
    assert q.get_many(2) == ["only"] and blocks() == 0


signals_left = []


def load_under_fire(tensor):
    if signals_left:
        signal.raise_signal(signals_left.pop())
    return tensor


class UnderFire:
    def __reduce__(self):
        return load_under_fire, (torch.ones(2),)


def test_a_message_whose_loading_a_handler_interrupts_comes_with_the_next_get(handler, blocks):
    q = torchshare.Queue()
    q.put_many([UnderFire(), "next"])
    signals_left.append(signal.SIGUSR1)
    with pytest.raises(TimeoutError):
        q.get()
    assert q.get().tolist() == [1, 1] and q.get() == "next"
    assert blocks() == 0


class Slow:
    release = threading.Event()

    def __reduce__(self):
        return load_slowly, ()


def load_slowly():
    if threading.get_ident() == threading.main_thread().ident:
        signal.raise_signal(signal.SIGUSR1)
    return Slow.release.wait(TIMEOUT)


def interrupt_get(q):
    timer = threading.Timer(0.02, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    with pytest.raises(TimeoutError):
        timer.start()
        q.get()


@pytest.mark.parametrize("ends", [True, False])
def test_a_slow_load_goes_on_through_interrupts_or_fails_with_an_error(handler, ends, transport, monkeypatch):
    q = torchshare.Queue()
    q.put_many([Slow(), "next"])
    Slow.release.clear()
    with pytest.raises(TimeoutError):
        q.get()
    for _ in range(5):
        interrupt_get(q)
    if ends:
        Slow.release.set()
        assert q.get() is True
    else:
        monkeypatch.setattr(loading, "_PATIENCE", 0)
        with pytest.raises(torchshare.TorchShareError, match="had not loaded after"):
            q.get()
        Slow.release.set()
    assert q.get() == "next"


def raise_interrupt():
    raise KeyboardInterrupt


class RaisesInterrupt:
    def __reduce__(self):
        return raise_interrupt, ()


def test_an_item_that_raises_keyboard_interrupt_itself_has_failed_to_load():
    q = torchshare.Queue()
    q.put_many([RaisesInterrupt(), "next"])
    with pytest.raises(KeyboardInterrupt):
        q.get()
    assert q.qsize() == 1 and q.get() == "next"


class KillsItsReceiver:
    def __reduce__(self):
        return signal.raise_signal, (signal.SIGKILL,)


def test_a_receiver_that_is_killed_while_it_loads_leaves_no_block(blocks):
    q = torchshare.Queue(2)
    q.put_many([(torch.ones(2), KillsItsReceiver(), torch.ones(2)), "next"])
    child = multiprocessing.get_context("fork").Process(target=q.get_many, args=(2,))
    child.start()
    child.join(TIMEOUT)
    assert child.exitcode == -9 and q.get_many(2, False) == ["next"]
    eventually(lambda: blocks() == 0)


def test_a_program_exits_quietly_while_its_threads_use_a_queue():
    result = run_script("""
        import threading, time, torchshare

        def forever(action):
            while True:
                action()

        busy, idle = torchshare.Queue(2), torchshare.Queue()
        for action in idle.get, busy.get, lambda: busy.put([busy, bytes(300_000)]):
            threading.Thread(target=forever, args=(action,), daemon=True).start()
        time.sleep(0.2)
    """)
    assert result.stderr == ""
