import multiprocessing
import os
import random
from functools import partial

import numpy
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchshare
from tests.support import ON_HEAP, settled
from torchshare._system import cpus

from .support import START_METHODS, Tiny, output_of, run, source, train, wait_until

pytestmark = pytest.mark.filterwarnings("error::torchshare.TorchShareWarning")


@START_METHODS
def test_weights_and_buffers_are_shared_and_gradients_are_private(start_method):
    model = nn.BatchNorm1d(2)
    model(torch.randn(4, 2)).sum().backward()
    model.share_memory()
    old_gradient = model.bias.grad.clone()

    def work(worker):
        (worker.model.bias.sum() * (worker.rank + 1)).backward()
        worker.model.running_var[worker.rank] = 7
        worker.model.weight.data[worker.rank] = 5
        wait_until(lambda: worker.model.weight.tolist() == [5, 5])
        return worker.rank, worker.count, worker.optimizer, worker.model.bias.grad.tolist()

    assert run(work, model, start_method=start_method) == [(0, 2, None, [1, 1]), (1, 2, None, [2, 2])]
    assert model.running_var.tolist() == [7, 7] and torch.equal(model.bias.grad, old_gradient)


def draw(worker):
    return torch.rand((), dtype=torch.float64).item(), numpy.random.rand(), random.random()


def test_seeds_differ_by_worker_and_library_and_follow_the_seed():
    first = run(draw, seed=1)
    assert len({*first[0], *first[1]}) == 6
    assert run(draw, seed=1, start_method="forkserver") == first
    assert not {*first} & {*run(draw, seed=2)}


def test_without_a_seed_calls_differ_and_follow_manual_seed():
    torch.manual_seed(3)
    first, second = run(draw), run(draw)
    torch.manual_seed(3)
    assert run(draw) == first != second


@START_METHODS
def test_a_worker_runs_a_data_loader_with_workers_of_its_own(start_method):
    dataset = TensorDataset(torch.arange(9))

    def work(worker):
        loader = DataLoader(worker.shard(dataset), batch_size=2, num_workers=1, collate_fn=list)
        return [int(row[0]) for batch in loader for row in batch]

    assert run(work, start_method=start_method) == [[0, 2, 4, 6, 8], [1, 3, 5, 7]]


@START_METHODS
def test_large_results_outlive_their_workers(start_method):
    def work(worker):
        return bytes([worker.rank]) * (8 << 20), torch.full((1 << 20,), worker.rank)

    for rank, (data, tensor) in enumerate(run(work, start_method=start_method)):
        assert data == bytes([rank]) * (8 << 20) and tensor.eq(rank).all()


class CountsPicklings:
    """Its state is a tensor that nothing but the message holds, and that each receiver drops at once."""

    picklings = 0

    def __getstate__(self):
        self.picklings += 1
        return torch.arange(4)

    def __setstate__(self, state):
        self.total = state.sum().item()


@pytest.mark.slow
@pytest.mark.parametrize("with_pipe", [False, True])
def test_the_job_is_pickled_once_unless_it_has_a_descriptor(with_pipe):
    def work(worker, data, pipe):
        worker.model[worker.rank] = data.total
        return pipe and pipe.send(worker.rank)

    model, data, (reader, writer) = (
        torchshare.share(torch.zeros(3)),
        CountsPicklings(),
        multiprocessing.Pipe(),
    )
    before = settled().blocks
    run(work, model, args=(data, writer if with_pipe else None), workers=3, start_method="forkserver")
    assert model.tolist() == [6] * 3 and data.picklings == (1 if ON_HEAP and not with_pipe else 3)
    assert not with_pipe or {reader.recv() for _ in range(3)} == {0, 1, 2}
    assert settled().blocks <= before


def test_the_initializer_runs_first_with_or_without_the_worker():
    marks = []
    assert run(lambda _: marks, initializer=partial(marks.append, "plain")) == [["plain"]] * 2
    assert run(lambda _: marks, initializer=lambda worker: marks.append(worker.rank)) == [[0], [1]]


def test_the_model_may_be_a_container():
    model = {"head": nn.Linear(1, 1), "scale": torch.zeros(2)}
    run(lambda worker: worker.model["scale"][worker.rank].add_(1), model)
    assert model["scale"].tolist() == [1, 1]


def test_a_worker_from_an_older_fork_server_has_the_parents_settings(monkeypatch):
    run(draw, workers=1, start_method="forkserver")
    monkeypatch.setenv("TRAINING_TEST", "new")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.set_default_dtype(torch.float64)

    def settings(_):
        return os.environ["TRAINING_TEST"], torch.ones(1).dtype, torch.backends.mkldnn.enabled

    try:
        assert run(settings, start_method="forkserver") == [("new", torch.float64, False)] * 2
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
def test_a_forked_worker_can_use_a_fork_server_after_its_parent_has():
    def load(_=None):
        return list(DataLoader(range(2), None, num_workers=1, multiprocessing_context="forkserver"))

    assert load() == run(load, workers=1)[0] == [0, 1]


@pytest.mark.slow
def test_definitions_of_a_notebook_go_to_workers_and_come_back_under_every_start_method():
    code = """
        import dataclasses, io, torch, torchshare

        STEP = 0.5

        @dataclasses.dataclass
        class Result:
            rank: int

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(2))

            def forward(self, index):
                return self.weight[index] * STEP

        def work(worker):
            assert isinstance(worker.model, Net)
            torch.save(worker.model, io.BytesIO())
            worker.model(worker.rank).backward()
            worker.model.weight.data[worker.rank] += worker.model.weight.grad[worker.rank]
            return Result(worker.rank)

        model = Net()
        for method in ("fork", "forkserver", "spawn"):
            assert torchshare.hogwild(work, model, workers=2, start_method=method) == [Result(0), Result(1)]
        (twin,) = torchshare.hogwild(lambda w: w.model, model, workers=1, start_method="forkserver")
        assert type(twin) is Net
        STEP = 2
        print(model.weight.tolist(), model(0).item())
    """
    assert output_of(source(code)) == "[1.5, 1.5] 3.0\n"


@pytest.mark.parametrize(
    ("usable", "options", "expected"),
    [(4, {}, [1] * 4), (4, {"threads": 2}, [2, 2]), (5, {"workers": 2}, [2, 2]), (1, {"workers": 2}, [1, 1])],
)
def test_workers_and_threads_fit_the_cpus(monkeypatch, usable, options, expected):
    monkeypatch.setattr(cpus, "usable", lambda: usable)
    before = torch.get_num_threads()
    torch.set_num_threads(usable)
    try:
        assert run(lambda _: torch.get_num_threads(), **{"workers": None} | options) == expected
    finally:
        torch.set_num_threads(before)


def test_the_default_follows_the_affinity_mask():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert run(lambda _: torch.get_num_threads(), workers=None) == [1]
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/not/mounted", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "200000", "cpu/a/cpu.cfs_period_us": "100000"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cgroup_quotas_count(monkeypatch, tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cpus, "_MEMBERSHIPS", tmp_path / "membership")
    monkeypatch.setattr(cpus, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert cpus.usable() == expected


def test_calls_leave_no_descriptors_or_processes():
    def holdings():
        return psutil.Process().num_fds(), len(psutil.Process().children())

    model = Tiny()
    call = partial(run, train, model, optimizer=torch.optim.Adam(model.parameters()), args=(range(2),))
    call()
    descriptors, children = holdings()
    call()
    assert holdings()[0] <= descriptors and holdings()[1] <= children
