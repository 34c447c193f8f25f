"""Each peer's best usage.

torch-fd, torch-fs  The message itself, under the file_descriptor or the file_system strategy.
torchshare          The same program, after `import torchshare`.
numpy               Arrays that view the tensors, pickled into the pipe, and tensors that view the arrays.
tensordict-fd, -fs  One TensorDict consolidated into one shared storage, under either strategy.
ray                 numpy's arrays, which Ray reads from its store with no copy. They are read-only there.

The last three carry no sparse tensors: they send the buffers, and rebuild with no check or copy.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.multiprocessing

from .payloads import Parts, Payload, payload_of
from .trial import Trial

RESENT_STAMP = 1


def set_up(trial: Trial) -> None:
    if trial.peer == "torchshare":
        import torchshare

        if trial.max_idle_bytes is not None:
            torchshare.configure(max_idle_bytes=trial.max_idle_bytes)
    elif trial.peer.endswith("-fs"):
        torch.multiprocessing.set_sharing_strategy("file_system")


def transport_used(trial: Trial) -> str:
    if trial.peer == "torchshare":
        return sys.modules["torchshare"].stats().transport
    if "torchshare" in sys.modules:
        raise RuntimeError(f"torchshare was imported in a trial of {trial.peer}")
    return ""


def _to_arrays(parts: Parts) -> Any:
    return {name: part.numpy() for name, part in parts.items()} if type(parts) is dict else parts.numpy()


def _from_arrays(wire: Any) -> Parts:
    if type(wire) is dict:
        return {name: torch.from_numpy(array) for name, array in wire.items()}
    return torch.from_numpy(wire)


def _to_tensordict(parts: Parts) -> Any:
    source = parts if type(parts) is dict else {"tensor": parts}
    return sys.modules["tensordict"].TensorDict(source, []).consolidate(share_memory=True, metadata=True)


def _from_tensordict(wire: Any) -> Parts:
    parts = dict(wire.items())
    return parts.get("tensor", parts)


_PACKING = {
    "numpy": (_to_arrays, _from_arrays),
    "ray": (_to_arrays, _from_arrays),
    "tensordict-fd": (_to_tensordict, _from_tensordict),
    "tensordict-fs": (_to_tensordict, _from_tensordict),
}


class Codec:
    """`make` turns a stamp into what the peer puts on its channel, and `read` turns that back."""

    def __init__(self, trial: Trial) -> None:
        self.payload: Payload = payload_of(trial.message)
        self.resent = trial.message.resent
        self.make: Callable[[int], Any] = self.payload.make
        self.read: Callable[[Any], int] = self.payload.read
        if trial.peer in _PACKING:
            pack, unpack = _PACKING[trial.peer]
            self.make = lambda stamp: pack(self.payload.split(self.payload.make(stamp)))
            self.read = lambda wire: self.payload.read(self.payload.join(unpack(wire)))
        if self.resent:
            wire = self.make(RESENT_STAMP)
            self.make = lambda stamp: wire

    def expected(self, stamps: range) -> list[int]:
        return [RESENT_STAMP] * len(stamps) if self.resent else list(stamps)
