"""Every channel, under every start method, shares what it carries."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import connection
from multiprocessing.pool import ThreadPool
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing as mp
from torch.utils.data import DataLoader, default_collate

import torchshare
from tests.support import ON_HEAP, TIMEOUT, buffers, needs_heap, settled

pytestmark = pytest.mark.timeout(240)


def payload():
    weight = torch.nn.Parameter(torch.ones(3))
    weight.register_hook(lambda gradient: gradient * 7)
    return {
        "dense": torch.ones(2, 3),
        "coo": torch.eye(3).to_sparse(),
        "csr": torch.eye(3).to_sparse_csr(),
        "w": weight,
    }


def double(message):
    message["w"].sum().backward()
    assert type(message["w"]) is torch.nn.Parameter and message["w"].grad.tolist() == [7, 7, 7]
    for tensor in message.values():
        assert tensor.is_shared()
        buffers(tensor)[-1].mul_(2)
    return torch.arange(4)


def assert_doubled(message, answer=None):
    assert answer is None or answer.tolist() == [0, 1, 2, 3]
    for name, tensor in payload().items():
        assert message[name].layout == tensor.layout
        assert torch.equal(message[name].detach().to_dense(), 2 * tensor.detach().to_dense()), name


def answer_once(inbox, outbox):
    receive, send = (inbox.recv, outbox.send) if hasattr(inbox, "recv") else (inbox.get, outbox.put)
    send(double(receive()))
    receive()  # on torch's transport a message needs its sender


def talk(context, theirs, send, receive):
    child = context.Process(target=answer_once, args=theirs, daemon=True)
    child.start()
    message = payload()
    send(message)
    assert_doubled(message, receive())
    send(None)
    child.join(TIMEOUT)
    assert child.exitcode == 0


@pytest.mark.parametrize("kind", ["Queue", "JoinableQueue", "SimpleQueue"])
def test_queues(kind, method):
    context = mp.get_context(method)
    inbox, outbox = getattr(context, kind)(), getattr(context, kind)()
    talk(context, (inbox, outbox), inbox.put, outbox.get)


@pytest.mark.parametrize("duplex", [True, False])
def test_pipe(duplex, method):
    context = mp.get_context(method)
    (inbox, ours_out), (ours_in, outbox) = context.Pipe(duplex), context.Pipe(duplex)
    talk(context, (inbox, outbox), ours_out.send, ours_in.recv)


def test_torchs_connection_wrapper():
    from torch.multiprocessing.queue import ConnectionWrapper, Queue

    context = mp.get_context("fork")
    ours, theirs = map(ConnectionWrapper, context.Pipe())
    talk(context, (theirs, theirs), ours.send, ours.recv)
    inbox, outbox = Queue(ctx=context), Queue(ctx=context)
    talk(context, (inbox, outbox), inbox.put, outbox.get)


def test_pool(method):
    messages = [payload() for _ in range(4)]
    with mp.get_context(method).Pool(1) as pool:
        answers = [pool.apply(double, (messages[0],)), *pool.map(double, messages[1:3])]
        answers += pool.imap(double, iter(messages[3:]))
    for message, answer in zip(messages, answers, strict=True):
        assert_doubled(message, answer)


def test_executor(method):
    message = payload()
    with ProcessPoolExecutor(1, mp_context=mp.get_context(method)) as executor:
        assert_doubled(message, executor.submit(double, message=message).result(TIMEOUT))


def test_manager(method):
    context = mp.get_context(method)
    with context.Manager() as manager:
        inbox, outbox = manager.Queue(), manager.Queue()
        talk(context, (inbox, outbox), inbox.put, outbox.get)
        tensor = torch.zeros(3)
        table = manager.dict(tensor=tensor)
        table["tensor"].add_(1)
        assert tensor.tolist() == [1, 1, 1]


def double_for_rank(rank, message):
    double(message)


def inherited(method):
    """Under fork, arguments are inherited and not sent, so sharing them is up to the program."""
    message = payload()
    for tensor in message.values() if method == "fork" else ():
        tensor.share_memory_()
    return message


@pytest.mark.slow
def test_process_arguments(method):
    message = inherited(method)
    child = mp.get_context(method).Process(target=double, args=(message,))
    child.start()
    child.join(TIMEOUT)
    assert child.exitcode == 0
    assert_doubled(message)


@pytest.mark.slow
def test_mp_spawn(method):
    message = inherited(method)
    mp.start_processes(double_for_rank, (message,), start_method=method)
    assert_doubled(message)


def test_fork_neither_moves_nor_refuses_arguments():
    private, loss = torch.zeros(3), torch.ones(1, requires_grad=True) * 2
    child = mp.get_context("fork").Process(target=lambda tensor, _: tensor.add_(1), args=(private, loss))
    child.start()
    child.join(TIMEOUT)
    assert child.exitcode == 0 and not private.is_shared() and private.sum() == 0


def collate_and_look(samples):
    batch = default_collate(samples)
    return batch, batch.is_shared(), torchshare.stats().transport


def test_data_loader_collates_into_shared_memory(method):
    samples = torch.arange(24.0).view(8, 3)
    loader = DataLoader(
        samples, 2, num_workers=1, collate_fn=collate_and_look, multiprocessing_context=method
    )
    batches, shared, transports = zip(*loader, strict=True)
    assert torch.equal(torch.cat(batches), samples)
    assert all(shared) and set(transports) == {"heap" if ON_HEAP else "torch"}


@pytest.mark.parametrize("address", [None, ("127.0.0.1", 0)], ids=["unix", "loopback"])
def test_listener_on_this_host_shares(address):
    with (
        connection.Listener(address) as listener,
        connection.Client(listener.address) as ours,
        listener.accept() as theirs,
    ):
        talk(mp.get_context("fork"), (theirs, theirs), ours.send, ours.recv)


@pytest.mark.parametrize("strategy", sorted(mp.get_all_sharing_strategies()))
@needs_heap
def test_the_heap_serves_either_strategy(strategy, peer):
    before, previous = settled().blocks, mp.get_sharing_strategy()
    mp.set_sharing_strategy(strategy)
    try:
        tensor = torch.ones(3)
        assert peer.echo(tensor).data_ptr() == tensor.data_ptr()
    finally:
        mp.set_sharing_strategy(previous)
    assert settled().blocks == before + 1


@needs_heap
def test_put_moves_storages_before_it_returns():
    queue = multiprocessing.Queue()
    model, tensor = torch.nn.Linear(2, 2), torch.ones(3)
    with queue._wlock:  # keeps the feeder on the first message
        queue.put(None)
        queue.put([model, {"key": (tensor,)}])
        assert tensor.is_shared() and model.weight.is_shared()
    assert queue.get(timeout=TIMEOUT) is None
    assert queue.get(timeout=TIMEOUT)[1]["key"][0].tolist() == [1, 1, 1]


class Recorder:
    def __init__(self):
        self.tensor, self.threads = torch.ones(1), []

    def __getstate__(self):
        import threading

        self.threads.append(threading.current_thread().name)
        return {}


def test_put_leaves_user_code_to_the_feeder():
    queue, recorder = multiprocessing.Queue(), Recorder()
    queue.put([recorder])
    queue.get(timeout=TIMEOUT)
    assert recorder.threads == ["QueueFeederThread"] and not recorder.tensor.is_shared()


def test_a_thread_pool_shares_nothing():
    tensor = torch.ones(3)
    with ThreadPool(1) as pool:
        assert pool.apply(torch.sum, (tensor,)) == 3
    assert not tensor.is_shared()


@pytest.mark.parametrize("protocol", [None, -1, *range(pickle.HIGHEST_PROTOCOL + 1)])
def test_messages_without_tensors_are_unchanged_on_the_wire(protocol):
    import collections
    import decimal
    import http

    message = [
        collections.OrderedDict(a={1.5}),
        decimal.Decimal(3),
        http.HTTPStatus.OK,
        http.HTTPStatus,
        2j,
        len,
    ]
    assert bytes(ForkingPickler.dumps(message, protocol)) == pickle.dumps(message, protocol)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_protocol_carries_tensors_and_hooks(protocol):
    message = payload()
    assert_doubled(message, double(pickle.loads(ForkingPickler.dumps(message, protocol))))


class Sink:
    def __init__(self):
        self.tensor = torch.zeros(1)

    def __call__(self, value):
        self.tensor += value

    def __iter__(self):
        return iter([-1])


def test_a_pool_moves_only_what_it_sends():
    sink, table = Sink(), {-2: torch.ones(1)}
    with mp.get_context("fork").Pool(1) as pool:
        pool.apply_async(abs, (-5,), callback=sink).wait(TIMEOUT)
        assert (pool.map(abs, table), list(pool.imap(func=abs, iterable=sink))) == ([2], [1])
    assert sink.tensor == 5 and not sink.tensor.is_shared() and not table[-2].is_shared()


def test_pickle_takes_a_connection_as_it_does_on_stock_python():
    for end in multiprocessing.Pipe():
        assert b"torchshare" not in pickle.dumps(end)
