"""Idle memory goes back to the kernel without being asked for."""

import multiprocessing
import os
import subprocess
import sys

import pytest
import torch

import torchshare
from tests.support import TIMEOUT, eventually, needs_heap
from torchshare._commands import top

pytestmark = needs_heap
MIB = 1 << 20
FORK = multiprocessing.get_context("fork")


def filled(mebibytes):
    return torchshare.empty(mebibytes * MIB, dtype=torch.uint8)


def idle():
    """Asks from outside, since `stats()` is an operation itself."""
    return sum(heap["idle_bytes"] for heap in top.reports(os.getpid())) / MIB


@pytest.fixture(autouse=True)
def _start_cold():
    torchshare.trim()


def test_what_a_small_stream_does_not_reuse_ages():
    filled(40)
    assert idle() >= 40
    eventually(lambda: filled(2).numel() and idle() < 4)
    filled(2)
    assert idle() >= 2


def test_taking_cold_pages_returns_as_many_idle_ones():
    tensors = [filled(size) for size in (6, 1) * 4]
    del tensors[::2]
    before = torchshare.stats().resident_bytes
    tensors.append(filled(20))
    assert torchshare.stats().resident_bytes <= before + MIB


def test_memory_comes_back_when_a_pool_ends_and_so_does_its_last_result():
    with FORK.Pool(2) as pool:
        results = pool.map(filled, [8] * 4)
        del results[1:]
    eventually(lambda: not multiprocessing.active_children())
    assert idle() <= 1
    del results
    assert idle() <= 1
    filled(8)
    assert idle() >= 8


@pytest.mark.slow
def test_nothing_stays_behind_a_client_that_has_died_while_the_server_does_nothing():
    client = """if True:
        import multiprocessing.connection as mc, sys, torch, torchshare
        server, kept = mc.Connection(int(sys.argv[1])), torch.ones(16 << 20).share_memory_()
        server.send(torch.ones(2))
        server.recv()
    """
    near, far = multiprocessing.Pipe()

    def resident():
        return sum(heap["resident_bytes"] for heap in top.reports(os.getpid())) / MIB

    before = resident()
    with subprocess.Popen(
        [sys.executable, "-c", client, str(far.fileno())], pass_fds=[far.fileno()]
    ) as process:
        assert near.poll(TIMEOUT)
        small = near.recv()
        assert resident() >= 64
        process.kill()
    eventually(lambda: resident() < before + 4)
    assert small.tolist() == [1, 1]
