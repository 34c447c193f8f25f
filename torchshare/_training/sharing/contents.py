"""Finds the tensors, modules and optimizers in what a user hands over."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer


class Contents(NamedTuple):
    modules: list[nn.Module]
    optimizers: list[Optimizer]
    # By path, such as "model.head.weight". A tensor outside any module counts as a parameter.
    parameters: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return self.parameters | self.buffers


def contents_of(obj: Any, name: str) -> Contents:
    found = Contents([], [], {}, {})
    for path, item in _walk(obj, name, {}):
        if isinstance(item, nn.Module):
            found.modules.append(item)
            found.parameters.update(item.named_parameters(path))
            found.buffers.update(item.named_buffers(path, remove_duplicate=False))
        elif isinstance(item, Optimizer):
            found.optimizers.append(item)
        else:
            found.parameters[path] = item
    return found


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _walk(obj: Any, path: str, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    if id(obj) in seen:
        return
    seen[id(obj)] = obj
    if isinstance(obj, torch.Tensor | nn.Module | Optimizer):
        yield path, obj
    for step, item in items_of(obj) or ():
        yield from _walk(item, path + step, seen)


def items_of(obj: Any) -> Iterator[tuple[str, Any]] | None:
    """What a container holds, each with its step in a path. None if `obj` is no container."""
    if isinstance(obj, nn.Module | type):
        return None
    if isinstance(obj, Mapping):
        return ((f"[{key!r}]", item) for key, item in obj.items())
    if isinstance(obj, list | tuple | set | frozenset | deque):
        return ((f"[{index}]", item) for index, item in enumerate(obj))
    if dataclasses.is_dataclass(obj):
        return ((f".{field.name}", getattr(obj, field.name, None)) for field in dataclasses.fields(obj))
    return None
