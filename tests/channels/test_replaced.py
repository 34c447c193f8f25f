"""Programs that replace parts of multiprocessing, or use it before the import or at exit, keep working."""

import multiprocessing
import pickle
import ssl
import threading
import warnings
import zlib
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler

import numpy
import pytest
import torch

import torchshare
from tests.support import TIMEOUT, identity, needs_heap, run_script

fork = multiprocessing.get_context("fork")


def test_a_pickler_that_compresses(monkeypatch):
    dumps = ForkingPickler.dumps
    monkeypatch.setattr(ForkingPickler, "dumps", classmethod(lambda _, *args: zlib.compress(dumps(*args))))
    monkeypatch.setattr(
        ForkingPickler, "loads", staticmethod(lambda data: pickle.loads(zlib.decompress(data)))
    )
    noise, queue = numpy.random.default_rng(0).bytes(100_000), fork.Queue()
    queue.put(noise)
    assert queue.get(timeout=TIMEOUT) == noise
    with fork.Pool(1) as pool:
        assert pool.apply_async(identity, (torch.ones(2),)).get(TIMEOUT).is_shared()


def test_a_wrapper_around_dumps_leaves_arrays_in_the_pipe(monkeypatch):
    dumps, queue, before = ForkingPickler.dumps, fork.SimpleQueue(), torchshare.stats().tickets
    monkeypatch.setattr(ForkingPickler, "dumps", classmethod(lambda _, *args: dumps(*args)))
    queue.put(numpy.ones(60_000, "u1"))
    assert torchshare.stats().tickets == before and queue.get().sum() == 60_000


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *(
            (Connection, name)
            for name in ("send_bytes", "_send_bytes", "_send", "recv_bytes", "_recv_bytes", "_recv")
        ),
        *((ForkingPickler, name) for name in ("__init__", "dump")),
        ("writer", "send_bytes"),
    ],
)
def test_a_replaced_method_is_called(owner, name, monkeypatch):
    queue, calls = fork.SimpleQueue(), []
    owner = queue._writer if owner == "writer" else owner
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or stock(*args))
    queue.put(torch.ones(2))
    assert queue.get().tolist() == [1, 1] and calls


def test_an_object_on_a_base_that_cannot_be_pickled_fails_in_the_feeder(capfd):
    queue = fork.Queue()
    queue.put(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    queue.put("next")
    assert queue.get(timeout=TIMEOUT) == "next" and "cannot pickle" in capfd.readouterr().err


class Changing:
    pass


def test_a_class_that_gains_pickling_code_is_left_to_the_feeder(monkeypatch):
    queue = fork.Queue()
    queue.put(Changing())
    queue.get(timeout=TIMEOUT)
    monkeypatch.setattr(Changing, "__getstate__", lambda _: {"on": threading.current_thread().name})
    queue.put(Changing())
    assert queue.get(timeout=TIMEOUT).on == "QueueFeederThread"


def test_a_time_out_that_is_no_number_is_refused():
    with pytest.raises(ValueError):
        fork.Queue().get(timeout=float("nan"))


def test_a_queue_from_before_the_import_and_sends_at_exit():
    result = run_script("""
        import multiprocessing, os, torch

        early = multiprocessing.Queue()
        early.put(0)
        import torchshare

        with early._wlock:
            for number in range(1, 10):
                early.put(torch.tensor(number))
        assert [int(early.get(timeout=60)) for _ in range(10)] == list(range(10))

        class Late:
            def __del__(self, write=os.write):
                self.queue.put(b"first "), self.queue.put(b"second")
                write(1, self.queue.get() + self.queue.get())

        late = Late()
        late.queue = multiprocessing.SimpleQueue()
    """)
    assert (result.stdout, result.stderr) == ("first second", "")


@needs_heap  # Torch's transport sends messages of its own.
def test_a_wrapper_of_a_channels_method_is_called_in_either_order():
    run_script("""
        import functools, multiprocessing, torch
        from multiprocessing.connection import _ConnectionBase
        from multiprocessing.queues import JoinableQueue, Queue, SimpleQueue

        calls = []

        def wrap_all():
            for cls in Queue, JoinableQueue, SimpleQueue, _ConnectionBase:
                for name in ("send", "recv") if cls is _ConnectionBase else ("put", "get"):
                    setattr(cls, name, counted(getattr(cls, name), cls))

        def counted(method, cls):
            @functools.wraps(method)
            def wrapper(self, *args, **kwargs):
                calls.extend([cls] if cls is _ConnectionBase or type(self) is cls else [])
                return method(self, *args, **kwargs)

            return wrapper

        wrap_all()
        import torchshare

        for wrappers in 1, 2:
            queues = multiprocessing.Queue(), multiprocessing.JoinableQueue(), multiprocessing.SimpleQueue()
            reader, writer = multiprocessing.Pipe()
            for put, get in *((queue.put, queue.get) for queue in queues), (writer.send, reader.recv):
                calls.clear()
                put(torch.eye(2).to_sparse())
                assert get().values().is_shared() and len(calls) == 2 * wrappers, (put, calls)
            wrap_all()
    """)


def test_a_broadcast_array_crosses_without_a_warning():
    array, queue = numpy.broadcast_arrays(numpy.arange(3), numpy.zeros((2, 1)))[0], fork.SimpleQueue()
    with warnings.catch_warnings(action="error"):
        queue.put(array)
    assert queue.get().tolist() == [[0, 1, 2]] * 2
