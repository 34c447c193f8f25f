"""The suite `messages`: the time for each message from one producer to one consumer, with every peer."""

from collections.abc import Callable, Sequence
from functools import partial

from ..cases import KIB, MIB, Case, Figures, Ratio, Settings
from . import traffic
from .payloads import Array, Coo, Csr, Dense, NoTensor, Payload, TensorsInDataclass, TensorsInDict
from .peers import installed

OURS = ("torchshare", "torchshare.Queue")
TORCH = ("stock", "file_system")
BY_HAND = ("numpy", "faster-fifo", "buffers", "spdl", "tensordict")
STEP = (64, 64, 4, 1, 1)  # the numbers of floats in the five tensors of one step of an agent


def _case(name: str, title: str, peers: Sequence[str], trial: Callable[[str], Figures]) -> Case:
    rivals = {
        "stock torch": [peer for peer in peers if peer in TORCH],
        "the best other way": [peer for peer in peers if peer in BY_HAND],
    }
    ratios = [
        Ratio(f"{ours} against {rival}", over, ours)
        for ours in OURS
        for rival, over in rivals.items()
        if over and ours in peers
    ]
    return Case(name, title, {peer: partial(trial, peer) for peer in peers}, ratios)


def cases(settings: Settings) -> list[Case]:
    others = installed(peer for peer in BY_HAND if peer != "tensordict" or settings.tensordict)

    def stream(name: str, title: str, payload: Payload, *peers: str) -> Case:
        chosen = [*OURS, *(peer for peer in peers if peer in TORCH or peer in others)]
        return _case(name, title, chosen, lambda peer: traffic.stream(peer, payload, settings.seconds))

    # To save time, arrays through the standard queue are measured for one or five tensors only. SPDL puts
    # only buffers of 4 KiB or more into its pool, and leaves smaller ones to torch.
    small = (*TORCH, "faster-fifo", "buffers", "tensordict")
    large = (*small, "spdl")
    arrays = ("stock", "faster-fifo", "buffers", "spdl")
    return [
        stream("dense-4k", "Tensor, 4 KiB", Dense(4 * KIB), "numpy", *large),
        stream("dense-1m", "Tensor, 1 MiB", Dense(MIB), "numpy", *large),
        stream("step", "Dict of 5 small tensors", TensorsInDict(STEP), "numpy", *small),
        stream("dataclass", "Dataclass of 5 small tensors", TensorsInDataclass(STEP), *TORCH),
        stream("dict-100", "Dict of 100 small tensors", TensorsInDict([64] * 100), *small),
        stream("coo-1k", "COO, 1,000 entries", Coo(1000), *small),
        stream("csr-1k", "CSR, 1,000 entries", Csr(1000), *small),
        stream("coo-1m", "COO, 1,000,000 entries", Coo(10_000 if settings.quick else 1_000_000), *large),
        _case(
            "loader",
            "DataLoader batch, 18 MiB",
            ["torchshare", *TORCH],
            lambda peer: traffic.load_batches(peer, settings.seconds),
        ),
        stream("numpy-4k", "NumPy array, 4 KiB", Array(4 * KIB), "stock", "faster-fifo"),
        stream("numpy-1m", "NumPy array, 1 MiB", Array(MIB), *arrays),
        stream("numpy-16m", "NumPy array, 16 MiB", Array(MIB if settings.quick else 16 * MIB), *arrays),
        stream("no-tensor", "Small dict, no tensor", NoTensor(), "stock", "faster-fifo"),
    ]
