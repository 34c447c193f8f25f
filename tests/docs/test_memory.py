"""The manual's remedies for failures of receiving, for limits, and for symptoms without a message."""

import io
import multiprocessing
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import torchshare
from tests.support import TIMEOUT, Peer, eventually, needs_heap, run_command, settled
from torchshare import MessageExpired, TorchShareError

from .rows import follows

pytestmark = needs_heap
MIB = 1 << 20
FORK = multiprocessing.get_context("fork")


def mebibytes(count):
    return torch.ones(count * MIB, dtype=torch.uint8)


@follows("shared memory is gone")
def test_a_tensor_is_stored_with_torch_save():
    message, file = ForkingPickler.dumps(torch.ones(2)), io.BytesIO()
    torch.save(pickle.loads(message), file)
    settled()
    with pytest.raises(MessageExpired, match="shared memory is gone"):
        pickle.loads(message)
    assert [torch.load(io.BytesIO(file.getvalue())).tolist() for _ in range(2)] == [[1, 1]] * 2


def take_and_return(queue, results):
    for tensor in iter(queue.get, None):
        results.put(tensor.item())


@follows("ticket is damaged")
def test_two_readers_use_a_queue():
    tensor = torch.ones(1)
    first, second = (bytes(ForkingPickler.dumps(tensor)) for _ in range(2))
    differs = next(index for index, pair in enumerate(zip(first, second, strict=True)) if len({*pair}) > 1)
    with pytest.raises(TorchShareError, match="ticket is damaged"):
        pickle.loads(first[: differs + 1] + second[differs + 1 :])  # what two readers of one pipe can get
    pickle.loads(first), pickle.loads(second)

    queue, results = FORK.Queue(), FORK.Queue()
    readers = [FORK.Process(target=take_and_return, args=(queue, results)) for _ in range(2)]
    for reader in readers:
        reader.start()
    for item in [*map(torch.tensor, range(50)), None, None]:
        queue.put(item)
    assert sorted(results.get(timeout=TIMEOUT) for _ in range(50)) == list(range(50))
    for reader in readers:
        reader.join(TIMEOUT)


@follows("This tensor is mapped from")
def test_a_mapped_file_is_kept_or_cloned(tmp_path):
    tensor = torch.from_file(str(tmp_path / "data"), shared=True, size=2).fill_(3)
    with Peer() as peer:
        assert peer.call(torch.sum, tensor) == 6
        (tmp_path / "data").unlink()
        with pytest.raises(TorchShareError, match="This tensor is mapped from"):
            peer.call(torch.sum, tensor)
        assert peer.call(torch.sum, tensor.clone()) == 6


def produce(queue, count):
    for _ in range(count):
        queue.put(mebibytes(1))


# A test cannot fill the machine's memory. The limit max_bytes stands in for it, and has the same remedies.
@follows("max_bytes is", "of memory that")
def test_tensors_are_dropped_or_queues_bounded_or_the_limit_raised(configure):
    limit = settled().used_bytes + 8 * MIB
    configure(max_bytes=limit)
    kept = mebibytes(6).share_memory_()
    with pytest.raises(TorchShareError, match="max_bytes is"):
        mebibytes(6).share_memory_()
    del kept
    assert mebibytes(6).share_memory_().is_shared()

    queue = FORK.Queue(maxsize=2)
    producer = FORK.Process(target=produce, args=(queue, 30))
    producer.start()
    eventually(queue.full)
    assert all(queue.get(timeout=TIMEOUT).all() for _ in range(30))
    producer.join(TIMEOUT)

    configure(max_bytes=limit + 8 * MIB)
    assert mebibytes(12).share_memory_().is_shared()


# These two limits are too large to reach here, so the tests check that the remedy lowers what is limited.
@follows("table is full")
def test_stacked_tensors_take_one_block():
    before = settled().blocks
    rows = torchshare.share([torch.ones(2) for _ in range(100)])
    assert settled().blocks == before + 100
    rows = torchshare.share(list(torch.stack(rows)))
    assert settled().blocks == before + 1


@follows("members, and this process would be one more")
def test_a_process_that_has_ended_is_no_member():
    before = settled().members
    for _ in range(3):
        with Peer() as peer:
            assert peer.call(torch.sum, torch.ones(2)) == 2
    eventually(lambda: settled().members <= before)


@follows("Large tensors are slow")
def test_a_larger_idle_cap_keeps_the_pages(configure):
    def idle_after_use(cap):
        configure(max_idle_bytes=cap)
        torchshare.trim()
        mebibytes(16).share_memory_()
        return settled().idle_bytes

    assert idle_after_use(MIB) < 16 * MIB <= idle_after_use(64 * MIB)


@follows("`stats().used_bytes` grows")
def test_a_clone_of_a_view_lets_the_storage_go():
    before = settled().used_bytes
    view = mebibytes(4).share_memory_()[:8]
    assert settled().used_bytes >= before + 4 * MIB
    view = view.clone()
    assert settled().used_bytes <= before and view.all()


@follows("`stats().tickets` grows")
def test_each_pickled_message_is_loaded():
    before = settled().tickets
    messages = [ForkingPickler.dumps(torch.ones(1)) for _ in range(5)]
    assert settled().tickets == before + 5
    assert sum(map(pickle.loads, messages)) == 5 and settled().tickets == before


@follows("A forked child's writes do not reach the parent")
def test_an_argument_of_a_forked_child_is_shared_first():
    def after_child(tensor):
        child = FORK.Process(target=tensor.add_, args=(1,))
        child.start(), child.join(TIMEOUT)
        return tensor.item()

    assert (after_child(torch.zeros(1)), after_child(torch.zeros(1).share_memory_())) == (0, 1)


@follows("A NumPy array no longer follows its tensor")
def test_an_array_is_made_after_sharing():
    tensor = torch.zeros(1)
    early = tensor.numpy()
    late = tensor.share_memory_().numpy()
    with Peer() as peer:
        peer.call(torch.Tensor.add_, tensor, 1)
    assert (early[0], late[0]) == (0, 1)


@pytest.mark.slow
@follows(
    "cannot be reached",
    "which this process cannot read",
    "Install the same version of torchshare",
    "ulimit -n",
    "has closed descriptor",
    "It is no faster",
    "says that a feature is off",
)
def test_the_remedies_that_need_a_family_of_their_own():
    assert run_command([sys.executable, "-m", f"{__package__}.families"]).stdout.count("followed") == 9
