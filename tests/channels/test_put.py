"""A put that writes its message itself behaves as one that leaves it to the feeder."""

import importlib
import multiprocessing
import pickle
import queue as stdlib_queue
import random
import threading

import numpy
import pytest
import torch

import torchshare
from tests.support import TIMEOUT, needs_heap, settled

fork = multiprocessing.get_context("fork")


def written_by_put(queue, item):
    """Put the item, and tell whether that left the feeder asleep."""
    asleep = list(queue._notempty._waiters)
    queue.put(item)
    return bool(asleep) and list(queue._notempty._waiters) == asleep


def idle_queue(size=0):
    queue = fork.Queue(size)
    queue.put(None)
    queue.get(timeout=TIMEOUT)
    while not queue._notempty._waiters:
        queue._thread.join(0.001)
    return queue


@needs_heap
@pytest.mark.parametrize("count", [1, 100])
def test_plain_tensors_are_in_the_pipe_when_put_returns(count):
    queue, message = idle_queue(), {str(i): torch.eye(2).to_sparse() for i in range(count)}
    assert written_by_put(queue, (3, message))
    assert all(torch.equal(t.to_dense(), torch.eye(2)) for t in queue.get_nowait()[1].values())


@pytest.mark.parametrize(
    "extra", [bytes(1 << 20), list(range(10_000)), range(3)], ids=["bytes", "list", "object"]
)
def test_a_large_or_unknown_message_is_left_to_the_feeder(extra):
    queue = idle_queue()
    assert not written_by_put(queue, (torch.ones(1), extra))
    assert queue.get(timeout=TIMEOUT)[1] == extra


@needs_heap
@pytest.mark.parametrize("order", [1, -1])
def test_what_a_message_repeats_is_one_object_beside_either_kind_of_tensor(order):
    queue, shared = idle_queue(), ["shared"]
    tensors = [torch.ones(2), torch.eye(2).to_sparse()][::order]
    assert written_by_put(queue, [shared, *tensors, shared, *tensors])
    got = queue.get(timeout=TIMEOUT)
    assert list(map(id, got[:3])) == list(map(id, got[3:])) and got[0] == shared
    assert all(torch.equal(a.to_dense(), b.to_dense()) for a, b in zip(got[1:3], tensors, strict=True))


SMALL_ARRAYS = {
    "float": numpy.arange(1024, dtype="f"),
    "columns": numpy.asfortranarray(numpy.arange(6).reshape(2, 3)),
    "strided": numpy.arange(20.0)[::-3],
    "swapped": numpy.arange(4, dtype=">i2"),
    "empty": numpy.zeros((0, 2), bool),
    "number": numpy.float32(0.5),
}


@needs_heap
@pytest.mark.parametrize("array", SMALL_ARRAYS.values(), ids=SMALL_ARRAYS)
def test_put_writes_a_small_array_as_stock_pickles_it(array):
    queue, message = idle_queue(), {"data": array}
    assert written_by_put(queue, message)
    assert queue._reader.recv_bytes() == pickle.dumps(message)


class Watched:
    threads = []  # noqa: RUF012

    def __reduce__(self):
        self.threads.append(threading.current_thread())
        return Watched, ()


@pytest.mark.parametrize(
    "make",
    [
        lambda: numpy.array([Watched()]),
        lambda: numpy.zeros(2, numpy.dtype("f", metadata={"unit": Watched()})),
    ],
    ids=["item", "metadata"],
)
def test_put_does_not_pickle_an_object_inside_an_array(make):
    queue, array = idle_queue(), make()
    Watched.threads.clear()
    assert not written_by_put(queue, array)
    assert queue.get(timeout=TIMEOUT).shape == array.shape
    assert Watched.threads == [queue._thread]


@needs_heap
def test_a_small_frozen_array_and_an_array_of_dates_are_left_to_the_feeder():
    frozen, dates = torchshare.freeze(numpy.arange(4.0)), numpy.arange(3).astype("datetime64[D]")
    queues = idle_queue(), idle_queue()
    assert not written_by_put(queues[0], frozen) and not written_by_put(queues[1], dates)
    assert numpy.shares_memory(queues[0].get(timeout=TIMEOUT), frozen)
    assert queues[1].get(timeout=TIMEOUT).tolist() == dates.tolist()


@needs_heap
def test_put_never_blocks_on_a_full_pipe_and_leaks_nothing():
    before, queue = settled(), idle_queue()
    # That is far more than a pipe holds, and nobody reads.
    outcomes = [written_by_put(queue, torch.tensor(number)) for number in range(3000)]
    assert set(outcomes) == {True, False}
    assert [queue.get(timeout=TIMEOUT).item() for _ in range(3000)] == list(range(3000))
    queue.close()
    queue.join_thread()
    assert (settled().blocks, settled().tickets) == (before.blocks, before.tickets)


def test_a_full_queue_raises_full():
    queue = idle_queue(1)
    queue.put(torch.ones(1))
    for attempt in (queue.put_nowait, lambda item: queue.put(item, timeout=0.01)):
        with pytest.raises(stdlib_queue.Full):
            attempt(torch.zeros(1))
    assert queue.qsize() == 1 and queue.get(timeout=TIMEOUT).item() == 1


def produce(queue, source):
    pick = random.Random(source).choice
    for number in range(1500):
        extra = pick([None, None, None, b"x" * 9000, range(1), torch.nn.Parameter(torch.ones(1))])
        queue.put((source, torch.tensor(number), extra))


@pytest.mark.parametrize("size", [0, 3])
@needs_heap
def test_each_senders_order_holds_whichever_thread_writes(size):
    queue = fork.Queue(size)
    senders = [fork.Process(target=produce, args=(queue, source)) for source in (0, 1)]
    senders += [threading.Thread(target=produce, args=(queue, source)) for source in (2, 3)]
    for sender in senders:
        sender.start()
    received = [[] for _ in senders]
    for _ in range(4 * 1500):
        source, number, _ = queue.get(timeout=TIMEOUT)
        received[source].append(number.item())
    for sender in senders:
        sender.join(TIMEOUT)
    assert received == [list(range(1500))] * 4


@pytest.mark.parametrize(
    ("package", "item"), [("busy1", "Job(1)"), ("busy2", "work"), ("busy3", "Job"), ("busy4", "inner.Job(1)")]
)
def test_put_does_not_wait_for_another_threads_import(package, item, tmp_path, monkeypatch):
    definitions = (
        "import dataclasses\nJob = dataclasses.make_dataclass('Job', ['number'])\nJob.__module__ = __name__\n"
    )
    program = f"""if True:
        import multiprocessing, threading
        from . import inner

        def work():
            pass

        jobs = multiprocessing.Queue()
        filler = threading.Thread(target=jobs.put, args=({item},), daemon=True)
        filler.start(), filler.join(20)
        stuck = filler.is_alive()
    """
    (tmp_path / package).mkdir()
    (tmp_path / package / "inner.py").write_text(definitions)
    (tmp_path / package / "__init__.py").write_text(definitions + program)
    monkeypatch.syspath_prepend(tmp_path)
    busy = importlib.import_module(package)
    assert busy.jobs.get(timeout=TIMEOUT) and not busy.stuck
