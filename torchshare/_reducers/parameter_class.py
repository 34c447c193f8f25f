"""A subclass of Parameter that the receiver cannot import arrives as Parameter, as it does on stock torch."""

import importlib
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from .._pickling import Reduced, trial
from .._pickling.message import Message, leave_out
from .._pickling.namespaces import has_name, lookup
from . import attributes


def reference_to(cls: type[Tensor], message: Message) -> Any:
    """Returns what to pickle for `cls`. It loads as that class, or else as Parameter, with a warning."""
    if cls is Parameter or Parameter not in cls.__mro__ or attributes.has_own_state(cls):
        return cls
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ or message.table is None:
        return cls
    if message.rules.sends_by_value(cls) and trial.failure_of(cls, message) is None:
        return cls
    if has_name(cls):
        return _Name(cls)
    message.effect(_plain_parameter, cls.__qualname__, "pickle cannot find it by its name")
    return Parameter


class _Name:
    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __reduce__(self) -> Reduced:
        return find_class, (self.cls.__module__, self.cls.__qualname__)


def find_class(module: str, qualname: str) -> type[Tensor]:
    try:
        importlib.import_module(module)
    except ImportError as error:
        return _plain_parameter(qualname, error)
    return lookup(module, qualname) or _plain_parameter(qualname, f"{module} has no such name here")


def _plain_parameter(name: str, cause: object) -> type[Tensor]:
    remedy = "It arrives as a plain Parameter. Define the class at the top level of a module."
    leave_out(f"The class {name} of a Parameter", cause, remedy)
    return Parameter
