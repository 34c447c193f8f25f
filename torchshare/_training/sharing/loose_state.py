"""Loose state: what an optimizer from outside torch.optim keeps in other places than a parameter's state.

An example is `group["step"]`. These values cannot be shared. They are named in a warning, and the parent
takes over one worker's.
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


class LooseKey(NamedTuple):
    owner: int | str  # the number of a parameter group, "optimizer" or "state"
    name: str

    def __str__(self) -> str:
        if self.owner == "optimizer":
            return f"optimizer.{self.name}"
        return f"{'state' if self.owner == 'state' else 'group'}[{self.name!r}]"


Values = dict[LooseKey, Any]


def read(optimizer: Optimizer) -> Values:
    if steps_as_in_torch(optimizer):
        return {}
    return {
        LooseKey(key, name): value.detach().clone() if isinstance(value, torch.Tensor) else value
        for key, owner in _owners(optimizer).items()
        for name, value in owner.items()
        if isinstance(name, str)
        and isinstance(value, int | float | torch.Tensor)
        and not isinstance(value, bool)
        and name not in _SET_BY_SCHEDULERS
    }


def changed(optimizer: Optimizer, before: Values) -> Values:
    now = read(optimizer)
    return {location: value for location, value in now.items() if not _same(value, before.get(location))}


def write(optimizer: Optimizer, values: Values) -> None:
    owners = _owners(optimizer)
    for location, value in values.items():
        if location.owner in owners:  # a worker may have added a group
            owners[location.owner][location.name] = value


def _owners(optimizer: Optimizer) -> dict[int | str, dict[Any, Any]]:
    return dict(
        [("optimizer", vars(optimizer)), ("state", optimizer.state), *enumerate(optimizer.param_groups)]
    )


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
        return type(a) is type(b) and torch.equal(a, b)
    return a == b
