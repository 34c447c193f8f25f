"""What crosses a torchshare.Queue, where the queue itself can go, and when its memory comes back."""

import multiprocessing
import sys

import numpy
import pytest
import torch
from torch import nn

import torchshare
from tests.support import TIMEOUT, Peer, eventually, needs_heap, run_script, settled

pytestmark = needs_heap
FORK = multiprocessing.get_context("fork")


def in_child(function, *arguments):
    child = FORK.Process(target=function, args=arguments)
    child.start()
    child.join(TIMEOUT)
    assert child.exitcode == 0


def fill(q):
    model = nn.Linear(2, 2)
    model.weight.register_hook(lambda gradient: gradient * 0)
    view = torch.arange(6.0)
    q.put(
        (model, view, view[2:], torch.eye(3).to_sparse_csr(), numpy.arange(100_000), bytes(range(256)) * 5000)
    )


def test_a_message_outlives_its_sender(blocks):
    q = torchshare.Queue()
    in_child(fill, q)
    model, whole, view, sparse, array, data = q.get_nowait()
    model(torch.ones(2)).sum().backward()
    assert not model.weight.grad.any() and view.data_ptr() == whole[2:].data_ptr()
    assert sparse.to_dense().equal(torch.eye(3)) and data == bytes(range(256)) * 5000
    assert array.flags.owndata and (array == numpy.arange(100_000)).all()
    del model, whole, view, sparse
    eventually(lambda: blocks() == 0)


def test_put_takes_the_item_as_it_is_then():
    q, item = torchshare.Queue(), [1]
    q.put(item)
    item.append(2)
    assert q.get() == [1]


def test_empty_queues_take_no_block_and_a_backlog_comes_back(configure):
    configure(max_idle_bytes=1 << 20)
    torchshare.trim()
    before, queues = settled(), [torchshare.Queue() for _ in range(100)]
    assert settled().blocks == before.blocks and settled().resident_bytes - before.resident_bytes < 64 << 10
    queues[0].put_many(number.to_bytes(1000) for number in range(20_000))
    assert settled().used_bytes - before.used_bytes > 20_000_000
    assert [int.from_bytes(item) for item in queues[0].get_many(20_000)] == list(range(20_000))
    assert settled().used_bytes == before.used_bytes and settled().idle_bytes <= 1 << 20


@pytest.mark.slow
@pytest.mark.parametrize("item", [lambda: torch.ones(1 << 20), lambda: bytes(4 << 20), lambda: bytes(3000)])
def test_at_max_bytes_put_raises_and_the_queue_is_unchanged(configure, item, blocks):
    q = torchshare.Queue(10)
    q.put("first")
    configure(max_bytes=settled().used_bytes + 2000)
    for put in lambda: q.put(item()), lambda: q.put_many(["fits", item()]):
        with pytest.raises(torchshare.TorchShareError, match="max_bytes"):
            put()
    configure(max_bytes=1)
    assert q.get_many(10) == ["first"] and blocks() == 0


@pytest.mark.parametrize("ending", ["close", "del"])
def test_unread_messages_end_with_the_last_holder(ending, blocks):
    q = torchshare.Queue()
    with Peer():
        q.put_many([torch.ones(5), "text"])
        q.close() if ending == "close" else (q := None)
        assert blocks() == 3
    eventually(lambda: blocks() == 0)


def test_queues_in_queues_stay_for_as_long_as_a_process_can_reach_them(blocks):
    held, first, second = (torchshare.Queue() for _ in range(3))
    held.put(first)
    first.put_many([second, first])
    second.put_many([torch.ones(3), first])
    first.close(), second.close()
    assert blocks() == 6
    with pytest.raises(ValueError, match="is closed"):
        held.put(first)
    second = held.get().get()
    assert blocks() == 4 and second.get().tolist() == [1] * 3
    second.put(second)
    del second
    assert blocks() == 0


def answer(reply_to):
    reply_to.put(torch.full((2,), 7))


def test_it_crosses_every_kind_of_channel(peer):
    q, standard = torchshare.Queue["torch.Tensor"](), FORK.Queue()
    peer.call(answer, q)
    standard.put(q)
    answer(standard.get(timeout=TIMEOUT))
    with FORK.Pool(1) as pool:
        pool.apply_async(answer, (q,)).get(TIMEOUT)
    torchshare.check(q)
    assert [tensor.tolist() for tensor in q.get_many(5)] == [[7, 7]] * 3


def test_a_connection_in_a_message_keeps_its_unread_tensors():
    q, (reader, writer) = torchshare.Queue(), multiprocessing.Pipe(False)
    writer.send(torch.ones(2))
    q.put(reader)
    reader.close()
    torchshare.trim()
    assert q.get().recv().tolist() == [1, 1]


def test_without_a_heap_a_queue_in_a_message_is_refused(configure):
    configure(transport="torch")
    q = torchshare.Queue()
    with pytest.raises(torchshare.TorchShareError, match=r"TORCHSHARE_TRANSPORT=torch.*as an argument"):
        q.put(q)


@pytest.mark.slow
def test_another_program_uses_both_ends_and_its_tensors_can_be_sent_on():
    result = run_script(
        """
        import multiprocessing.connection as mc, subprocess, sys, numpy, torch, torchshare

        if sys.argv[2:]:
            requests, answers = mc.Connection(int(sys.argv[2])).recv()
            answers.put(requests.get() + 1)
            answers.put(numpy.ones(100_000))
            requests.get()
            sys.exit()
        near, far = mc.Pipe()
        other = subprocess.Popen([sys.argv[1], __file__, "", str(far.fileno())], pass_fds=[far.fileno()])
        requests, answers, onward = torchshare.Queue(), torchshare.Queue(), torchshare.Queue()
        near.send((requests, answers))
        requests.put(torch.ones(3))
        onward.put(answers.get(timeout=60))
        requests.put(None)
        assert other.wait() == 0
        torchshare.trim()
        print(onward.get().tolist(), answers.get().sum(), torchshare.stats().blocks)
        """,
        sys.executable,
    )
    assert (result.stdout, result.stderr) == ("[2.0, 2.0, 2.0] 100000.0 0\n", "")


@pytest.mark.slow
def test_it_works_after_uninstall():
    script = """
        import torch, torchshare
        queue = torchshare.Queue()
        torchshare.uninstall()
        queue.put([queue, torch.ones(1)])
        print(queue.get()[1])
    """
    assert run_script(script).stdout == "tensor([1.])\n"
