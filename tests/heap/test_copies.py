"""Blocks that are copied in or out, cleared, or viewed copy-on-write."""

import multiprocessing as mp
import os
import resource
from multiprocessing.reduction import ForkingPickler

import numpy
import pytest
import torch

import torchshare
from torchshare._heap import family, storages
from torchshare._system.extension import native

pytestmark = pytest.mark.skipif(family.home() is None, reason="there is no heap")


def ticket_for(data):
    pins = native.new_pins(None, None, None)
    ticket = pins.pin(family.home().snapshot(data))
    pins.commit()
    return ticket


def count_mappings():
    with open("/proc/self/maps") as maps:
        return len(maps.readlines())


@pytest.mark.parametrize("length", [1, 100, 5000, 70_001, 3 << 20])
def test_a_write_to_a_private_view_stays_in_it(length):
    data, before = os.urandom(length), torchshare.stats().blocks
    block = family.home().snapshot(data)
    first, second = block.private_view(None), block.private_view(None)
    written = torch.empty(0, dtype=torch.uint8).set_(storages.private_storage(first))
    assert bytes(first) == data and written.data_ptr() == first.address and first.address % 64 == 0
    written += 1
    assert bytes(first) != data == bytes(second) == bytes(block)
    del block, first, second
    assert torchshare.stats().blocks == before + 1
    del written
    assert torchshare.stats().blocks == before


def test_views_leave_most_mappings_to_the_program():
    block, before = family.home().snapshot(b"x" * 4096), count_mappings()
    views = [block.private_view(None) for _ in range(20_000)]
    assert count_mappings() - before < 17_000 and bytes(views[-1]) == bytes(block)


@pytest.mark.parametrize("cold", [False, True])
def test_new_shared_gives_zeros_in_memory_that_was_used(cold):
    lengths = [1, 100, 5000, 9001, 70_001, 3 << 20]
    used = [torchshare.empty(length, dtype=torch.uint8).fill_(7) for length in lengths * 2]
    del used[1::2], used[::3]
    if cold:
        torchshare.trim()
    for storage in [torch.UntypedStorage._new_shared(length) for length in (*lengths, 5 << 20)]:
        assert not torch.empty(0, dtype=torch.uint8).set_(storage).any()


def read_when_restricted(limits, pipe):
    ticket, target = pipe.recv(), bytearray(70 << 20)
    if "address space" in limits:
        with open("/proc/self/statm") as sizes:
            size = int(sizes.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (4 << 20),) * 2)
    if "descriptors" in limits:
        os.closerange(3, 4096)
    family.redeem_into(ticket, target)
    os._exit(target.count(b"0123456") != 10 << 20)


@pytest.mark.parametrize("limits", ["", "address space", "descriptors", "address space and descriptors"])
def test_a_restricted_process_can_copy_a_block_out(limits):
    torchshare.trim()
    here, there = mp.Pipe()
    before = torchshare.stats().blocks
    reader = mp.get_context("fork").Process(target=read_when_restricted, args=(limits, there))
    reader.start()
    here.send(ticket_for(b"0123456" * (10 << 20)))
    reader.join(60)
    assert reader.exitcode == 0 and torchshare.stats().blocks == before


def test_a_buffer_of_another_length_is_refused_and_the_ticket_stays():
    array = numpy.asfortranarray(numpy.arange(12).reshape(3, 4))
    ticket, target = ticket_for(array), numpy.empty_like(array)
    with pytest.raises(torchshare.TorchShareError, match="5 bytes"):
        family.redeem_into(ticket, bytearray(5))
    family.redeem_into(ticket, target)
    assert (target == array).all()


def test_only_the_tickets_in_a_message_are_cancelled():
    before = torchshare.stats().tickets
    failed, other = (ForkingPickler.dumps([torch.ones(3), torch.ones(4)]) for _ in range(2))
    family.cancel_unread(failed)
    assert torchshare.stats().tickets == before + 2
    assert [len(tensor) for tensor in ForkingPickler.loads(other)] == [3, 4]
