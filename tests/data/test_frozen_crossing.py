"""Frozen data in other processes."""

import multiprocessing
import operator
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchshare
from torchshare import freeze
from torchshare._channels import sending
from torchshare._data import snapshot
from torchshare._pickling.message import Route

from ..support import TIMEOUT, Peer, needs_heap, run_script, settled
from .test_freeze import ARRAYS, EQUAL_KEYS, with_defaults

VIEWS = {
    "whole": lambda a: a,
    "slice": lambda a: a[3:, 10:20],
    "reversed": lambda a: a[::-3, ::-1],
    "transposed": lambda a: a.T,
    "bytes": lambda a: a.view(np.uint8)[1, 3:],
    "broadcast": lambda a: np.broadcast_to(a[2], (500, 1000)),
    "windows": lambda a: np.lib.stride_tricks.sliding_window_view(a[1], 400),
    "buffer": lambda a: np.frombuffer(a.data, np.int32, offset=8),
    "nothing": lambda a: a[100:],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_crosses_as_a_view(peer, name):
    frozen = freeze(np.arange(100_000).reshape(100, 1000))
    view = VIEWS[name](frozen)
    back = peer.echo(view)
    assert np.array_equal(back, view) and back.strides == view.strides and not back.flags.writeable
    assert back.size == 0 or back.ctypes.data == view.ctypes.data
    message = ForkingPickler.dumps(view)
    assert len(message) < 1000 and np.array_equal(pickle.loads(message), view)


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue"])
def test_a_queue_which_copies_large_arrays_does_not_copy_a_frozen_one(kind):
    frozen, queue = freeze(np.arange(1 << 18)), getattr(multiprocessing, kind)()
    for message in [frozen], [frozen[1:], torch.ones(1)]:
        queue.put(message)
        back = queue.get()[0]
        assert back.ctypes.data == message[0].ctypes.data and not back.flags.writeable
    queue.close()


def test_every_kind_of_array_crosses(peer):
    for array in ARRAYS.values():
        back = peer.echo(freeze(array))
        assert (type(back), back.dtype, back.tolist()) == (type(array), array.dtype, array.tolist())
        assert not back.flags.writeable


def test_other_arrays_still_cross_as_copies(peer):
    frozen = freeze(np.arange(4))
    masked, read_only = np.ma.masked_array(frozen, [0, 1, 0, 0]), np.frombuffer(b"ab", np.uint8)
    assert peer.echo(masked).tolist() == [0, None, 2, 3] and peer.echo(read_only).tolist() == [97, 98]
    assert peer.echo(frozen + 1).flags.writeable


def _read(records, index):
    return records[-1], len(records), index["k77"], torchshare.stats().used_bytes


def test_a_list_and_a_mapping_cross_without_a_copy(peer):
    records = freeze({"i": i, "pad": "x" * 1000} for i in range(3000))
    index = freeze({f"k{i}": i for i in range(100)})
    assert torchshare.check((records, index)).ok and settled().tickets == 0
    last, length, value, used = peer.call(_read, records[10::2], index)
    assert (last["i"], length, value, used) == (2998, 1495, 77, settled().used_bytes)
    message = ForkingPickler.dumps(records)
    assert len(message) < 5000 and pickle.loads(message) == records


def test_a_default_crosses_with_its_mapping(peer):
    for original in with_defaults():
        assert peer.call(operator.getitem, freeze(original), "A") == original["A"]


def _halve(array):
    return torch.from_numpy(array).div_(2).unique().tolist(), np.unique(array).tolist()


def _values_of(*arrays):
    return [np.unique(np.asarray(array)).tolist() for array in arrays]


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("length", [3, 100_000])
def test_a_write_stays_in_the_process_that_made_it(peer, length):
    array = freeze(np.full(length, 8.0))
    assert peer.call(_halve, array) == ([4], [4]) and _values_of(array) == [[8]]
    tensor = torch.from_numpy(array[1:]).div_(4)
    assert _values_of(array, tensor) == [[2, 8], [2]]
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(_values_of(array, tensor)))
    child.start()
    assert ours.poll(TIMEOUT) and ours.recv() == peer.call(_values_of, array, tensor) == [[8], [2]]
    child.join(TIMEOUT)


def _make():
    return freeze(["a", "b"]), freeze({"a": 1}), freeze(np.arange(3))


@needs_heap
def test_it_outlives_its_maker_and_is_freed_with_its_last_holder():
    before = settled().used_bytes
    with Peer() as maker:
        items, mapping, array = maker.call(_make)
    assert settled().used_bytes > before and (items, mapping, array.tolist()) == (
        ["a", "b"],
        {"a": 1},
        [0, 1, 2],
    )
    del items, mapping, array
    assert settled().used_bytes == before


@pytest.mark.slow
def test_a_loader_reads_it_under_every_start_method(method):
    records = freeze({"x": torch.full((2,), i), "name": str(i)} for i in range(20))
    loader = DataLoader(
        records, batch_size=10, num_workers=1, multiprocessing_context=method, timeout=TIMEOUT
    )
    batches = list(loader)
    assert torch.cat([batch["x"][:, 1] for batch in batches]).tolist() == list(range(20))
    assert batches[1]["name"][-1] == "19"


def _open(parcel):
    return parcel.open().load()


def test_the_ranks_of_a_host_get_one_copy(peer):
    records = torchshare.per_host(lambda: freeze([bytes(1 << 20), "last"]))
    with snapshot.packed(snapshot.take(records)) as parcel:  # as per_host sends it to each other rank
        assert len(pickle.dumps(parcel)) < 2000 and peer.call(_open, parcel)[1] == "last"


def test_another_host_gets_a_copy_that_it_can_send_on(peer):
    array = freeze(np.arange(100_000))
    message = sending.encode((freeze({"a": [1]}), array[5:8]), Route(remote=True)).data
    mapping, view = pickle.loads(message)
    assert len(message) < 2000 and view.tolist() == [5, 6, 7]
    assert peer.echo(mapping) == mapping == {"a": [1]}


@pytest.mark.slow
def test_the_index_does_not_depend_on_the_hash_seed(monkeypatch):
    keys = [key for group in EQUAL_KEYS for key in group]
    frozen = [freeze({key: "found"}) for key in keys]
    monkeypatch.setenv("PYTHONHASHSEED", "12345")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(hash, ("a",)).get(TIMEOUT) != hash("a")
        assert all(pool.starmap_async(operator.contains, zip(frozen, keys, strict=True)).get(TIMEOUT))


@pytest.mark.slow
def test_torchs_transport_carries_it_also_after_a_change_of_strategy():
    run_script(
        """
        import numpy, torch, torchshare
        from tests.support import Peer

        def clear(array):
            torch.from_numpy(array).zero_()

        array, items = torchshare.freeze(numpy.arange(100_000)), torchshare.freeze(["a"] * 9)
        with Peer() as peer:
            assert peer.echo(array).ctypes.data == array.ctypes.data and peer.echo(items) == items
            torch.multiprocessing.set_sharing_strategy("file_system")
            for frozen in array, torchshare.freeze(numpy.arange(100_000)):
                peer.call(clear, frozen)
                assert peer.call(numpy.max, frozen) == frozen.max() == 99_999
            assert peer.call(len, items) == 9 and peer.call(numpy.max, array) == 99_999
        assert array.sum() == 4_999_950_000 and items[8] == "a"
        """,
        env={"TORCHSHARE_TRANSPORT": "torch"},
    )
