"""Whatever a signal handler raises or sends, at any point of a send or a receive, all stays whole."""

import dataclasses
import functools
import gc
import inspect
import itertools
import multiprocessing.queues
import os
import queue as stdlib_queue
import random
import signal
import sys
import threading

import pytest
import torch

import torchshare
from tests.support import TIMEOUT, eventually, needs_heap, run_script, settled

pytestmark = needs_heap
fork = multiprocessing.get_context("fork")
PACKAGE = os.path.dirname(torchshare.__file__)


def interrupted(action, point, handler):
    """Call `handler` at that point where torchshare may get a signal. Returns False if there are fewer."""
    points = itertools.count()

    def watch(frame, event, function):
        # On Python 3.14 no `with` statement survives an exception just after its `__enter__`.
        if event == "c_return" and function.__name__ == "__enter__":
            return
        # A generator that is being closed cannot raise.
        ours = (
            frame.f_code.co_filename.startswith(PACKAGE) and not frame.f_code.co_flags & inspect.CO_GENERATOR
        )
        if event in ("call", "c_return") and ours and next(points) == point:
            on_signal(14, sys._getframe())

    def on_signal(number, frame):
        handler()

    sys.setprofile(watch)
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(points) > point


def raised_at(action, point, kind):
    """Raise a `kind` at that point, and check that the caller gets it. Returns False if there are fewer."""
    error = kind("from the handler")

    def handler():
        raise error

    try:
        assert not interrupted(action, point, handler), f"the exception at point {point} was swallowed"
    except kind as caught:
        assert caught is error and error.args == ("from the handler",)
        error.__traceback__ = None
        return True
    return False


@dataclasses.dataclass
class Step:
    first: torch.Tensor
    second: torch.Tensor

    def __iter__(self):
        return iter((self.first, self.second))


def plain():
    return Step(torch.arange(5.0), torch.eye(2).to_sparse())


def hooked():
    parameter = torch.nn.Parameter(torch.arange(5.0))
    parameter.register_hook(torch.neg)
    parameter.note = range(3)
    return Step(parameter, torch.eye(2).to_sparse_csr())


def assert_intact(message):
    churn = [torchshare.empty(5).fill_(-1) for _ in range(4)]
    assert [t.to_dense().tolist() for t in message] == [[0, 1, 2, 3, 4], [[1, 0], [0, 1]]] and churn
    if message.first.requires_grad:
        assert (len(message.first._backward_hooks), message.first.note) == (1, range(3))


class Subclass(multiprocessing.queues.Queue):
    pass


class Channel:
    """A channel of that kind that has been used before, with room for four messages."""

    def __init__(self, kind):
        self.queue = None
        if kind == "Pipe":
            self.reader, writer = fork.Pipe(False)
            self.send, self.receive = writer.send, self.reader.recv
        elif kind == "SimpleQueue":
            self.reader = fork.SimpleQueue()
            self.send, self.receive = self.reader.put, self.reader.get
        else:
            self.reader = self.queue = Subclass(4, ctx=fork) if kind == "Subclass" else getattr(fork, kind)(4)
            self.send = functools.partial(self.queue.put, timeout=TIMEOUT)
            self.receive = functools.partial(self.queue.get, timeout=TIMEOUT)
        self.send(hooked())
        self.drain()

    def drain(self):
        """Returns all that was sent, and checks that the queue has its slots again."""
        self.send(None)
        arrivals = list(iter(self.receive, None))
        if self.queue is not None:
            assert self.queue.qsize() == 0
            while not self.queue._notempty._waiters:
                self.queue._thread.join(0.0001)
        return arrivals

    def close(self):
        self.reader.close()
        if self.queue is not None:
            self.queue.join_thread()


@pytest.fixture
def channel(request, capfd):
    before, channel = settled().blocks, Channel(request.param)
    yield channel
    channel.close()
    vars(channel).clear()
    assert settled().blocks == before and capfd.readouterr() == ("", "")


def on(*kinds):
    return pytest.mark.parametrize("channel", kinds, indirect=True)


KINDS = [KeyboardInterrupt, TimeoutError, RuntimeError, ValueError, AttributeError, KeyError]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("channel", "make", "kind"),
    [
        *itertools.product(["Pipe", "Queue"], [plain, hooked], KINDS),
        *itertools.product(["SimpleQueue", "JoinableQueue", "Subclass"], [plain], KINDS[:2]),
    ],
    indirect=["channel"],
)
def test_an_exception_at_every_point_of_a_send(channel, make, kind):
    for point in itertools.count():
        message = make()
        if not raised_at(functools.partial(channel.send, message), point, kind):
            break
        assert_intact(message)
        channel.send(message)
        arrivals = channel.drain()
        assert len(arrivals) in (1, 2)
        for arrived in arrivals:
            assert_intact(arrived)
            assert arrived.first.data_ptr() == message.first.data_ptr()
    [arrived] = channel.drain()
    assert_intact(arrived)
    assert point > 5


@on("Pipe", "Queue")
@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("make", [plain, hooked])
def test_an_exception_at_every_point_of_a_receive(channel, make, kind):
    for point in itertools.count():
        message = make()
        channel.send(message)
        if not raised_at(channel.receive, point, kind):
            break
        channel.send(message)
        for arrived in channel.drain():
            assert_intact(arrived)
    assert point > 5


@on("Pipe", "Queue")
@pytest.mark.parametrize("make", [plain, hooked])
def test_a_handler_that_sends_the_same_tensors_at_every_point(channel, make):
    for point in itertools.count():
        message = make()
        send = functools.partial(channel.send, message)
        if not interrupted(send, point, send):
            break
        arrivals = channel.drain()
        assert [arrived.first.data_ptr() for arrived in arrivals] == [message.first.data_ptr()] * 2
        for each in (message, *arrivals):
            assert_intact(each)
    assert point > 5 and len(channel.drain()) == 1


def test_a_finalizer_that_shares_the_tensor_being_moved_gets_the_same_block():
    """The collector can run Python in the middle of a native call, and a signal handler with it."""
    addresses, usual = [], gc.get_threshold()

    def share(phase, _):
        if phase == "start":
            addresses.append(tensor.share_memory_().data_ptr())

    for threshold in range(1, 30):
        tensor = torch.arange(100.0)
        gc.collect(0)
        gc.callbacks.append(share)
        gc.set_threshold(threshold, 1 << 30, 1 << 30)
        try:
            tensor.share_memory_()
        finally:
            gc.set_threshold(*usual)
            gc.callbacks.remove(share)
        assert tensor.tolist() == [*range(100)] and set(addresses) <= {tensor.data_ptr()}
        addresses.clear()


@pytest.mark.slow
def test_a_fork_at_every_point_of_a_move():
    """The child is what a fork by another thread would make: its move never goes on."""
    for point in itertools.count():
        tensor, (near, far) = torch.zeros(4), fork.Pipe()
        if not interrupted(tensor.share_memory_, point, functools.partial(fork_receiver, far)):
            break
        near.send(tensor.fill_(7))
        assert near.poll(TIMEOUT) and near.recv() == [7] * 4
        os.waitpid(near.recv(), 0)
    assert point > 5


def fork_receiver(connection):
    if os.fork() == 0:
        try:
            connection.send(connection.recv().tolist())
            connection.send(os.getpid())
        finally:
            os._exit(0)


def test_a_forked_child_does_not_cancel_what_waits_for_its_parents_feeder():
    queue = fork.Queue()
    with queue._wlock:
        for _ in range(3):
            queue.put(plain())
        child = fork.Process(target=gc.collect)
        child.start(), child.join(TIMEOUT)
    for _ in range(3):
        assert_intact(queue.get(timeout=TIMEOUT))


def send_until_blocked(writer, size, count):
    for number in itertools.count():
        count.value = number
        writer.send((torch.ones(100), random.randbytes(size)))


@pytest.mark.parametrize("size", [1000, 10_000, 100_000])
def test_what_a_killed_sender_had_pickled_but_not_written_is_freed(size):
    before, (reader, writer), sent = settled().blocks, fork.Pipe(False), fork.RawValue("i", -1)
    sender = fork.Process(target=send_until_blocked, args=(writer, size, sent))
    sender.start()

    def is_blocked():
        with open(f"/proc/{sender.pid}/stat") as status:
            asleep = status.read().rpartition(")")[2].split()[0] == "S"
        return asleep and torchshare.stats().tickets > sent.value >= 0 and reader.poll()

    eventually(lambda: is_blocked() and not sender.join(0.05) and is_blocked())
    sender.kill(), sender.join(TIMEOUT)
    assert [reader.recv()[0].sum() for _ in range(sent.value)] == [100] * sent.value
    eventually(lambda: torchshare.stats().blocks == before)


@pytest.mark.parametrize("wait", [{"block": False}, {"timeout": 0.01}])
@pytest.mark.parametrize("make", [plain, hooked])
def test_a_put_that_finds_no_room_moves_nothing(make, wait):
    queue, message = fork.Queue(1), make()
    queue.put(None)
    with pytest.raises(stdlib_queue.Full):
        queue.put(message, **wait)
    assert not message.first.is_shared() and queue.get(timeout=TIMEOUT) is None


@pytest.mark.parametrize("waits_in", ["put", "get", "send", "recv"])
def test_a_handler_runs_while_a_call_waits(waits_in):
    full, empty, (reader, writer) = fork.Queue(1), fork.Queue(), fork.Pipe(False)
    full.put(None)
    calls = {
        "put": lambda: full.put(plain()),
        "get": empty.get,
        "send": lambda: writer.send((plain(), bytes(1 << 20))),
        "recv": reader.recv,
    }
    usual = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
            calls[waits_in]()
    finally:
        signal.signal(signal.SIGUSR1, usual)
    empty.put(1)
    assert (empty.get(timeout=TIMEOUT), full.get(timeout=TIMEOUT), full.qsize()) == (1, None, 0)


@pytest.mark.slow
def test_real_signals_tear_no_message_and_lose_no_slot():
    result = run_script("""
        import multiprocessing, random, signal, sys, torch, torchshare

        torch.set_num_threads(1)
        fork = multiprocessing.get_context("fork")

        def on_alarm(*_):
            global armed
            if armed:
                armed = False
                raise TimeoutError

        def consume(receive, report):
            seen = []
            for number, tensor, _ in iter(receive, None):
                assert tensor.min() == tensor.max() == number
                seen.append(number)
            report.send(seen)

        signal.signal(signal.SIGALRM, on_alarm)
        queue, (reader, writer), (answers, report) = fork.Queue(2), fork.Pipe(False), fork.Pipe(False)
        for send, receive in (queue.put, queue.get), (writer.send, reader.recv):
            consumer = fork.Process(target=consume, args=(receive, report))
            consumer.start()
            send((-1, torch.tensor(-1), None))
            returned, interrupts = [-1], 0
            for number in range(10**6):
                size, extra = random.choice([(4, 0), (4, 0), (1 << 18, 0), (4, 200_000)])
                message = number, torch.full((size,), number), bytes(extra)
                try:
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, 10 ** random.uniform(-5.5, -3))
                    send(message)
                    armed = False
                    returned.append(number)
                except TimeoutError:
                    interrupts += 1
                    assert message[1].min() == message[1].max() == number
                if interrupts >= 150:
                    break
            signal.setitimer(signal.ITIMER_REAL, 0)
            send(None)
            seen = answers.recv()
            consumer.join()
            assert seen == sorted(set(seen)) and set(returned) <= set(seen) and queue.qsize() == 0
        del message
        assert torchshare.stats().blocks == 0
    """)
    assert result.stderr == ""
