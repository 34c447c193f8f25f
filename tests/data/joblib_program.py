"""Uses the joblib backend in a script with no main guard, and prints each check that has passed."""

import dataclasses
import os
import pickle
import signal
import sys
import threading
import time

import cloudpickle
import numpy as np
import pytest
import torch
from joblib import Parallel, delayed, parallel_config
from joblib.externals.loky import process_executor
from joblib.externals.loky.backend import reduction

import torchshare
from tests.support import ON_HEAP, eventually, settled


@dataclasses.dataclass
class Row:
    number: int


def run(*tasks, **options):
    return Parallel(n_jobs=2, backend="torchshare", **options)(tasks)


def check(function):
    function()
    print(function.__name__, flush=True)


table = torch.zeros(1 << 20)
factor = 2


@check
def a_result_does_not_follow_a_buffer_that_its_worker_reuses():
    def fill(number):
        return vars(sys.modules["builtins"]).setdefault("buffer", torch.zeros(2)).fill_(number)[1:]

    results = run(*(delayed(fill)(number) for number in range(6)), batch_size=1)
    assert [each.item() for each in results] == list(range(6)) or not ON_HEAP


@check
def a_lambda_shares_its_globals_and_sees_them_change():
    global factor
    for value in 2, 3:
        factor = value
        run(*(delayed(lambda i: table[i].fill_(i * factor))(i) for i in range(4)))  # noqa: B023
    assert table[:4].tolist() == [0, 3, 6, 9]


@check
def a_model_arrives_shared_and_with_its_hooks():
    model = torch.nn.Linear(2, 1)
    model.register_forward_hook(lambda module, inputs, output: output + 100)

    def change(model):
        model.weight.data.fill_(1), model.bias.data.fill_(0)
        return model(torch.ones(2)).detach(), torch.eye(2).to_sparse()

    ((output, sparse),) = run(delayed(change)(model))
    assert (
        output.item() == 102 and model.weight.tolist() == [[1, 1]] and output.is_shared() and sparse.is_sparse
    )


@check
def frozen_data_is_not_copied_and_keeps_the_scripts_classes():
    rows, array = torchshare.freeze(map(Row, range(5))), torchshare.freeze(np.arange(1 << 18))
    ((row, same, view),) = run(delayed(lambda: (rows[3], isinstance(rows[0], Row), array[5:]))())
    assert row == Row(3) and same and view.ctypes.data == array[5:].ctypes.data


@check
def a_task_can_freeze_the_scripts_classes():
    (rows,) = run(delayed(lambda: torchshare.freeze(map(Row, range(3))))())
    assert rows == [Row(0), Row(1), Row(2)]


@check
def an_exception_of_the_script_keeps_its_class():
    class Refused(Exception):
        pass

    # This is how loky sends an exception back. To raise it would cost the test a new pool.
    (pickled,) = run(delayed(lambda: bytes(reduction.dumps(Refused())))())
    assert type(pickle.loads(pickled)) is Refused


@check
def idle_workers_hold_nothing():
    before = settled().used_bytes
    assert len(run(*(delayed(torch.neg)(torch.ones(1000)) for _ in range(6)))) == 6
    eventually(lambda: settled().used_bytes <= before)


@check
def writes_to_a_memmap_arrive():
    out = np.memmap("out", np.int64, "w+", shape=4)
    run(*(delayed(np.copyto)(out[i : i + 1], i) for i in range(4)))
    assert out.tolist() == [0, 1, 2, 3]


@check
def any_view_of_a_memmap_arrives_as_itself():
    mapped = np.memmap("table", np.int64, "w+", offset=24, shape=(3, 4))
    mapped[:] = np.arange(12).reshape(3, 4)
    edited = np.memmap("table", np.int64, "c")
    edited[0] = -1
    views = [mapped.T, mapped[::-1, ::2], np.asarray(mapped)[1:], mapped[:0], edited]
    views += [
        np.ma.masked_equal(mapped, 5, copy=False),
        mapped.view("i8,i8", np.recarray),
        np.asmatrix(mapped),
    ]
    seen = run(*(delayed(lambda view: (type(view), view.tolist()))(view) for view in views))
    assert seen == [(type(view), view.tolist()) for view in views]
    assert run(delayed(lambda view: (view.flush(), view.filename))(mapped.T)) == [(None, mapped.filename)]


@check
def workers_are_of_the_family_are_limited_in_threads_and_are_used_again():
    def describe():
        return os.getpid(), torchshare.stats().members, os.environ["OMP_NUM_THREADS"]

    seen = {report for _ in range(4) for report in run(delayed(describe)())}
    assert len({pid for pid, _, _ in seen}) <= 2
    assert all((members > 1) == ON_HEAP and int(threads) >= 1 for _, members, threads in seen)


@check
def loky_does_not_take_shared_memory_for_a_leak():
    def growth(tensor):
        tensor[0].sum()
        before = process_executor._get_memory_usage(os.getpid())
        tensor.sum()
        return process_executor._get_memory_usage(os.getpid()) - before

    assert run(delayed(growth)(torch.ones(64, 1 << 18)))[0] < 16 << 20


@check
def parallel_config_generators_and_nested_calls_work():
    with parallel_config("torchshare", n_jobs=2):
        tensors = Parallel(return_as="generator")(delayed(torch.full)((2,), i) for i in range(20))
        assert [(t[0], t.is_shared()) for t in tensors] == [(i, True) for i in range(20)]
        assert Parallel()([delayed(lambda: Parallel(n_jobs=2)([delayed(abs)(-1)]))()]) == [[1]]
    assert Parallel(n_jobs=1, backend="torchshare")([delayed(os.getpid)()]) == [os.getpid()]


@check
def a_task_that_cannot_be_sent_raises_also_when_it_comes_late():
    arguments = [*range(30), {"guard": threading.Lock()}]
    with pytest.raises(TypeError, match="lock"):
        run(*(delayed(id)(argument) for argument in arguments), batch_size=1)


@check
def a_dead_worker_leaves_no_unread_task_behind():
    def die(tensor):
        os.kill(os.getpid(), signal.SIGKILL)

    before = settled().used_bytes
    with pytest.raises(process_executor.TerminatedWorkerError):
        run(*(delayed(die)(torch.ones(1000)) for _ in range(9)), pre_dispatch="all")
    eventually(lambda: settled().used_bytes == before)


@check
def a_failure_cancels_the_other_tasks_and_frees_them():
    def work(tensor, i):
        return (torch.ones(1, requires_grad=True) * 2) if i == 0 else time.sleep(600)

    before = settled().used_bytes
    with pytest.raises(torchshare.TorchShareError, match="non-leaf"):
        run(*(delayed(work)(torch.ones(1000), i) for i in range(9)), pre_dispatch="all")
    eventually(lambda: settled().used_bytes == before)


@check
def the_default_backend_still_copies():
    (joined,) = Parallel(n_jobs=2)([delayed(lambda: "torchshare" in sys.modules)()])
    assert not joined and b"torchshare" not in cloudpickle.dumps(table)
