"""What another program puts belongs to the queue or the Latest that it is put in."""

import multiprocessing
import subprocess
import sys

import pytest
import torch

import torchshare
from tests.support import TIMEOUT, eventually, needs_heap

pytestmark = [needs_heap, pytest.mark.slow]

OTHER = """if True:
    import multiprocessing.connection as mc, os, sys, threading, numpy, torch, torchshare

    requests, abandoned, latest = mc.Connection(int(sys.argv[1])).recv()
    replies, got = torchshare.Queue(), []
    reader = threading.Thread(target=lambda: got.append(replies.get(timeout=60)))
    reader.start()
    shared = torch.zeros(2).share_memory_()
    requests.put((shared, replies))
    reader.join()
    assert got[0].tolist() == [5] and shared.tolist() == [1, 1]

    model = torch.nn.Linear(2, 2).share_memory()
    sparse, large = torch.eye(2).to_sparse(), (numpy.ones(100_000), bytes(100_000))
    for queue in requests, abandoned:
        queue.put((torch.ones(3), torchshare.empty(2).fill_(2), model, sparse, large, torchshare.Queue()))
    frozen = torchshare.freeze(numpy.arange(9))[::4], torchshare.freeze("a b".split())
    requests.put((*frozen, torchshare.Rows(torch.eye(2).to_sparse(), [3, 4])))
    latest.publish(torch.ones(5000))
    try:
        latest.publish(torchshare.Latest(1))
    except torchshare.TorchShareError as error:
        assert "of another program" in str(error)
    os.kill(os.getpid(), 9)
"""


def test_it_outlives_that_program_and_is_freed_with_the_object(blocks):
    near, far = multiprocessing.Pipe()
    requests, abandoned, latest = torchshare.Queue(), torchshare.Queue(), torchshare.Latest(None)
    with subprocess.Popen([sys.executable, "-c", OTHER, str(far.fileno())], pass_fds=[far.fileno()]) as other:
        near.send((requests, abandoned, latest))
        shared, replies = requests.get(timeout=TIMEOUT)
        shared += 1
        replies.put(torch.tensor([5]))
        assert other.wait(TIMEOUT) == -9

    fresh, empty, model, sparse, (array, data), replies = requests.get_nowait()
    assert (fresh.sum(), model(empty).shape, sparse.sum(), array.sum()) == (3, (2,), 2, len(data))
    replies.put("nobody reads this")
    assert latest.get().sum() == 5000
    view, words, rows = requests.get_nowait()
    assert (view.tolist(), view.flags.writeable, list(words), rows[1][1]) == ([0, 4, 8], False, ["a", "b"], 4)
    del view, words, rows, shared, fresh, empty, model, sparse, replies, abandoned, latest
    eventually(lambda: blocks() == 0)
