"""The native code and its tickets, between real processes, with no tensors involved."""

import ctypes
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest

from torchshare import MessageExpired, TorchShareError
from torchshare._commands.selftest.cuda import raw
from torchshare._commands.selftest.cuda.driver_checks import holding
from torchshare._commands.selftest.cuda.harness import Peer
from torchshare._cuda import allocations
from torchshare._cuda import driver as _driver
from torchshare._system import handover

from .simulation import (
    DEINITIALIZED,
    driver,
    forget,
    held,
    in_child,
    managed_tensor,
    peer,
    settle,
    simulated,
    trace,
)


def dumps(obj):
    return bytes(ForkingPickler.dumps(obj))


def load_and_read(_, message):
    return raw.read(pickle.loads(message), 4)


@simulated
def test_a_mapping_outlives_its_exporter_and_can_be_sent_on():
    with peer() as exporter, peer() as third:
        memory = exporter.call(lambda _: holding(b"kept"))
        exporter.kill()
        assert raw.read(memory, 4) == b"kept"
        third.call(lambda _, memory: raw.write(memory, b"back"), memory)
        assert raw.read(memory, 4) == b"back"
        del memory
        wait_for_socket_thread()
        assert held() == third.call(held) == {}


@simulated
def test_threads_that_receive_one_allocation_map_it_once():
    with peer() as sender:
        sender.call(lambda kept: setattr(kept, "memory", holding(b"once")))
        messages = [sender.call(lambda kept: dumps(kept.memory)) for _ in range(8)]
        together = threading.Barrier(8)
        with ThreadPoolExecutor(8) as threads:
            arrived = list(threads.map(lambda message: (together.wait(), pickle.loads(message))[1], messages))
        assert len({memory.address for memory in arrived}) == 1
        assert trace().count("cuMemMap") == 1
        sender.call(lambda kept: vars(kept).clear())
        assert sender.call(held) == {}


@simulated
def test_devices_resolve_by_uuid():
    with peer(CUDA_VISIBLE_DEVICES="1,0") as reordered, peer(CUDA_VISIBLE_DEVICES="1") as partly_sighted:
        first, second = allocations.create(0, 4), allocations.create(1, 4)
        assert reordered.call(lambda _, *both: [memory.device for memory in both], first, second) == [1, 0]
        assert partly_sighted.call(lambda _, memory: memory.device, second) == 0
        with pytest.raises(TorchShareError, match=r"GPU-a000a0a0-.*CUDA_VISIBLE_DEVICES"):
            partly_sighted.keep(memory=first)
        del first, second
        assert held() == {}


@pytest.mark.slow
@simulated
def test_a_thousand_sends_leave_nothing():
    with peer() as receiver:
        for number in range(1000):
            data = number.to_bytes(4)
            assert receiver.call(lambda _, memory: raw.read(memory, 4), holding(data)) == data
        assert receiver.call(held) == {}
        wait_for_socket_thread()
        assert held() == {}


def wait_for_socket_thread():
    """It closes a descriptor just after sending it, and answers requests in order."""
    handover.fetch(allocations.process_name(), allocations._REQUEST.pack(2**63, bytes(16), False))


@simulated
def test_an_unread_message_holds_its_allocation_until_it_is_read():
    with peer() as receiver:
        message = dumps(holding(b"wait"))
        assert held()["mappings"] == 1
        assert receiver.call(load_and_read, message) == b"wait"
        assert "mappings" not in held()
        with pytest.raises(MessageExpired, match="loaded before"):
            receiver.call(load_and_read, message)


@simulated
def test_a_message_loads_again_while_the_sender_has_the_memory():
    with peer() as first, peer() as second:
        memory = holding(b"both")
        message = dumps(memory)
        assert first.call(load_and_read, message) == second.call(load_and_read, message) == b"both"


@simulated
def test_a_message_back_to_its_sender_needs_no_second_mapping():
    assert load_and_read(None, dumps(holding(b"self"))) == b"self"
    assert trace().count("cuMemMap") == 1
    assert held() == {}


@simulated
def test_an_unread_message_needs_its_sender_unless_the_memory_is_mapped():
    with peer() as sender:
        known, again, unknown = sender.call(
            lambda _: [*map(dumps, [holding(b"seen")] * 2), dumps(holding(b"lost"))]
        )
        memory = pickle.loads(known)
        sender.kill()
        assert pickle.loads(again) is memory
        with pytest.raises(MessageExpired, match=r"sender has ended.*keep the sender alive"):
            pickle.loads(unknown)


@simulated
def test_release_waits_for_pending_work():
    with peer() as receiver:
        memory = holding(b"old!")
        receiver.keep(memory=memory)
        raw.fill_later(0, memory.address, ord("n"), 4)
        assert receiver.call(lambda kept: raw.read(kept.memory, 4)) == b"old!"
        del memory
        settle()
        assert receiver.call(lambda kept: raw.read(kept.memory, 4)) == b"nnnn"


@simulated
def test_releases_that_pile_up_behind_a_busy_device_share_one_wait():
    allocations = [holding(b"busy") for _ in range(20)]
    forget()
    with raw.busy(0):
        while allocations:
            allocations.pop()
        assert driver().simulatorMappings() == 20
    assert held() == {} and trace().count("cuCtxSynchronize") <= 2


def test_an_exit_finishes_the_releases_before_the_driver_shuts_down(capfd):
    def exit_at_once():
        memory = holding(b"last")
        raw.fill_later(0, memory.address, 0, 4)
        del memory
        ctypes.CDLL(None).exit(0)

    in_child(exit_at_once)
    assert capfd.readouterr().err == ""


@simulated
def test_the_callers_context_is_restored():
    with raw.context_of(1):
        pickle.loads(dumps(allocations.create(0, 4)))
        device = ctypes.c_int()
        raw.call("cuCtxGetDevice", ctypes.byref(device))
        assert (device.value, held()) == (1, {"contexts": 1})


@simulated
def test_linked_gpus_can_reach_the_memory():
    os.environ["SIMULATED_GPUS"] = "sss"
    memory = allocations.create(0, 4)
    assert [driver().simulatorAccessible(ctypes.c_uint64(memory.address), gpu) for gpu in range(3)] == [
        1,
        1,
        0,
    ]


@simulated
def test_addresses_are_found_up_to_the_last_byte():
    memory = allocations.create(0, 4)
    end = memory.address + memory.size
    found = [
        allocations.containing(address) for address in (memory.address - 1, memory.address, end - 1, end)
    ]
    assert found == [None, memory, memory, None]
    with pytest.raises(TorchShareError, match="outside"):
        _driver.native().dlpack(memory.handle, memory.size - 1, 2)


@simulated
def test_a_dlpack_capsule_holds_the_allocation_even_if_nobody_takes_it():
    capsule = _driver.native().dlpack(holding(b"data").handle, 0, 4)
    assert held()["mappings"] == 1
    del capsule
    assert held() == {}


@simulated
def test_a_forked_child_makes_no_driver_call_and_keeps_no_descriptor():
    inherited = [holding(b"fork")]
    message = dumps(inherited[0])
    forget()

    def child():
        with pytest.raises(TorchShareError, match=r"forked after CUDA.*get_context\(\).*'spawn'"):
            pickle.loads(message)
        with pytest.raises(TorchShareError, match="forked after CUDA"):
            allocations.create(0, 4)
        inherited.clear()
        assert _driver.started() and trace() == []
        assert held()["descriptors"] == 1  # the simulator's own, for its handle

    assert held()["descriptors"] == 2
    in_child(child)
    inherited.clear()
    assert held() == {}


@simulated
def test_a_fork_after_another_library_started_the_driver_is_explained():
    assert not _driver.started()
    assert driver().cuInit(0) == 0
    assert _driver.started()
    with (
        Peer("fork") as child,
        pytest.raises(TorchShareError, match=r"cuInit.*forked after CUDA.*get_context"),
    ):
        child.call(lambda _: _driver.devices())


def test_a_release_after_the_drivers_shutdown_makes_no_call(capfd):
    def exit_with_memory():
        capsule = _driver.native().dlpack(holding(b"late").handle, 0, 4)
        tensor = managed_tensor(capsule)
        deleter = ctypes.c_void_p.from_address(tensor + 56)
        driver().simulatorAfterShutdown(deleter, ctypes.c_void_p(tensor))
        ctypes.CDLL(None).exit(0)

    in_child(exit_with_memory)
    assert capfd.readouterr().err == "simulated driver: leaked 1 handles, 1 mappings and 1 reservations\n"


def test_a_release_is_quiet_if_the_driver_says_that_it_has_shut_down(capfd):
    def release():
        memory = holding(b"late")
        forget()
        driver().simulatorFail(0, DEINITIALIZED)
        del memory
        assert len(trace()) == 1

    in_child(release)
    assert capfd.readouterr().err == ""
