"""Says where in an object a send fails. The other files of this folder are imported once one has failed."""

import gc
import types

import numpy
from torch import Tensor, UntypedStorage

from .._pickling import ATOMS
from .._pickling.message import Message
from .._system import imports, interrupts


def add_path(error: Exception, obj: object, message: Message, root: str = "message") -> None:
    """Say in the error's own text where in `obj` it arose."""
    if isinstance(error, RecursionError | MemoryError) or interrupts.comes_from_handler(error):
        return
    with interrupts.suppress(ImportError, OSError):  # The send may have failed for a lack of descriptors.
        with imports.lock:
            from .report import find_and_add_path
        find_and_add_path(error, obj, message, root)


def holds_tensor(root: object) -> bool:
    """Whether an object that cannot be pickled leads to a tensor, other than through code."""
    seen, waiting = set(), [root]
    while waiting:
        obj = waiting.pop()
        if issubclass(type(obj), Tensor | UntypedStorage):
            return True
        if id(obj) in seen or issubclass(type(obj), type | types.ModuleType | types.FrameType):
            continue
        seen.add(id(obj))
        if type(obj) is types.FunctionType:
            waiting += obj.__closure__ or ()
        elif type(obj) is numpy.ndarray and obj.dtype == object:
            waiting += obj.flat
        else:
            waiting += [each for each in gc.get_referents(obj) if type(each) not in ATOMS]
    return False
