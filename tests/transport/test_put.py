"""A put that writes its message itself behaves as one that leaves it to the feeder."""

import multiprocessing
import queue as stdlib_queue
import random
import threading

import pytest
import torch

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
