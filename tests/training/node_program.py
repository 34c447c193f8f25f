"""What the ranks of test_hosts.py run. Node 0 has ranks 0 and 1, and node 1 has rank 2.

Each rank writes what it saw in each scene to a file, for the tests to judge.
"""

import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import torchshare
from torchshare.distributed import per_host

from .support import wait_until

NODE = int(os.environ.get("GROUP_RANK", 0))
ROWS = 20_000


def outcome(call, *args, **options):
    try:
        return call(*args, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def one_table_for_each_host():
    builds = []

    def build():
        builds.append(1)
        return {"marks": torch.zeros(3), "graph": torch.eye(3).to_sparse_csr(), "node": NODE}

    data = per_host(build)
    data["marks"][dist.get_rank()] = 1
    data["graph"].values()[dist.get_rank()] = 5
    dist.barrier()
    return (
        len(builds),
        data["node"],
        data["marks"].tolist(),
        data["graph"].values().tolist(),
        data["marks"].is_shared(),
    )


def hogwild(fn, model, group, **options):
    options = {"workers": 1, "sync_every": 0.05, "start_method": "fork"} | options
    return torchshare.hogwild(fn, model, group=group, **options)


def learn_two_halves(group):
    torch.manual_seed(NODE)
    model = nn.Embedding(40, 2, sparse=True)

    def work(worker):
        rows = worker.shard(torch.arange(20) + 20 * NODE)
        for _ in range(50 + 150 * NODE):
            worker.optimizer.zero_grad()
            nn.functional.cross_entropy(worker.model(rows), rows % 2).backward()
            worker.optimizer.step()
        return torch.rand(()).item()

    optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.5)
    return hogwild(work, model, group, optimizer=optimizer, workers=2, seed=0), model.weight.detach()


def add_up(group):
    """Each host waits to see the other's first change before it makes its second."""
    model = nn.Module()
    model.table = nn.Embedding.from_pretrained(torch.zeros(ROWS, 16), freeze=False, sparse=True)
    model.dense = nn.Parameter(torch.zeros(3, dtype=torch.bfloat16))
    model.edges = nn.Parameter(torch.eye(2).to_sparse())
    model.register_buffer("count", torch.tensor(0))
    model.register_buffer("mask", torch.tensor([-torch.inf, 1.0]))

    @torch.no_grad()
    def work(worker):
        for row in (NODE, 2 + NODE):
            worker.model.table.weight[row] += 2
            wait_until(lambda row=row: worker.model.table.weight[row ^ 1].eq(1).all())
        worker.model.dense[NODE] += 8
        worker.model.edges.detach().values()[NODE] += 4
        worker.model.count += 10 + 10 * NODE
        worker.model.mask[1] += 2 * NODE
        # A host that has ended is left out of the mean, so each stays until the other's changes are in.
        worker.model.table.weight[4 + NODE] += 2
        wait_until(lambda: worker.model.table.weight[5 - NODE].eq(1).all())

    sent = []
    originals = {name: getattr(dist, name) for name in ("all_gather", "all_reduce", "broadcast")}
    for name, original in originals.items():

        def counted(*args, original=original, **options):
            sent.extend(arg.nbytes for arg in args if isinstance(arg, torch.Tensor))
            return original(*args, **options)

        setattr(dist, name, counted)
    hogwild(work, model, group)
    vars(dist).update(originals)
    return {name: tensor.to_dense() for name, tensor in model.state_dict().items()}, sum(sent)


def outlast_node_1(group):
    """Node 0 makes its last change once a trial change is no longer halved."""

    def work(worker):
        if NODE == 1:
            worker.model[1] += 2
            return
        while True:
            before = worker.model[0].item()
            worker.model[0] += 1
            time.sleep(0.2)
            if worker.model[1] and worker.model[0] == before + 1:
                break
        worker.model[2] += 1

    model = torch.zeros(3)
    hogwild(work, model, group, timeout=30)
    return model[2].item()


def fail_on_node_1(worker):
    return 1 / 0 if NODE == 1 else threading.Event().wait()


def report_until_stopped(worker):
    while not worker.stopping:
        worker.model[NODE] += 1
        worker.report()
        time.sleep(0.001)
    return "stopped"


def stop_on_node_1(group):
    def watch(run):
        with run.paused():
            if NODE == 1 and model.all():  # the other host's changes have arrived, so its worker runs
                run.stop()

    model = torch.zeros(2)
    return hogwild(report_until_stopped, model, group, monitor=watch, monitor_every=0.02), model


def raise_in_monitor_of_node_0(group):
    options = {"monitor": lambda _: 1 / NODE, "monitor_every": 0.02}
    return outcome(hogwild, report_until_stopped, torch.zeros(2), group, **options)


def kill_node_1(worker):
    if NODE == 1:
        os.kill(os.getppid(), signal.SIGKILL)
    threading.Event().wait()


def main(folder):
    seen = {}

    def note(scene, value):
        seen[scene] = value
        torch.save(seen, folder / f"{dist.get_rank()}.pt")

    dist.init_process_group("gloo", timeout=timedelta(seconds=100))
    leaders = dist.new_group([0, 2], timeout=timedelta(seconds=60))
    note("per_host", one_table_for_each_host())
    note("build raises on node 0", outcome(per_host, lambda: 1 / NODE))
    note("build raises on node 1", outcome(per_host, lambda: 1 / (1 - NODE)))
    note("result cannot be sent", outcome(per_host, threading.Lock))
    note("same host twice", outcome(hogwild, print, torch.ones(1), dist.group.WORLD))
    if dist.get_rank() != 1:
        note("different models", outcome(hogwild, print, torch.ones(1 + NODE), leaders))
        note("worker raises", outcome(hogwild, fail_on_node_1, torch.ones(1), leaders))
        note("monitor raises", raise_in_monitor_of_node_0(leaders))
        note("monitor stops", stop_on_node_1(leaders))
        note("halves", learn_two_halves(leaders))
        note("outlasts", outlast_node_1(leaders))
        note("sums", add_up(leaders))
        began = time.monotonic()
        note("node killed", (outcome(hogwild, kill_node_1, torch.ones(1), leaders), time.monotonic() - began))
    (folder / f"{dist.get_rank()}.ended").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
