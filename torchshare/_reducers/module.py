"""Modules. They pickle as they always do; this adds their hooks, and what torch's own pickling loses."""

import functools
import sys
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module, RNNBase
from torch.nn.utils import parametrize

from .._compat.torch_names import SpectralNorm, WeightNorm
from .._config import options
from .._pickling import Reduced
from .._pickling.message import Message, current
from .._pickling.namespaces import lookup
from .._sparse import steps
from ..errors import TorchShareError
from . import hooks

_HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_is_full_backward_hook",
)
_SCRIPT_MODULE = lookup("torch.jit._script", "ScriptModule") or ()  # A later torch may lack it.
_QUANTIZED_CONV = "torch.ao.nn.quantized.modules.conv"


def reduce_module(module: Module) -> Any:
    message, cls = current(), type(module)
    tables = _note_hooks(module, message)
    if vars(module).get("_buffers") and message.route.shares:
        message.effect(steps.watch_buffers, module)
    if is_parametrized(cls):
        return _reduce_parametrized(module)
    if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
        return _with_hooks(module.__reduce_ex__(message.protocol), module, tables)
    if _module_name(cls.__getstate__) == _QUANTIZED_CONV:
        return _reduce_quantized_conv(module)
    if cls.__getstate__ is Module.__getstate__ and isinstance(module, _SCRIPT_MODULE):
        raise TorchShareError(
            "A ScriptModule keeps its state inside TorchScript, which cannot be pickled. Send the "
            "eager module and script it there, or use torchshare.Local(lambda: torch.jit.load(path))."
        )
    return module.__reduce_ex__(message.protocol)


def _module_name(method: object) -> str | None:
    return getattr(method, "__module__", None)


def _note_hooks(module: Module, message: Message) -> dict[str, Any]:
    """Notes and returns the module's tables of hooks.

    Those are torch's tables, and any that a library such as PyG keeps in the same form.
    """
    if message.modules is None:
        message.modules = set()
    message.modules.add(id(module))
    state = vars(module)
    tables = {
        name: table
        for name, table in (state.items() if options.hooks else ())
        if type(table) is OrderedDict and table and name.endswith("_hooks") and type(next(iter(table))) is int
    }
    for table in tables.values():
        hooks.note(
            table, message, functools.partial(hooks.module_hook_entry, f"a {type(module).__name__} module")
        )
    for name in _recomputed(module) if state.get("_forward_pre_hooks") else ():
        if isinstance(tensor := state.get(name), Tensor) and not tensor.is_leaf:
            if not isinstance(message.detached, set):
                message.detached = set()
            message.detached.add(id(tensor))
    return tables


def _recomputed(module: Module) -> Iterator[str]:
    """Yields the names of the attributes that a hook recomputes before each forward.

    They are non-leaf tensors that the user cannot detach, so they are sent detached instead of being refused.
    """
    prune = sys.modules.get("torch.nn.utils.prune")
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm | SpectralNorm):
            yield hook.name
        elif prune is not None and isinstance(hook, prune.BasePruningMethod):
            yield hook._tensor_name


def is_parametrized(cls: type) -> bool:
    """Whether this is the class that `register_parametrization` makes for one module."""
    return _module_name(vars(cls).get("__getstate__")) == parametrize.__name__


def _reduce_parametrized(module: Module) -> Reduced:
    (original,) = type(module).__bases__
    names = [name for name, value in vars(type(module)).items() if isinstance(value, property)]
    state: Any = original.__getstate__(module)  # type: ignore[call-arg]
    if isinstance(module, RNNBase):
        # An RNN caches its weights, and the parametrized ones are not leaves. They can be sent detached,
        # since each forward renews the cache.
        cached = zip(module._flat_weights_names, state["_flat_weights"], strict=True)
        state["_flat_weights"] = [weight.detach() if name in names else weight for name, weight in cached]
    return make_parametrized, (original, names), state


def make_parametrized(original: type[Module], names: list[str]) -> Module:
    module = make_bare(original)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module


def make_bare(cls: type[Module]) -> Module:
    return cls.__new__(cls)


def _reduce_quantized_conv(module: Module) -> Reduced:
    """A quantized convolution's `__getstate__` omits Module's attributes, which a call needs. Add them."""
    rest = {name: value for name, value in vars(module).items() if name != "_packed_params"}
    return make_bare, (type(module),), (rest, module.__getstate__()), None, None, fill_quantized_conv


def fill_quantized_conv(module: Module, state: tuple[dict[str, Any], Any]) -> None:
    vars(module).update(state[0])
    module.__setstate__(state[1])


def _with_hooks(reduced: Any, module: Module, tables: dict[str, Any]) -> Any:
    """Adds the hooks to the result of a module's own `__reduce__`, which may omit them, as in torch.fx."""
    if tables:
        tables |= {name: vars(module).get(name) for name in _HOOK_OPTIONS}
    return hooks.with_tables(reduced, tables, fill_hooks)


def fill_hooks(module: Module, tables: dict[str, Any]) -> None:
    for name, table in tables.items():
        own = vars(module).get(name)  # Its constructor may have registered hooks already.
        if not own or (isinstance(table, dict) and len(table) > len(own)):
            vars(module)[name] = table
