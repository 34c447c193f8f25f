"""What the less obvious patches of multiprocessing are for, and what works where there are none."""

import copy
import multiprocessing
import os
import pickle
import socket
import sys
from multiprocessing import resource_sharer
from multiprocessing.connection import Connection

import torch
from torch.multiprocessing.queue import Queue

import torchshare
from tests.support import TIMEOUT, needs_heap, run_command, settled

fork = multiprocessing.get_context("fork")


def test_a_check_duplicates_no_descriptor():
    """This needs the patch of DupFd."""
    (end, _), waiting = fork.Pipe(), len(resource_sharer._resource_sharer._cache)
    with socket.socket(socket.AF_UNIX) as sock:
        assert torchshare.check([end, sock]).ok
    assert len(resource_sharer._resource_sharer._cache) == waiting


def test_a_connection_reaches_a_program_without_torchshare():
    """This is why a connection's channel travels as plain state, which needs the patch of `__setstate__`."""
    here, there = fork.Pipe()
    data = bytes(multiprocessing.reduction.ForkingPickler.dumps(there))
    program = f"""if True:
        import multiprocessing, pickle, sys
        multiprocessing.current_process().authkey = {bytes(fork.current_process().authkey)!r}
        pickle.loads({data!r}).send("torchshare" in sys.modules)
    """
    run_command([sys.executable, "-c", program])
    assert here.recv() is False


@needs_heap
def test_a_connection_that_has_arrived_frees_its_unread_messages():
    before, (reader, writer), (inbox, outbox) = settled().tickets, fork.Pipe(False), fork.Pipe(False)
    outbox.send(writer)
    inbox.recv().send(torch.ones(3))
    reader.close()
    assert settled().tickets == before


def test_pickle_and_copy_see_nothing_of_ours_on_a_connection():
    end, _ = fork.Pipe()
    plain = Connection(os.dup(end.fileno()))
    twin = copy.copy(end)
    twin._handle = None  # Or else both would close the descriptor.
    assert vars(twin).keys() == vars(plain).keys() and b"torchshare" not in pickle.dumps(end)


def test_torchs_own_queue_class():
    queue = Queue(ctx=fork)
    for send, receive in (queue.put, lambda: queue.get(timeout=TIMEOUT)), (queue._send, queue._recv):
        send(torch.eye(2).to_sparse())
        assert receive().is_shared()
