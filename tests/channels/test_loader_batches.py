"""A loader's worker copies large arrays in its own thread, but only where the program cannot tell."""

import multiprocessing
import sys
import threading

import numpy
import pytest
import torch
from torch.utils.data import DataLoader

import torchshare
from tests.support import TIMEOUT, identity, needs_heap, settled

pytestmark = needs_heap
fork = multiprocessing.get_context("fork")
MIB = 1 << 20


def loader(data, make=identity, **options):
    return DataLoader(
        data, None, collate_fn=make, num_workers=1, multiprocessing_context=fork, timeout=TIMEOUT, **options
    )


def test_a_batch_of_arrays_is_copied_before_the_next_is_made():
    buffer = numpy.empty(MIB, "u1")

    def refill(number):
        buffer.fill(number)
        return {"name": str(number), "data": buffer, "labels": torch.full((3,), number)}

    first, _ = loader([1, 2], refill)
    assert first["name"] == "1" and (first["data"] == 1).all() and first["labels"].tolist() == [1, 1, 1]


def thread_name():
    return threading.current_thread().name


class Witness:
    def __reduce__(self):
        return str, (thread_name(),)


class Stateful:
    def __getstate__(self):
        return {"thread": thread_name()}


def in_attribute(value):
    tensor = torch.ones(1)
    tensor.value = value
    return tensor


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (Witness, identity),
        (Stateful, lambda arrived: arrived.thread),
        (lambda: in_attribute(Witness()), lambda arrived: arrived.value),
        (lambda: numpy.array([Witness()]), lambda arrived: arrived[0]),
        (
            lambda: numpy.zeros(MIB, numpy.dtype("u1", metadata={"by": Witness()})),
            lambda a: a.dtype.metadata["by"],
        ),
    ],
)
def test_the_programs_pickling_code_runs_on_the_feeder(make, read):
    """The worker's own thread may hold a lock that this code needs, in a generator that is suspended."""
    [(array, arrived)] = loader([0], lambda _: (numpy.ones(MIB, "u1"), make()))
    assert array.sum() == MIB and read(arrived) == "QueueFeederThread"


class Node:
    def __init__(self, following):
        self.following = following


def test_a_batch_may_be_nested_as_deeply_as_the_feeders_stack_allows():
    def chain(length):
        node = None
        for _ in range(length):
            node = Node(node)
        return numpy.ones(MIB, "u1"), node

    def from_deep_in_the_stack(frames):
        return from_deep_in_the_stack(frames - 1) if frames else list(loader([200], chain))

    [(_, node)] = from_deep_in_the_stack(sys.getrecursionlimit() // 2)
    length = 0
    while node is not None:
        node, length = node.following, length + 1
    assert length == 200


@pytest.mark.parametrize("size", [4 * MIB, 16 * MIB])
def test_prefetched_arrays_wait_outside_the_heap(size):
    count, made = 12, fork.Event()

    def make(number):
        if number == count - 1:
            made.set()
        return numpy.full(size, number, "u1")

    before = settled().used_bytes
    batches = iter(loader(range(count), make, prefetch_factor=count))
    assert made.wait(TIMEOUT)
    assert torchshare.stats().used_bytes <= before + 16 * MIB + size + MIB
    assert [(batch.min(), batch.max()) for batch in batches] == [(number, number) for number in range(count)]
