"""What the training function can reach beside the model: through its arguments, closure and globals."""

import contextlib
import functools
import itertools
import pickle
import sys
import types
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..._reducers.code import ValuePickler
from ..._reducers.namespaces import global_names, main_globals
from ..._reducers.rehearsal import Sink
from ..._reducers.script import MAIN
from .contents import Contents, contents_of, items_of, parameters_of

_LARGEST_CONTAINER = 64  # a larger one may be a whole dataset
_MOST_OBJECTS = 10_000
_SOUGHT = torch.Tensor | nn.Module | Optimizer

Step = tuple[str, Any]  # a path, and the object there
Found = dict[str, Any]  # tensors, modules and optimizers, by path


def reachable(fn: Any, args: Sequence[Any], model: Contents) -> Found:
    """Of a module it gives the plain attributes too, but not the parameters and buffers."""
    roots = [(f"args[{position}]", argument) for position, argument in enumerate(args)]
    found: Found = {}
    for path, obj in _walk([*roots, *(("model", module) for module in model.modules), ("fn", fn)], fn):
        if isinstance(obj, _SOUGHT):
            found[path if path not in found else f"{path} ({len(found)})"] = obj
    return found


def _walk(pending: list[Step], fn: Any) -> Iterator[Step]:
    homes, seen = (*MAIN, getattr(fn, "__module__", None)), set()
    for path, obj in itertools.islice(pending, _MOST_OBJECTS):
        if id(obj) not in seen:
            seen.add(id(obj))
            yield path, obj
            pending += _within(obj, path, homes)


def _within(obj: Any, path: str, homes: Container[str | None]) -> Iterator[Step]:
    """It enters the functions and objects of the program itself, and none of a library."""
    if isinstance(obj, nn.Module):
        for prefix, module in obj.named_modules(prefix=path):
            yield from ((f"{prefix}.{n}", v) for n, v in vars(module).items() if not n.startswith("_"))
    elif isinstance(obj, types.FunctionType) and obj.__module__ in homes:
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield name, cell.cell_contents
        yield from ((n, obj.__globals__[n]) for n in global_names(obj.__code__) if n in obj.__globals__)
    elif isinstance(obj, functools.partial):
        yield from ((path, obj.func), (f"{path}.args", obj.args), (f"{path}.keywords", obj.keywords))
    elif isinstance(obj, types.MethodType):
        yield from ((path, obj.__func__), ("self", obj.__self__))
    elif type(obj) in (list, tuple, dict):
        steps = items_of(obj) if len(obj) <= _LARGEST_CONTAINER else None
        yield from ((path + step, item) for step, item in steps or ())
    elif type(obj).__module__ in homes and not isinstance(obj, _SOUGHT):
        yield from ((f"{path}.{name}", value) for name, value in getattr(obj, "__dict__", {}).items())


def optimizers_of(model: Contents, found: Found) -> list[Optimizer]:
    """Those that are arguments, or that train any of the model and can be shared."""
    own = {id(tensor) for tensor in model.tensors.values()}
    return [
        obj
        for path, obj in found.items()
        if isinstance(obj, Optimizer)
        and (
            path.startswith("args[")
            or (not isinstance(obj, LBFGS) and any(id(parameter) in own for parameter in parameters_of(obj)))
        )
    ]


def tensors_of(found: Found) -> Iterator[tuple[str, torch.Tensor]]:
    for path, obj in found.items():
        if isinstance(obj, Optimizer):
            yield from ((f"the parameters of {path}", parameter) for parameter in parameters_of(obj)[:1])
        else:
            yield from contents_of(obj, path).tensors.items()


def script_names(fn: Any, model: Any, contents: Contents) -> dict[str, Any]:
    """The script's globals that are or hold what is shared. A worker that is not forked has others."""
    parts = [part for module in contents.modules for part in module.modules()]
    shared = {id(obj) for obj in (model, *parts, *contents.tensors.values(), *contents.optimizers)}
    used = {id(obj) for _, obj in _walk([("fn", fn)], fn)}

    def is_shared(obj: Any) -> bool:
        if issubclass(type(obj), LRScheduler):
            return id(obj.optimizer) in shared
        return id(obj) in shared or (type(obj) in (torch.Tensor, nn.Parameter) and obj.is_shared())

    def holds_shared(obj: Any) -> bool:
        if type(obj) is types.FunctionType or not any(is_shared(part) for _, part in _walk([("", obj)], fn)):
            return False
        return ValuePickler(Sink(), pickle.DEFAULT_PROTOCOL, {}).rehearse(obj) is None

    script = vars(sys.modules["__main__"]).items()
    return {n: v for n, v in script if id(v) in shared or (id(v) in used and holds_shared(v))}


def bind(names: dict[str, Any]) -> None:
    for namespace in main_globals():
        namespace.update(names)
