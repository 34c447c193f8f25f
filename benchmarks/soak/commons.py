"""What every process of a soak does beside its messages: it gets values by name, and uses one Latest."""

import functools
import random
import secrets

import torch

import torchshare

from . import samples
from .processes import Failure, shared_numbers
from .samples import Sample

_STARTS_PER_NAME = 4
_KEPT = 4


class Commons:
    """The process that runs the soak makes this, and each child works with the copy that it inherits.

    Only children get values by name, since a process holds such a value for as long as it lives.
    """

    def __init__(self) -> None:
        self.latest = torchshare.Latest[Sample | None](None)
        self._prefix = f"soak-{secrets.token_hex(8)}"
        self._starts = shared_numbers(1)
        self._version, self._last = 0, None
        self._kept = list[Sample]()

    def arrive(self, rng: random.Random) -> None:
        """A new process gets a value by name. The name changes often, so that builders are killed too."""
        self._starts[0] += 1
        serial = self._starts[0] // _STARTS_PER_NAME
        build = functools.partial(samples.make_large, serial, rng)
        self._named = torchshare.per_host(build, name=f"{self._prefix}-{serial}")
        self._named.verify()
        if self._named.serial != serial:
            raise AssertionError(f"name {serial} has given the value of name {self._named.serial}")

    def visit(self, rng: random.Random) -> None:
        """Call this after each message."""
        if (chance := rng.random()) < 0.02:
            self.publish(rng)
        elif chance < 0.06:
            self.read(rng)
        elif chance < 0.065:
            self._named.verify()

    def publish(self, rng: random.Random) -> None:
        version = self.latest.publish(samples.make_large(self._version, rng))
        if not self._version < version <= self.latest.version:
            raise AssertionError(f"version {version} was published after version {self._version}")
        self._version = version

    def read(self, rng: random.Random) -> None:
        """Checks a new version. Then it either writes to it, or keeps it and checks it again later."""
        version, sample = self.latest.version, self.latest.get()
        if version < self._version:
            raise AssertionError(f"version {version} came after version {self._version}")
        self._version = version
        if sample is None or sample is self._last:
            return
        self._last = sample
        sample.verify()
        if rng.random() < 0.5:
            self._kept.append(sample)
        else:
            for tensor in sample.tensors:
                if tensor.layout is torch.strided:
                    tensor.detach().zero_()
        if len(self._kept) > _KEPT:
            self._kept.pop(rng.randrange(_KEPT)).verify()

    def clear(self) -> None:
        """Call this once all children have ended. The Latest then takes as many blocks as at first."""
        if (last := self.latest.get()) is not None:
            last.verify()
        if self.latest.version + 1 != self.latest.publish(None) or self.latest.get() is not None:
            raise Failure("the Latest has lost count of its versions")
