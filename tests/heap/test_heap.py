"""The heap through its public functions: accounting, reuse, limits, and what torch does with a block."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy
import pytest
import torch
from torch.multiprocessing import reductions

import torchshare
from tests.support import needs_heap, run_script, settled

MIB = 1 << 20


@pytest.fixture(autouse=True)
def no_earlier_garbage():
    """What other tests have dropped would otherwise become idle memory in the middle of one of these."""
    settled()


@pytest.mark.parametrize(
    "size", [(), (0,), (5,), (2, 3), ((2, 0, 3),), ([4, 1],), (torch.Size([3, 2]),)], ids=str
)
def test_empty_is_like_torchs(size):
    tensor, model = torchshare.empty(*size, dtype=torch.int16), torch.empty(*size or [()], dtype=torch.int16)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == (model.shape, model.stride(), model.dtype)
    assert tensor.is_shared() and torchshare.empty(1).dtype == torch.get_default_dtype()


def test_empty_refuses_a_bad_size():
    with pytest.raises(RuntimeError, match="negative"):
        torchshare.empty(-1)


def test_sending_an_empty_tensor_copies_nothing(peer):
    tensor = torchshare.empty(1000).fill_(2)
    address = tensor.data_ptr()
    assert peer.call(torch.sum, tensor) == 2000 and tensor.data_ptr() == address


@needs_heap
def test_blocks_are_counted_aligned_reused_and_returned():
    torchshare.trim()
    before = settled()
    tensors = [torchshare.empty(n, dtype=torch.uint8).fill_(1) for n in (8 * MIB, 1, 100)]
    addresses = [tensor.data_ptr() for tensor in tensors]
    during = settled()
    assert all(address % 64 == 0 for address in addresses)
    assert (during.blocks - before.blocks, during.used_bytes - before.used_bytes) == (3, 8 * MIB + 64 + 128)
    del tensors
    assert settled().used_bytes == before.used_bytes and settled().idle_bytes >= 8 * MIB
    assert torchshare.empty(2 * MIB).data_ptr() == addresses[0]
    torchshare.trim()
    assert settled().idle_bytes == 0 and settled().resident_bytes < before.resident_bytes + MIB


@needs_heap
def test_idle_memory_stays_under_its_cap(configure):
    torchshare.trim()
    before = settled()
    configure(max_idle_bytes="8MiB")
    tensors = [torchshare.empty(MIB).fill_(1) for _ in range(10)]
    assert settled().resident_bytes >= before.resident_bytes + 40 * MIB
    del tensors
    assert 4 * MIB <= settled().idle_bytes <= 8 * MIB
    assert settled().resident_bytes < before.resident_bytes + 9 * MIB


@pytest.mark.slow
@needs_heap
@pytest.mark.parametrize("length", [12 * MIB, 12 * MIB + 1, 9 * MIB - 5, 7 * MIB + 100, 20 * MIB])
def test_a_block_above_the_idle_cap_reuses_the_part_that_stayed_warm(configure, length):
    torchshare.trim()
    configure(max_idle_bytes="8MiB")
    address = torch.full((12 * MIB,), 1, dtype=torch.uint8).share_memory_().data_ptr()
    assert settled().idle_bytes == 7 * MIB
    data = torch.randint(256, (length,), dtype=torch.uint8)
    tensor = data.clone().share_memory_()
    assert tensor.data_ptr() == address and settled().idle_bytes == 0
    assert torch.equal(tensor, data)


@needs_heap
def test_a_request_above_max_bytes_changes_nothing(configure, peer):
    limit = settled().used_bytes + 2 * MIB
    configure(max_bytes=limit)
    tensor = torch.arange(MIB, dtype=torch.int32)
    address = tensor.data_ptr()
    for attempt in (
        tensor.share_memory_,
        lambda: peer.echo(tensor),
        lambda: torch.multiprocessing.Queue().put(tensor),
    ):
        with pytest.raises(torchshare.TorchShareError, match=rf"{4 * MIB} bytes.*{limit} bytes.*max_bytes="):
            attempt()
    assert tensor.data_ptr() == address and not tensor.is_shared()
    assert torch.equal(tensor, torch.arange(MIB, dtype=torch.int32))
    assert peer.echo(torch.ones(3)).sum() == 3


@needs_heap
def test_a_request_above_the_machines_memory_is_refused():
    with pytest.raises(torchshare.TorchShareError, match=r"32\.0 TiB.*memory that this.*Drop tensors"):
        torchshare.empty(1 << 43)


@pytest.mark.slow
@needs_heap
def test_twenty_thousand_tensors_need_no_descriptor_or_mapping_each():
    run_script("""
        import resource, torch, torch.multiprocessing as mp, torchshare

        def mappings():
            with open("/proc/self/maps") as lines:
                return sum("memfd" in line for line in lines)

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        fork = mp.get_context("fork")
        queue = fork.Queue()
        fork.Process(target=lambda: [queue.put(torch.full((50,), i)) for i in range(20_000)]).start()
        held = [queue.get(timeout=60) for _ in range(20_000)]
        assert torch.equal(torch.stack(held), torch.arange(20_000)[:, None].expand(-1, 50))
        assert torchshare.stats().blocks == 20_000 and mappings() < 20
    """)


@needs_heap
def test_resizing_to_nothing_harms_no_message_and_no_array():
    tensor = torch.ones(4)
    unread, array = ForkingPickler.dumps(tensor), tensor.numpy()
    assert tensor.untyped_storage().resize_(0).nbytes() == 0
    assert pickle.loads(unread).tolist() == [1] * 4
    churn = [torchshare.empty(4).fill_(7) for _ in range(4)]
    assert array.tolist() == [1] * 4 and churn


def test_a_numpy_source_stops_aliasing_as_it_does_on_stock_torch():
    array = numpy.ones(4)
    torch.from_numpy(array).share_memory_().mul_(2)
    assert array.tolist() == [1] * 4


def test_copies_of_a_shared_tensor_are_private():
    tensor, file = torch.arange(4).share_memory_(), io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    for other in (
        copy.deepcopy(tensor),
        tensor.clone(),
        pickle.loads(pickle.dumps(tensor)),
        torch.load(file),
    ):
        assert not other.is_shared() and torch.equal(other, tensor)
    assert b"torchshare" not in file.getvalue()


@needs_heap
def test_a_block_cannot_be_resized():
    storage = torch.ones(4).share_memory_().untyped_storage()
    with pytest.raises(RuntimeError, match="not resizable"):
        storage.resize_(64)
    assert storage.is_shared() and storage.new().nbytes() == 0


@needs_heap
@pytest.mark.parametrize("name", ["_share_fd_cpu_", "_share_filename_cpu_"])
def test_torchs_private_sharing_does_not_end_a_blocks_in_silence(name):
    tensor = torch.ones(4)
    unread = ForkingPickler.dumps(tensor)
    with pytest.raises(torchshare.TorchShareError, match="stop seeing its writes"):
        getattr(tensor.untyped_storage(), name)()
    assert pickle.loads(unread).data_ptr() == tensor.data_ptr()


@needs_heap
def test_a_storage_that_torch_has_shared_keeps_torchs_route(peer):
    tensor = torch.ones(4).share_memory_()
    tensor.untyped_storage()._share_fd_cpu_()  # nobody else has it, so it may leave the heap
    address = tensor.data_ptr()
    peer.call(torch.Tensor.neg_, tensor)
    assert tensor.data_ptr() == address and tensor.tolist() == [-1] * 4


def test_torchs_reducers_can_still_be_called(peer):
    tensor = torch.ones(4).share_memory_()
    make, arguments = reductions.reduce_storage(tensor.untyped_storage())
    assert make(*arguments).data_ptr() == tensor.data_ptr()
    reductions.init_reductions()
    assert peer.echo(torch.tensor(1j).conj()).item() == -1j
