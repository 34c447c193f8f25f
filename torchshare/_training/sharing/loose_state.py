"""What an optimizer from outside torch.optim keeps beside its state, such as `group["step"]`.

These values cannot be shared. They are named in a warning, and the parent takes over one worker's.
"""

from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from .first_step import steps_as_in_torch

_SET_BY_SCHEDULERS = (
    "lr",
    "momentum",
    "initial_lr",
    "max_lr",
    "min_lr",
    "max_momentum",
    "base_momentum",
    "swa_lr",
)


class Place(NamedTuple):
    holder: int | str  # the number of a parameter group, "optimizer" or "state"
    name: str

    def __str__(self) -> str:
        if self.holder == "optimizer":
            return f"optimizer.{self.name}"
        return f"{'state' if self.holder == 'state' else 'group'}[{self.name!r}]"


Counters = dict[Place, Any]


def read(optimizer: Optimizer) -> Counters:
    if steps_as_in_torch(optimizer):
        return {}
    return {
        Place(key, name): value.detach().clone() if isinstance(value, torch.Tensor) else value
        for key, holder in _holders(optimizer).items()
        for name, value in holder.items()
        if isinstance(name, str)
        and isinstance(value, int | float | torch.Tensor)
        and not isinstance(value, bool)
        and name not in _SET_BY_SCHEDULERS
    }


def changed(optimizer: Optimizer, before: Counters) -> Counters:
    now = read(optimizer)
    return {place: value for place, value in now.items() if not _same(value, before.get(place))}


def write(optimizer: Optimizer, counters: Counters) -> None:
    holders = _holders(optimizer)
    for place, value in counters.items():
        if place.holder in holders:  # a worker may have added a group
            holders[place.holder][place.name] = value


def _holders(optimizer: Optimizer) -> dict[int | str, dict[Any, Any]]:
    return dict(
        [("optimizer", vars(optimizer)), ("state", optimizer.state), *enumerate(optimizer.param_groups)]
    )


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
        return type(a) is type(b) and torch.equal(a, b)
    return a == b
