"""torchshare.Latest, with a heap and without one."""

import copy
import functools
import itertools
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn

import torchshare
from tests.channels.test_interrupts import raised_at
from tests.support import TIMEOUT, eventually, needs_heap, settled
from torchshare._channels import filed_latest

FORK = multiprocessing.get_context("fork")


def finish(function, *arguments, context=FORK):
    child = context.Process(target=function, args=arguments, daemon=True)
    child.start()
    child.join(TIMEOUT)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("value", [None, "text", torch.ones(0), bytes(100_000)], ids=type)
def test_versions_are_counted_and_get_gives_one_object_for_each(transport, value):
    latest = torchshare.Latest[object]([0])
    first = latest.get()
    assert (latest.version, first) == (0, [0]) and latest.get() is first
    assert latest.publish(value) == 1 == latest.version and repr(latest.get()) == repr(value)
    assert repr(latest) == "<torchshare.Latest version=1>"


def test_a_version_is_a_whole_copy_with_its_ties(transport):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.BatchNorm1d(3))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad = False
    base, calls = torch.arange(12.0).share_memory_(), torch.zeros(1)
    model.register_forward_hook(lambda *_: calls.add_(1) and None)

    def others(base):
        return base[2:].view(5, 2).T, torch.eye(3).to_sparse_csr(), torch.tensor([1j]).conj(), numpy.eye(50).T

    rest, expected = others(base), (copy.deepcopy(model.state_dict()), others(base.clone()))
    latest = torchshare.Latest((model, base, calls, *rest))
    assert not model[0].weight.is_shared()
    base += 1
    nn.init.zeros_(model[0].weight)
    rest[3][:] = 0

    got, got_base, got_calls, *got_rest = latest.get()
    torch.testing.assert_close((got.state_dict(), tuple(got_rest)), expected)
    assert got[1].weight is got[0].weight and got_rest[0].data_ptr() == got_base[2:].data_ptr()
    assert [parameter.requires_grad for parameter in got[0].parameters()] == [True, False]
    got(torch.randn(2, 3)).sum().backward()
    assert (got_calls.item(), calls.item()) == (1, 0) and type(got[0].weight) is nn.Parameter


def test_a_versions_storage_and_a_slice_of_it_can_make_a_new_one(transport):
    storage = torchshare.Latest(torch.ones(8)).get().untyped_storage()
    assert storage.new().nbytes() == storage[4:8].new().nbytes() == 0


def check_zeros(latest):
    assert not any(part.any() for part in latest.get())


@pytest.mark.parametrize("length", [4, 100_000])
def test_what_a_reader_writes_stays_its_own_even_from_its_child(transport, length):
    latest = torchshare.Latest((torch.zeros(length), numpy.zeros(length)))
    with torch.inference_mode():
        tensor, array = latest.get()
    tensor += 1
    array += 1
    finish(check_zeros, latest)
    assert latest.get()[0].all() and latest.get()[1].all()


@pytest.mark.parametrize(
    "bad", [threading.Lock, lambda: torch.ones(1, requires_grad=True) * 2, lambda: multiprocessing.Pipe()[0]]
)
def test_a_value_that_cannot_be_sent_raises_and_the_old_version_stays(transport, bad, blocks):
    latest = torchshare.Latest(torch.ones(2))
    before = blocks()
    with pytest.raises((TypeError, torchshare.TorchShareError)) as caught:
        latest.publish({"weights": torch.zeros(2), "bad": bad()})
    assert "'bad'" in str(caught.value) + "".join(getattr(caught.value, "__notes__", ()))
    assert (latest.version, latest.get().tolist(), blocks()) == (0, [1, 1], before)
    for copier in copy.copy, pickle.dumps:
        with pytest.raises(torchshare.TorchShareError, match="cannot be copied or saved"):
            copier(latest)


def test_wait_returns_a_higher_version_to_every_waiter_or_times_out(transport):
    latest = torchshare.Latest(0)
    assert latest.wait(-1) == 0
    for version, timeout in (0, 0.01), (0, -1), (10**30, 0):
        with pytest.raises(TimeoutError):
            latest.wait(version, timeout)
    with ThreadPoolExecutor(3) as pool:
        waiters = [pool.submit(latest.wait, 1, TIMEOUT) for _ in range(3)]
        finish(lambda: (latest.publish(1), latest.publish(2)))
        assert [waiter.result() for waiter in waiters] == [2] * 3


def double(latest):
    latest.publish(latest.get() * latest.factor)


def test_it_goes_to_a_process_under_every_start_method(transport, method):
    latest = torchshare.Latest(torch.ones(2))
    latest.factor = 2
    finish(double, latest, context=multiprocessing.get_context(method))
    assert latest.get().tolist() == [2, 2]


def test_it_goes_in_a_message(transport):
    latest = torchshare.Latest(torch.ones(2))
    latest.factor = 3
    with FORK.Pool(1) as pool:
        pool.apply_async(double, (latest,)).get(TIMEOUT)
    assert latest.get().tolist() == [3, 3]


def test_it_works_without_file_locks_as_on_windows(configure, monkeypatch):
    configure(transport="torch")
    monkeypatch.setattr(filed_latest, "fcntl", None)
    latest = torchshare.Latest(torch.ones(2))
    latest.factor = 2
    finish(double, latest)
    assert latest.get().tolist() == [2, 2]


def test_several_publishers_and_killed_ones_never_give_a_mixed_version(transport):
    latest = torchshare.Latest([torch.zeros(20_000)] * 2)

    def publish(number):
        for size in itertools.cycle([20_000, 3, 70_000]):
            latest.publish([torch.from_numpy(numpy.full(size, number)) for _ in range(2)])

    publishers = [FORK.Process(target=publish, args=(number,), daemon=True) for number in range(6)]
    publishers[0].start()
    for old, new in itertools.pairwise(publishers):
        new.start()
        for _ in range(10):
            latest.wait(latest.version, TIMEOUT)
            assert len(numpy.unique(numpy.concatenate(latest.get()))) == 1
        old.kill(), old.join(TIMEOUT)
    new.kill(), new.join(TIMEOUT)
    assert latest.version + 1 == latest.publish(None)


@needs_heap
def test_readers_share_one_copy_which_is_freed_with_its_last_holder(blocks):
    before, latest = settled().used_bytes, torchshare.Latest(torch.ones(1 << 20))

    def held():
        return (settled().used_bytes - before) >> 22

    first = latest.get()
    with open("/proc/self/maps") as maps:
        assert any(line.startswith(f"{first.data_ptr():x}-") and "torchshare-" in line for line in maps)
    for number in range(20):
        latest.publish(torch.full((1 << 20,), float(number)))
    assert latest.get()[0] == 19 and held() == 2 and first.min() == first.max() == 1
    del first
    assert held() == 1
    latest = None
    eventually(lambda: blocks() == 0)


@needs_heap
@pytest.mark.parametrize("length", [1 << 19, (8 << 20) + 3])
def test_a_version_in_the_place_of_an_old_one_shows_nothing_of_that(length):
    """A reader reuses its mappings, but not one that it has written to."""
    latest = torchshare.Latest(None)
    for number in range(16):
        latest.publish(expected := torch.arange(length, dtype=torch.int32) + number)
        got = latest.get()
        assert torch.equal(got, expected)
        if number % 5 == 0:
            got[(0, -1, length // 2)[number % 3]] = -1
        if number % 7 == 0:
            torchshare.trim()


@needs_heap
def test_versions_of_a_model_with_a_reference_cycle_do_not_pile_up():
    model = torch.nn.Linear(3000, 1000)
    model.cycle = [model]
    before, latest, held = settled().used_bytes, torchshare.Latest(model), []
    for _ in range(8):
        latest.publish(model)
        _in_use = latest.get()
        held.append((torchshare.stats().used_bytes - before) // 12_000_000)
    assert max(held) == 2


@needs_heap
def test_frozen_data_and_queues_in_a_value_are_not_copied(blocks):
    words, q = torchshare.freeze([str(number) * 100 for number in range(1000)]), torchshare.Queue()
    before = settled().used_bytes
    latest = torchshare.Latest((words, q))
    for _ in range(2):
        finish(lambda: latest.get()[1].put(latest.get()[0][7]))
    assert q.get_many(2) == ["7" * 100] * 2 and settled().used_bytes - before < 10_000


@needs_heap
@pytest.mark.parametrize("call", ["publish", "get"])
def test_an_interrupt_at_every_point_leaves_a_whole_version_and_no_block(call, blocks):
    latest = torchshare.Latest(torch.zeros(2000))
    for point in itertools.count():
        version = latest.publish(torch.zeros(2000))
        action = latest.get if call == "get" else functools.partial(latest.publish, torch.ones(2000))
        raised = raised_at(action, point, TimeoutError)
        assert latest.get().unique().tolist() == [latest.version - version]
        if not raised:
            break
    assert point > 10 and blocks() == 2
