"""Processes that form a process group."""

import contextlib
import datetime
import os
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from tests.support import TIMEOUT, Peer


def _join(rank, count, path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", f"file://{path}", timeout, world_size=count, rank=rank)


@contextlib.contextmanager
def started(count, folder):
    """Yields `call(function, *args)`, which gives the result or error of `function(rank, *args)` by rank."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(count) as threads:
        peers = [stack.enter_context(Peer("forkserver")) for _ in range(count)]

        def call(function, *args):
            futures = [threads.submit(peer.call, function, rank, *args) for rank, peer in enumerate(peers)]
            return [future.exception() or future.result() for future in futures]

        assert call(_join, count, folder / "store") == [None] * count
        yield call
