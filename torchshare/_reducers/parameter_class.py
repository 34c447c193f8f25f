"""The class of a Parameter. It goes by value if the receiver may be unable to import it.

Stock torch sends any subclass of Parameter as a plain one. So a class that can go neither way must not fail
the message, and is left out like an attribute.
"""

import importlib
import operator
import pickle
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from .._heap import family
from .._pickling import Reduced, trial
from .._pickling.message import Message, current, leave_out
from .._pickling.namespaces import MAIN, has_name
from .._pickling.pickler import Inside
from .._system import imports, interrupts
from .._system.weak import WeakValues
from . import attributes


class _Class:
    def __init__(self, cls: type) -> None:
        self._cls = cls

    def __reduce__(self) -> Reduced:
        return find_class, (self._cls.__module__, self._cls.__qualname__, current().effect(self._by_value))

    def _by_value(self) -> bytes | None:
        if self._cls.__module__ not in MAIN and has_name(self._cls):
            return None
        with imports.lock:
            from .._pickling.by_value import ByValue
        rules = ByValue()
        if trial.Trial(current(), rules).failure_of(self._cls) is None:
            return Inside(self._cls, rules).dumps()
        return None


# A class keeps its wrapper for as long as a pickler remembers that, so a message has each class once.
_wrappers: WeakValues[_Class] = WeakValues()


def reference_to(cls: type[Tensor], message: Message) -> Any:
    """Returns what to pickle for `cls`."""
    if cls is Parameter or Parameter not in cls.__mro__ or attributes.has_own_state(cls):
        return cls
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ or message.table is None:
        return cls
    if message.rules.sends_by_value(cls) and message.effect(trial.failure_of, cls, message) is None:
        return cls  # The rest of the message may refer to the class too.
    return _wrappers.setdefault(cls, _Class(cls))


def find_class(module: str, qualname: str, by_value: bytes | None) -> type[Tensor]:
    try:
        if by_value is not None:
            return pickle.loads(by_value)
        return operator.attrgetter(qualname)(importlib.import_module(module))
    except Exception as error:
        interrupts.reraise(error)
        family.cancel_unread(by_value or b"")
        remedy = "It arrives as a plain Parameter. Define the class in a module that the receiver can import."
        leave_out(f"The class {qualname} of a Parameter", error, remedy)
        return Parameter
