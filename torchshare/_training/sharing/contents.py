"""Finds the tensors, modules and optimizers in what a user hands over."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

Item = tuple[str, Any]  # a path, or one step of a path, and the object that it leads to


class Contents(NamedTuple):
    modules: list[nn.Module]
    optimizers: list[Optimizer]
    # By path, such as "model.head.weight". A tensor outside any module counts as a parameter.
    parameters: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return self.parameters | self.buffers

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)

    def wait_for_gpus(self) -> None:
        """Return once this process has no work queued on the GPUs that hold the tensors."""
        for device in {tensor.device for tensor in self.tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)


def contents_of(obj: Any, name: str) -> Contents:
    found = Contents([], [], {}, {})
    for path, item in walk([(name, obj)], _inside_container):
        if isinstance(item, nn.Module):
            found.modules.append(item)
            found.parameters.update(item.named_parameters(path))
            found.buffers.update(item.named_buffers(path, remove_duplicate=False))
        elif isinstance(item, Optimizer):
            found.optimizers.append(item)
        elif isinstance(item, torch.Tensor):
            found.parameters[path] = item
    return found


def modules_of(obj: Any, name: str) -> list[tuple[str, nn.Module]]:
    """The outermost modules in `obj`, with the paths that `contents_of` gives them."""
    return [
        (path, item) for path, item in walk([(name, obj)], _inside_container) if isinstance(item, nn.Module)
    ]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def walk(roots: Iterable[Item], within: Callable[[str, Any], Iterable[Item]]) -> Iterator[Item]:
    """Yield each object that the roots lead to, once, with the shortest path to it.

    `within(path, obj)` gives the objects to visit from `obj`, each with its whole path.
    """
    pending = deque(roots)
    seen: dict[int, Any] = {}  # it keeps the objects alive, so that no id is used twice
    while pending:
        path, obj = pending.popleft()
        if id(obj) not in seen:
            seen[id(obj)] = obj
            yield path, obj
            pending += within(path, obj)


def _inside_container(path: str, obj: Any) -> Iterator[Item]:
    return ((path + step, item) for step, item in items_of(obj) or ())


def items_of(obj: Any) -> Iterator[Item] | None:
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
