"""Large arrays and pickles go through the heap on a queue's own pipe, and arrive as on stock Python."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import resource
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy
import pytest
import torch
from torch.utils.data import DataLoader

import torchshare
from tests.support import TIMEOUT, eventually, identity, needs_heap, settled

pytestmark = needs_heap
fork = multiprocessing.get_context("fork")
MIB = 1 << 20


class Tagged(numpy.ndarray):
    pass


def noise(dtype, shape=(64, 48, 40)):
    dtype = numpy.dtype(dtype)
    values = numpy.random.default_rng(0).integers(2 if dtype.kind == "b" else 100, size=shape)
    return values.astype(dtype)


def read_only(array):
    array.flags.writeable = False
    return array


DTYPES = [
    *"?bBhHiIlLefdgFDG",
    *(">i4", ">f8", "S3", "U3", "V8", "M8[s]", "m8[ms]", "O"),
    [("a", "i2"), ("b", "f8", (2,))],
    [("a", ">i2"), ("b", "<f4")],
    [("a", "O"), ("b", "f4")],
    numpy.dtype([("a", "i1"), ("b", "f8")], align=True),
    numpy.dtype("f4", metadata={"unit": "m"}),
]
VIEWS = {
    "C": identity,
    "F": numpy.asfortranarray,
    "transposed": lambda array: array.transpose(1, 0, 2),
    "strided": lambda array: array[::2],
    "reversed": lambda array: array[::-1],
    "one row": lambda array: array.reshape(1, -1).T,
    "broadcast": lambda array: numpy.broadcast_to(array[0], array.shape),
    "read-only": read_only,
    "subclass": lambda array: array.view(Tagged),
    "masked": lambda array: numpy.ma.masked_array(array, mask=False),
    "records": lambda array: array.view(numpy.recarray),
}


def facts(array):
    flags = array.flags
    # The padding within an element is no part of its value.
    fields = [numpy.asarray(array[name]) for name in array.dtype.names or ()] or [array]
    content = [field.tolist() if field.dtype.char in "OgG" else field.tobytes() for field in fields]
    form = type(array), array.dtype, array.dtype.metadata, array.shape, flags.c_contiguous, flags.f_contiguous
    return *form, flags.writeable, flags.aligned, content


def through_the_heap(obj):
    """What arrives, having checked that it waited in a block."""
    queue, before = fork.SimpleQueue(), torchshare.stats().tickets
    queue.put(obj)
    assert torchshare.stats().tickets > before
    return queue.get()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_dtype_arrives_as_on_stock_python(dtype):
    array = noise(dtype, (250, 200))
    for each in array, array.T:
        assert facts(through_the_heap(each)) == facts(pickle.loads(pickle.dumps(each)))


@pytest.mark.parametrize("view", VIEWS)
def test_each_order_view_and_subclass_arrives_as_on_stock_python(view):
    array = VIEWS[view](noise("f4"))
    assert facts(through_the_heap(array)) == facts(pickle.loads(pickle.dumps(array)))


def test_an_array_is_a_private_copy_and_holds_no_block():
    before, array = settled().blocks, numpy.ones(MIB, "u1")
    first, second = through_the_heap([array, array])
    assert first is second and settled().blocks == before
    child = fork.Process(target=first.fill, args=(3,))
    child.start(), child.join(TIMEOUT)
    first[0] = 2
    assert (first[1:] == 1).all() and (array == 1).all()


@pytest.mark.parametrize("kind", [bytes, bytearray, lambda data: data.hex(), list])
def test_large_bytes_and_text(kind):
    value = kind(noise("u1").tobytes())
    arrived = through_the_heap({"value": value})["value"]
    assert type(arrived) is type(value) and arrived == value


def test_a_data_frame():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": noise("f8", 50_000), "n": noise("i4", 50_000), "name": "row"})
    frame["kind"] = frame["n"].astype("category")
    arrived = through_the_heap(frame)
    pandas.testing.assert_frame_equal(arrived, frame)
    arrived.loc[0, "x"] = -1
    assert frame.loc[0, "x"] != -1


def test_an_image():
    image = pytest.importorskip("PIL.Image").fromarray(noise("u1", (300, 400, 3)))
    assert through_the_heap(image) == image


def test_a_pipe_and_a_bare_pickler_keep_stocks_bytes():
    array, (reader, writer) = noise("u1", 60_000), fork.Pipe(False)
    writer.send(array)
    assert reader.recv_bytes() == bytes(ForkingPickler.dumps(array)) == pickle.dumps(array)


def test_pools_executors_queues_and_loaders():
    array, queue = noise("f4"), fork.Queue()
    with fork.Pool(1) as pool, ProcessPoolExecutor(1, fork) as executor:
        arrivals = [pool.apply(identity, (array,)), executor.submit(identity, array).result(TIMEOUT)]
    queue.put(array)
    arrivals.append(queue.get(timeout=TIMEOUT))
    arrivals += DataLoader([array], None, collate_fn=identity, num_workers=1, multiprocessing_context=fork)
    assert list(map(facts, arrivals)) == [facts(array)] * 4


def test_without_room_in_the_heap_the_pipe_serves(configure):
    configure(max_bytes=settled().used_bytes + 1024)
    queue, message = fork.Queue(), (noise("f4"), bytes(MIB))
    queue.put(message)
    array, data = queue.get(timeout=TIMEOUT)
    assert facts(array) == facts(message[0]) and data == message[1]


def wait_for(event):
    event.wait(TIMEOUT)


@pytest.mark.parametrize("size", [MIB // 8, MIB, 20 * MIB])
def test_a_pool_does_not_read_its_whole_input(size):
    drawn, go = itertools.count(), fork.Event()

    def arrays():
        while next(drawn) < 200 * MIB // size:
            yield numpy.zeros(size, "u1")

    before = settled().used_bytes
    with fork.Pool(1, wait_for, (go,)) as pool:
        lengths = pool.imap(len, arrays())
        eventually(lambda: torchshare.stats().used_bytes > before + 2 * MIB)
        pool._task_handler.join(0.3)  # Without back-pressure, it would go on in this time.
        assert torchshare.stats().used_bytes <= before + 4 * MIB + 2 * size
        go.set()
        assert set(lengths) == {size}


class Guarded(numpy.ndarray):
    """Only its own pickling code may look at it."""

    def __getattribute__(self, name):
        assert name not in ("base", "flags", "nbytes"), name
        return super().__getattribute__(name)


@pytest.mark.parametrize(
    "make",
    [
        lambda data: data.view(Guarded),
        lambda data: numpy.ma.array(data, mask=data > 50, fill_value=7),
        lambda data: numpy.rec.fromarrays([data, data]),
        lambda data: numpy.ma.masked,
    ],
)
def test_a_subclass_is_pickled_by_its_own_code(make):
    array, queue = make(noise("f8")), fork.Queue()
    queue.put(array)
    assert pickle.dumps(queue.get(timeout=TIMEOUT)) == pickle.dumps(pickle.loads(pickle.dumps(array)))


def test_an_array_that_is_being_updated_arrives_as_one_version():
    counts, queue = numpy.zeros(4 * MIB, "u1"), fork.Queue()
    ends = counts[:: len(counts) - 1]
    with tiny_switch_interval():
        for _ in range(20):
            queue.put(counts)
            while queue.empty():
                ends += 1  # Both change in one step, which holds the GIL.
            arrived = queue.get()
            assert arrived[0] == arrived[-1]


@contextlib.contextmanager
def tiny_switch_interval():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(before)


def limit_address_space(*_):
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + 24 * MIB,) * 2)


def close_descriptors(tasks, answers):
    for descriptor in set(range(3, 1024)) - {tasks._reader.fileno(), answers._writer.fileno()}:
        os.closerange(descriptor, descriptor + 1)


def echo_restricted(restrict, tasks, answers):
    restrict(tasks, answers)
    answers.put("ready")
    answers.put(tasks.get())
    answers.put(len(bytearray(16 * MIB)))


@pytest.mark.parametrize("restrict", [limit_address_space, close_descriptors])
@pytest.mark.parametrize("item", [noise("f4"), noise("f4").tobytes()], ids=["array", "bytes"])
def test_a_restricted_process_receives_and_sends(restrict, item):
    tasks, answers = fork.SimpleQueue(), fork.SimpleQueue()
    torchshare.trim()
    child = fork.Process(target=echo_restricted, args=(restrict, tasks, answers), daemon=True)
    child.start()
    answers.get()
    tasks.put(item)
    assert answers._reader.poll(TIMEOUT) and bytes(answers.get()) == bytes(item)
    assert answers._reader.poll(TIMEOUT) and answers.get() == 16 * MIB
    child.join(TIMEOUT)


class FailsToLoad:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.parametrize("filler", [b"", bytes(100_000)], ids=["small", "large"])
@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue", "Pipe", "Pool"])
def test_nothing_stays_behind_a_message_that_fails_to_load(kind, filler):
    def item():
        return FailsToLoad(), numpy.ones(MIB, "u1"), torch.ones(3), torch.nn.Linear(1, 1), filler

    with contextlib.ExitStack() as stack:
        if kind == "Pool":
            pool, results = stack.enter_context(fork.Pool(1)), []
            send, receive = (
                lambda obj: results.append(pool.apply_async(len, (obj,))),
                lambda: results.pop().get(TIMEOUT),
            )
        elif kind == "Pipe":
            reader, writer = fork.Pipe()
            send, receive = lambda obj: threading.Thread(target=writer.send, args=(obj,)).start(), reader.recv
        else:
            queue = getattr(fork, kind)()
            send, receive = queue.put, queue.get
        before = settled().tickets
        send(item())
        with pytest.raises(ValueError, match="no number"):
            receive()
        assert settled().tickets == before
