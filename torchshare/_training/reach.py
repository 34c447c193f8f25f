"""What the training function can reach beside the model: through its arguments, closure and globals."""

import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._reducers.code import global_names, globals_of
from .contents import Contents, contents_of, items_of, parameters_of

_LARGEST_CONTAINER = 64  # a larger one may be a whole dataset
_MOST_OBJECTS = 10_000
_SOUGHT = torch.Tensor | nn.Module | Optimizer

Found = dict[str, Any]  # tensors, modules and optimizers, by path


def reachable(fn: Any, args: Sequence[Any], model: Contents) -> Found:
    """Of a module it gives the plain attributes too, but not the parameters and buffers."""
    pending = [(f"args[{position}]", argument) for position, argument in enumerate(args)]
    pending += [("fn", fn), *(("model", module) for module in model.modules)]
    found: Found = {}
    seen = set()
    for path, obj in itertools.islice(pending, _MOST_OBJECTS):
        if id(obj) not in seen:
            seen.add(id(obj))
            if isinstance(obj, _SOUGHT):
                found[path if path not in found else f"{path} ({len(found)})"] = obj
            pending += _within(obj, path, getattr(fn, "__module__", None))
    return found


def _within(obj: Any, path: str, home: str | None) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, nn.Module):
        for prefix, module in obj.named_modules(prefix=path):
            attributes = vars(module).items()
            yield from (
                (f"{prefix}.{n}", v) for n, v in attributes if not n.startswith("_") and type(v) is not bool
            )
    elif isinstance(obj, types.FunctionType) and obj.__module__ in (home, "__main__", "__mp_main__"):
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield name, cell.cell_contents
        yield from (
            (name, obj.__globals__[name]) for name in global_names(obj.__code__) if name in obj.__globals__
        )
    elif isinstance(obj, functools.partial):
        yield from ((path, obj.func), (f"{path}.args", obj.args), (f"{path}.keywords", obj.keywords))
    elif isinstance(obj, types.MethodType):
        yield from (
            (path, obj.__func__),
            *((f"self.{n}", v) for n, v in getattr(obj.__self__, "__dict__", {}).items()),
        )
    elif type(obj) in (list, tuple, dict) or hasattr(type(obj), "__dataclass_fields__"):
        items = list(itertools.islice(items_of(obj) or (), _LARGEST_CONTAINER + 1))
        yield from ((path + step, item) for step, item in items if len(items) <= _LARGEST_CONTAINER)


def optimizers_of(model: Contents, found: Found) -> list[Optimizer]:
    """Those that are arguments, or that train any of the model."""
    own = {id(tensor) for tensor in model.tensors.values()}
    return [
        obj
        for path, obj in found.items()
        if isinstance(obj, Optimizer)
        and (path.startswith("args[") or any(id(parameter) in own for parameter in parameters_of(obj)))
    ]


def tensors_of(found: Found) -> Iterator[tuple[str, torch.Tensor]]:
    for path, obj in found.items():
        if isinstance(obj, Optimizer):
            yield from ((f"the parameters of {path}", parameter) for parameter in parameters_of(obj)[:1])
        else:
            yield from contents_of(obj, path).tensors.items()


def script_names(model: Any, contents: Contents) -> dict[str, Any]:
    """The script's names for what is shared, and for its schedulers. Only a forked worker has the same."""
    parts = [part for module in contents.modules for part in module.modules()]
    shared = {id(obj) for obj in (model, *parts, *contents.tensors.values(), *contents.optimizers)}
    return {
        name: value
        for name, value in vars(sys.modules["__main__"]).items()
        if id(value.optimizer if issubclass(type(value), LRScheduler) else value) in shared
    }


def bind(names: dict[str, Any]) -> None:
    for namespace in (globals_of("__main__"), vars(sys.modules["__main__"])):
        namespace.update(names)
