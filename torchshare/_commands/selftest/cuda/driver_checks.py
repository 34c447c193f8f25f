"""Checks of the native route, on allocations and their bytes."""

import contextlib
import os
import pickle
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

from ...._cuda import allocations, driver
from ...._cuda.allocations import Allocation
from . import raw
from .harness import Peer, expect, expect_fork_refusal, open_descriptors, reverse_devices

_SIZE = 3 << 20  # not a multiple of the driver's granularity
# Free memory may drop by this much, because other programs may use the GPU too. A leak of every allocation
# that `_memory_returns` sends would be 2,000 MiB.
_NOISE_BYTES = 128 << 20


def holding(data: bytes) -> Allocation:
    allocation = allocations.create(0, len(data))
    raw.write(allocation, data)
    return allocation


def _both_directions(peer: Peer) -> None:
    first, second, third = (os.urandom(_SIZE) for _ in range(3))
    memory = holding(first)
    peer.keep(memory=memory)
    expect("the bytes that arrive", peer.call(lambda kept: raw.read(kept.memory, _SIZE)), first)
    peer.call(lambda kept, data: raw.write(kept.memory, data), second)
    expect("the receiver's write", raw.read(memory, _SIZE), second)
    raw.write(memory, third)
    expect("the sender's write", peer.call(lambda kept: raw.read(kept.memory, _SIZE)), third)


def _mapped_once(peer: Peer) -> None:
    memory = holding(b"once")
    peer.keep(first=memory)
    peer.keep(second=memory)
    expect("one address", peer.call(lambda kept: kept.first.address == kept.second.address), True)
    expect("the address on return", peer.call(lambda kept: kept.first).address, memory.address)


def _outlives_sender(peer: Peer) -> None:
    data = os.urandom(_SIZE)
    memory = peer.call(lambda _, data: holding(data), data)
    peer.kill()
    expect("the bytes after the sender's end", raw.read(memory, _SIZE), data)
    with Peer("forkserver") as third:
        expect("the bytes sent on", third.call(lambda _, memory: raw.read(memory, _SIZE), memory), data)


def _reordered_devices(peer: Peer) -> None:
    ordinal = reverse_devices(peer)
    found = peer.call(lambda _, memory: (memory.device, raw.read(memory, 4)), holding(b"uuid"))
    expect("the device and the bytes", found, (ordinal, b"uuid"))


def _pending_write(peer: Peer) -> None:
    memory = holding(bytes(_SIZE))
    peer.keep(memory=memory)  # Start the peer first, so that its next answer takes less time than the delay.
    raw.fill_later(0, memory.address, 7, _SIZE)
    expect("the bytes", peer.call(lambda _, memory: raw.read(memory, _SIZE), memory), b"\7" * _SIZE)


def _send_and_stay_busy(kept: SimpleNamespace) -> list[bytes]:
    dropped = holding(b"drop")
    messages = [bytes(ForkingPickler.dumps(holding(data))) for data in (b"1st", b"2nd")]
    kept.work = contextlib.ExitStack()
    kept.work.enter_context(raw.busy(0))
    del dropped
    return messages


def _busy_sender(peer: Peer) -> None:
    # Each message holds the sender's last reference to its memory. So loading it makes the sender release
    # that memory while its GPU is busy.
    arrived = [raw.read(pickle.loads(message), 3) for message in peer.call(_send_and_stay_busy)]
    peer.call(lambda kept: kept.work.close())
    expect("the bytes", arrived, [b"1st", b"2nd"])


def _usage(_: object) -> tuple[int, int]:
    driver.native().wait_for_releases()
    return raw.free_bytes(0), open_descriptors()


def _memory_returns(peer: Peer) -> None:
    def send(number: int) -> None:
        data = number.to_bytes(8)
        expect("the bytes", peer.call(lambda _, memory: raw.read(memory, 8), holding(data)), data)

    def usage() -> list[tuple[int, int]]:
        # The peer sees the whole GPU's free bytes, so our releases count.
        driver.native().wait_for_releases()
        return [peer.call(_usage), _usage(None)]

    send(0)
    before = usage()
    for number in range(1000):
        send(number)
    for (free_before, open_before), (free, still_open) in zip(before, usage(), strict=True):
        # The last exchange may still have two descriptors open.
        expect("descriptors left open", max(still_open - open_before - 2, 0), 0)
        expect("bytes lost", max(free_before - free - _NOISE_BYTES, 0), 0)


def _fork(_: Peer) -> None:
    expect_fork_refusal(holding(b"fork"))


CHECKS = {
    "values and writes in both directions": _both_directions,
    "one mapping in each process": _mapped_once,
    "use after the sender exits": _outlives_sender,
    "reordered devices": _reordered_devices,
    "a write pending on a side stream": _pending_write,
    "releases while the sender's GPU is busy": _busy_sender,
    "memory back after 1,000 sends": _memory_returns,
    "fork after CUDA": _fork,
}
