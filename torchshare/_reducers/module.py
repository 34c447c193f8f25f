"""Modules. They pickle as they always do; this adds their hooks, and what reparametrizing does to them."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .. import _message
from .._config import options
from . import Reduced, hooks

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def reduce_module(module: Module) -> Any:
    message = _message.current()
    state = vars(module)
    for name in _HOOK_TABLES if options.hooks else ():
        if state.get(name):
            hooks.note(state[name], f"a {type(module).__name__} module", message)
    for name in _recomputed(module):
        if isinstance(tensor := state.get(name), Tensor) and not tensor.is_leaf:
            if not isinstance(message.detached, set):
                message.detached = set()
            message.detached.add(id(tensor))
    if is_parametrized(type(module)):
        return _reduce_parametrized(module)
    return module.__reduce_ex__(message.table.protocol)


def _recomputed(module: Module) -> Iterator[str]:
    """The attributes that a hook computes anew before each forward. The user cannot detach those."""
    for hook in vars(module).get("_forward_pre_hooks", {}).values():
        prune = sys.modules.get("torch.nn.utils.prune")
        if isinstance(hook, WeightNorm | SpectralNorm):
            yield hook.name
        elif prune is not None and isinstance(hook, prune.BasePruningMethod):
            yield hook._tensor_name


def is_parametrized(cls: type) -> bool:
    """Whether this is the class that `register_parametrization` makes for one module."""
    return getattr(vars(cls).get("__getstate__"), "__module__", None) == parametrize.__name__


def _reduce_parametrized(module: Module) -> Reduced:
    (original,) = type(module).__bases__
    names = [name for name, value in vars(type(module)).items() if isinstance(value, property)]
    return make_parametrized, (original, names), original.__getstate__(module)  # type: ignore[call-arg]


def make_parametrized(original: type[Module], names: list[str]) -> Module:
    module = original.__new__(original)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module
