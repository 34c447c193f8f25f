"""A non-leaf tensor is refused loudly on every channel, and the channel stays usable."""

import collections
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.pool import MaybeEncodingError

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support import TIMEOUT, identity, needs_heap, settled

fork = multiprocessing.get_context("fork")
Pair = collections.namedtuple("Pair", "left right")


def refused():
    return pytest.raises(RuntimeError, match=r"(?s)requires_grad.*detach\(\) first")


def loss(*_):
    return torch.ones(2, requires_grad=True) * 2


class Box:
    def __init__(self, content):
        self.content = content


class Subclass(torch.Tensor):
    pass


NON_LEAVES = {
    "dense": loss,
    "view": lambda: torch.nn.Parameter(torch.ones(3))[1:],
    "coo": lambda: torch.eye(2).to_sparse().requires_grad_() * 2,
    "csr": lambda: torch.eye(2, requires_grad=True).to_sparse_csr(),
    "subclass": lambda: loss().as_subclass(Subclass),
}
CONTAINERS = {
    "bare": identity,
    "nested": lambda t: [0, ({"a": [t]},)],
    "named tuple": lambda t: Pair(1, t),
    "ordered dict": lambda t: collections.OrderedDict(a=t),
    "default dict": lambda t: collections.defaultdict(list, a=t),
    "key": lambda t: {t: 1},
    "late": lambda t: [*range(50_000), t],
}


def channel(kind):
    if kind == "Pipe":
        near, far = fork.Pipe()
        return near.send, far.recv
    queue = getattr(fork, kind)(*([1] if kind != "SimpleQueue" else []))
    return queue.put, queue.get


@pytest.mark.parametrize("kind", ["Queue", "JoinableQueue", "SimpleQueue", "Pipe"])
def test_the_sending_call_raises(kind):
    send, receive = channel(kind)
    for make in NON_LEAVES.values():
        for wrap in CONTAINERS.values():
            with refused():
                send(wrap(make()))
    send(loss().detach())
    assert receive().tolist() == [2, 2]


@pytest.mark.parametrize("kind", ["Queue", "JoinableQueue"])
def test_what_only_the_feeder_meets_raises_from_get(kind):
    send, receive = channel(kind)
    send(Box(loss()))
    with refused() as caught:
        receive(timeout=TIMEOUT)
    assert "message.content" in str(caught.value)
    send("next")
    assert receive(timeout=TIMEOUT) == "next"


@pytest.mark.parametrize("marks_it_done", [False, True])
def test_join_does_not_wait_for_a_refused_item(marks_it_done):
    queue = fork.JoinableQueue()
    queue.put(Box(loss()))
    queue.put("next")
    with refused():
        queue.get(timeout=TIMEOUT)
    if marks_it_done:
        queue.task_done()
    assert queue.get(timeout=TIMEOUT) == "next"
    queue.task_done()
    joiner = threading.Thread(target=queue.join, daemon=True)
    joiner.start()
    joiner.join(TIMEOUT)
    assert not joiner.is_alive()
    with pytest.raises(ValueError, match="too many times"):
        queue.task_done()


def put_and_exit(queue):
    queue.put(Box(loss()))
    queue.put("last")


def test_a_refusal_survives_its_senders_exit():
    queue = fork.Queue()
    child = fork.Process(target=put_and_exit, args=(queue,))
    child.start()
    child.join(TIMEOUT)
    with refused():
        queue.get(timeout=TIMEOUT)
    assert queue.get(timeout=TIMEOUT) == "last"


def test_a_cycle_does_not_hide_a_tensor_from_put():
    cycle = []
    cycle += [cycle, cycle, [[loss()]]]
    with refused():
        fork.Queue().put(cycle)


def test_pool():
    with fork.Pool(1) as pool:
        result = pool.apply_async(identity, (loss(),))
        with refused():
            result.get(TIMEOUT)
        with refused() as caught:
            pool.map(loss, [1])
        assert isinstance(caught.value, MaybeEncodingError)  # as it is without torchshare
        assert pool.apply(identity, (3,)) == 3


def test_executor():
    with ProcessPoolExecutor(1, mp_context=fork) as executor:
        for future in (executor.submit(identity, loss()), executor.submit(loss)):
            with refused():
                future.result(TIMEOUT)
        assert executor.submit(identity, 3).result(TIMEOUT) == 3


def test_manager():
    with fork.Manager() as manager:
        items = manager.list()
        with refused():
            items.append(loss())
        items.append(3)
        assert list(items) == [3]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_process_start(method):
    with refused():
        multiprocessing.get_context(method).Process(target=identity, args=(loss(),)).start()


def spoil_batch_two(samples):
    return [loss() if samples == [2] else torch.tensor(samples)]


@pytest.mark.parametrize("persistent", [False, True])
def test_data_loader_raises_at_that_batch_and_goes_on(persistent):
    loader = DataLoader(
        range(5), num_workers=2, collate_fn=spoil_batch_two, persistent_workers=persistent, timeout=TIMEOUT
    )
    for _ in range(2):
        batches = iter(loader)
        assert [next(batches)[0].item() for _ in range(2)] == [0, 1]
        with refused():
            next(batches)
        assert [batch[0].item() for batch in batches] == [3, 4]
    batches._shutdown_workers()  # the collector would wait for them for seconds


@needs_heap
def test_a_failed_send_frees_its_tickets():
    near, far = fork.Pipe()
    before = settled()
    with refused():
        near.send([torch.ones(100), loss()])
    far.close()
    with pytest.raises(BrokenPipeError):
        near.send(torch.ones(100))
    assert (settled().blocks, settled().tickets) == (before.blocks, before.tickets)


@pytest.mark.parametrize("item", [int, lambda number: {"n": number}, Box])
def test_a_refusal_names_its_place_among_very_many_items(item):
    items = [item(number) for number in range(300_000)]
    items[250_123] = Box(loss())
    with refused() as caught:
        fork.SimpleQueue().put({"items": items})
    assert "message['items'][250123].content" in str(caught.value)
