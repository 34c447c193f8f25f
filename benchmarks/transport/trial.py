"""The records that pass between the runner and its hosts."""

from typing import NamedTuple

KIB = 1 << 10
MIB = 1 << 20
DEPTH = 4  # messages in flight

TORCH = ("torch-fd", "torch-fs")
TENSORDICT = ("tensordict-fd", "tensordict-fs")
RIVALS = (*TORCH, "numpy", *TENSORDICT, "ray")
FLOORS = ("memcpy", "no-send")
PEERS = ("torchshare", *RIVALS, *FLOORS)


class Message(NamedTuple):
    kind: str  # a key of payloads.KINDS
    size: int = 0  # bytes, entries or items, as the kind defines it
    resent: bool = False  # one message, shared by its first send and then sent again and again


class Trial(NamedTuple):
    measure: str  # a key of host.MEASURES, or "import"
    peer: str
    message: Message
    channel: str = "Queue"  # or SimpleQueue, Pipe, DataLoader
    producers: int = 1
    live_tensors: int = 0
    idle_processes: int = 0
    max_idle_bytes: int | None = None  # None is torchshare's default
    one_core: bool = False
    seconds: float = 0.0  # how long to measure; the runner sets it


class Outcome(NamedTuple):
    samples: list[float]  # costs, so less is better: seconds, bytes or a share of a bound
    error: str = ""
    transport: str = ""  # the one that torchshare used


class WrongMessage(Exception):
    """What arrived is not what was sent."""
