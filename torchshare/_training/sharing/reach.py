"""What the training function can reach beside the model: through its arguments, closure and globals."""

import contextlib
import functools
import pickle
import re
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..._reducers.callables.code import ValuePickler
from ..._reducers.callables.namespaces import global_names, main_globals
from ..._reducers.callables.script import MAIN
from ..._reducers.rehearsal import Sink
from .contents import Contents, Item, contents_of, items_of, parameters_of, walk

_LARGEST_CONTAINER = 64  # a larger one may be a whole dataset
# The walk's limit for each name, such as `args` or a global, so that large data cannot hide the other names.
_MOST_OBJECTS = 10_000
_SOUGHT = torch.Tensor | nn.Module | Optimizer


class Reach:
    """The result of one walk from the function, its arguments and the plain attributes of the model.

    The walk enters the functions and objects of the user's program, and none of a library.
    """

    def __init__(self, fn: Any, args: Sequence[Any], contents: Contents) -> None:
        self._fn = fn
        self._contents = contents
        self._own_modules = (*MAIN, getattr(fn, "__module__", None))
        self._refers_to: dict[int, list[int]] = {}  # by the id of an object, the ids of those that it holds
        self._objects_under: Counter[str] = Counter()
        roots = [(f"args[{position}]", argument) for position, argument in enumerate(args)]
        roots += [*(("model", module) for module in contents.modules), ("fn", fn)]
        self._items = list(walk(roots, self._visit))

    def optimizers(self) -> list[Optimizer]:
        """The optimizers that are arguments, or that train a part of the model and can be shared."""
        own = {id(tensor) for tensor in self._contents.tensors.values()}
        return [
            obj
            for path, obj in self._of_kind(Optimizer)
            if path.startswith("args[")
            or (not isinstance(obj, LBFGS) and any(id(parameter) in own for parameter in parameters_of(obj)))
        ]

    def schedulers(self) -> list[Item]:
        return self._of_kind(LRScheduler)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors with their paths. An optimizer's first parameter stands for all of its parameters."""
        for path, obj in self._of_kind(_SOUGHT):
            if isinstance(obj, Optimizer):
                yield from ((f"the parameters of {path}", parameter) for parameter in parameters_of(obj)[:1])
            else:
                yield from contents_of(obj, path).tensors.items()

    def script_names(self, model: Any) -> dict[str, Any]:
        """The script's globals that are shared, or that the function uses and that hold anything shared.

        A worker that is not forked runs the script again, which gives these names private objects.
        """
        contents = self._contents
        parts = [part for module in contents.modules for part in module.modules()]
        shared = {id(obj) for obj in (model, *parts, *contents.tensors.values(), *contents.optimizers)}
        held_by: dict[int, list[int]] = defaultdict(list)
        for outer, inners in self._refers_to.items():
            for inner in inners:
                held_by[inner].append(outer)
        holding = _closure((id(obj) for _, obj in self._items if _is_shared(obj, shared)), held_by)
        wanted = holding & _closure([id(self._fn)], self._refers_to)
        script = vars(sys.modules["__main__"]).items()
        return {n: v for n, v in script if id(v) in shared or (id(v) in wanted and _is_sendable_data(v))}

    def _of_kind(self, kind: Any) -> list[Item]:
        return [(path, obj) for path, obj in self._items if issubclass(type(obj), kind)]

    def _visit(self, path: str, obj: Any) -> list[Item]:
        name = re.split(r"[.\[]", path, maxsplit=1)[0]
        items = list(self._within(path, obj)) if self._objects_under[name] < _MOST_OBJECTS else []
        self._objects_under[name] += len(items)
        self._refers_to[id(obj)] = [id(item) for _, item in items]
        return items

    def _within(self, path: str, obj: Any) -> Iterator[Item]:
        if isinstance(obj, nn.Module):
            for prefix, module in obj.named_modules(prefix=path):
                yield from ((f"{prefix}.{n}", v) for n, v in vars(module).items() if not n.startswith("_"))
        elif isinstance(obj, types.FunctionType) and obj.__module__ in self._own_modules:
            for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # the variable has no value yet
                    yield name, cell.cell_contents
            yield from ((n, obj.__globals__[n]) for n in global_names(obj.__code__) if n in obj.__globals__)
        elif isinstance(obj, functools.partial):
            yield from ((path, obj.func), (f"{path}.args", obj.args), (f"{path}.keywords", obj.keywords))
        elif isinstance(obj, types.MethodType):
            yield from ((path, obj.__func__), ("self", obj.__self__))
        elif type(obj) in (list, tuple, dict):
            steps = items_of(obj) if len(obj) <= _LARGEST_CONTAINER else None
            yield from ((path + step, item) for step, item in steps or ())
        elif type(obj).__module__ in self._own_modules and not isinstance(obj, _SOUGHT):
            yield from ((f"{path}.{name}", value) for name, value in getattr(obj, "__dict__", {}).items())


def _closure(start: Iterable[int], edges: Mapping[int, list[int]]) -> set[int]:
    """The ids in `start`, and all that `edges` lead to from them."""
    found = set(start)
    pending = list(found)
    while pending:
        new = set(edges.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found


def _is_shared(obj: Any, shared: set[int]) -> bool:
    if issubclass(type(obj), LRScheduler):
        return id(obj.optimizer) in shared
    return id(obj) in shared or (type(obj) in (torch.Tensor, nn.Parameter) and obj.is_shared())


def _is_sendable_data(obj: Any) -> bool:
    if type(obj) is types.FunctionType:
        return False  # a function need not be sent, since the globals that it uses are replaced
    return ValuePickler(Sink(), pickle.DEFAULT_PROTOCOL, {}).rehearse(obj) is None


def bind(names: dict[str, Any]) -> None:
    """In a worker: give the script's globals the values that `Reach.script_names` has found."""
    for namespace in main_globals():
        namespace.update(names)
