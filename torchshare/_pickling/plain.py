"""Tells which values are sure to pickle, and to load in any receiver.

A hook or attribute with such a value can stay in its place in the message. Any other goes in the trailer.
"""

import functools
import types
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .._compat import probes
from . import ATOMS
from .namespaces import has_name

_WrappedHook = probes.find("torch.nn.modules.module", "_WrappedHook")
_DEPTH = 6
_LEAVES = ATOMS | {torch.dtype, torch.device, torch.Size, Tensor, Parameter}


def is_plain(value: Any, modules: Container[int] = (), depth: int = _DEPTH) -> bool:
    """Whether `value` is sure to pickle, and to load in any receiver.

    `modules` has the ids of the modules that are in the message already.
    """
    if type(value) in _LEAVES:
        # A receiver may be unable to open another device's memory.
        return not isinstance(value, Tensor) or (value.is_leaf and (value.is_cpu or value.is_meta))
    if isinstance(value, Module):
        return id(value) in modules
    parts = _parts(value) if depth else None
    return parts is not None and all(is_plain(part, modules, depth - 1) for part in parts)


def _parts(value: Any) -> list[Any] | None:
    """Returns the parts of `value`, which is plain if all of them are. Returns None if it cannot be plain."""
    cls = type(value)
    if cls in (tuple, list):
        return [*value]
    if cls is dict:
        return [*value, *value.values()]
    if cls is functools.partial:
        return [value.func, value.args, value.keywords]
    if cls is _WrappedHook:
        return [value.hook, value.module() if value.with_module else None]
    if cls is types.MethodType:
        by_name = getattr(type(value.__self__), getattr(value, "__name__", ""), None) is value.__func__
        return (
            [value.__self__]
            if by_name and value.__name__ not in getattr(value.__self__, "__dict__", ())
            else None
        )
    if cls is types.FunctionType:
        return [] if _is_torchs(value, "torch.") else None
    # The hooks of weight_norm, spectral_norm and prune are objects of classes in torch.nn.utils.
    return [vars(value)] if _is_torchs(cls, "torch.nn.utils.") and hasattr(value, "__dict__") else None


def _is_torchs(definition: Any, package: str) -> bool:
    return (definition.__module__ or "").startswith(package) and has_name(definition)
