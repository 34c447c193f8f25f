"""The same links over Ray: the driver is the consumer, and actors are the producers.

A message is an actor's return value, with four calls in flight. That is Ray's shortest path: it
inlines small values and puts large ones in its object store, with no queue actor in between.
"""

import collections
import fcntl
import logging
import os
import socket
import struct
import tempfile
import warnings
from typing import Any

import ray

from .links import Link
from .peers import Codec
from .trial import DEPTH, MIB, Trial

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1

warnings.filterwarnings("ignore", "The given NumPy array is not writable")


def _raise_loopback() -> None:
    """Ray listens on ports with no authentication, so it runs only where nobody can reach them."""
    if os.readlink("/proc/self/ns/net") == os.readlink(f"/proc/{os.getppid()}/ns/net"):
        raise RuntimeError("Ray runs only in a network namespace of its own: use `unshare -n`.")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


class Producer:
    def prepare(self, trial: Trial) -> int:
        warnings.filterwarnings("ignore", "The given NumPy array is not writable|Sparse ")
        self.codec = Codec(trial)
        self.stored = ray.put(self.codec.make(0)) if trial.message.resent else None
        return os.getpid()

    def make(self, stamp: int) -> Any:
        return self.codec.make(stamp)

    def share(self, stamp: int) -> list[ray.ObjectRef]:
        return [self.stored]

    def answer(self, wire: Any) -> Any:
        return self.codec.make(int(self.codec.read(wire)))

    def answer_shared(self, wire: Any) -> list[ray.ObjectRef]:
        return self.share(self.codec.read(wire))


class Cluster:
    """Started on first use, and kept with its actors from trial to trial."""

    def __init__(self) -> None:
        self._actors: list[Any] = []
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def actors(self, count: int) -> list[Any]:
        if self._folder is None:
            self._start()
        while len(self._actors) < count:
            self._actors.append(ray.remote(num_cpus=0)(Producer).remote())
        return self._actors[:count]

    def _start(self) -> None:
        _raise_loopback()
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        self._folder = tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
        ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=2048 * MIB,
            logging_level=logging.ERROR,
            _node_ip_address="127.0.0.1",
            _temp_dir=self._folder.name,
        )

    def stop(self) -> None:
        if self._folder is not None:
            self._actors.clear()
            ray.shutdown()
            self._folder.cleanup()
            self._folder = None


cluster = Cluster()


class RayStream(Link):
    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        if trial.measure == "memory":
            cluster.stop()  # the store keeps the pages that earlier trials touched
        self.actors = cluster.actors(trial.producers)
        self._pids = ray.get([actor.prepare.remote(trial) for actor in self.actors])

    def read(self, result: ray.ObjectRef) -> int:
        value = ray.get(result)
        return self.codec.read(ray.get(value[0]) if self.codec.resent else value)

    def receive(self, stamps: range) -> list[int]:
        calls = [(actor.share if self.codec.resent else actor.make).remote for actor in self.actors]
        pending: collections.deque[ray.ObjectRef] = collections.deque()
        received = []
        for stamp in stamps:
            pending.append(calls[stamp % len(calls)](stamp))
            if len(pending) > DEPTH:
                received.append(self.read(pending.popleft()))
        return received + [self.read(pending.popleft()) for _ in range(len(pending))]

    def pids(self) -> list[int]:
        return [os.getpid(), *self._pids]


class RayEcho(RayStream):
    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self.stored = ray.put(self.codec.make(0)) if self.codec.resent else None

    def receive(self, stamps: range) -> list[int]:
        (stamp,) = stamps
        if self.codec.resent:
            return [self.read(self.actors[0].answer_shared.remote(self.stored))]
        return [self.read(self.actors[0].answer.remote(self.codec.make(stamp)))]
