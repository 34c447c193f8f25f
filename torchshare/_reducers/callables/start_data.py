"""The pickler of a new process's start-up data, which sends by value what the child could not import.

That is a lambda, a function or class that is defined inside a function, and what a notebook or the
`if __name__ == "__main__"` block of a script defines. Everything else goes by name, as it does without
torchshare. It is all one pickle, so a closure and the arguments still refer to the same objects in the child.
"""

import pickle
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any

from ..._system import interrupts
from .. import registered, rehearsal
from . import script


class StartPickler(ForkingPickler):
    # A ValuePickler that is used only for its reducers. It is made on first use, since it imports
    # cloudpickle.
    _by_value: Any = None

    def reducer_override(self, obj: Any) -> Any:
        if (type(obj) is types.FunctionType or issubclass(type(obj), type)) and not _child_can_import(obj):
            return self._reducers().reducer_override(obj)
        inherited = getattr(super(), "reducer_override", None)
        return NotImplemented if inherited is None else inherited(obj)

    def _reducers(self) -> Any:
        if self._by_value is None:
            from .code import ValuePickler

            table: Any = self.dispatch_table
            self._by_value = ValuePickler(rehearsal.Sink(), table.protocol, {})
            for cls, reducer in self._by_value.dispatch_table.items():
                if cls not in registered or cls is types.MethodType:
                    table[cls] = reducer
        return self._by_value


def _child_can_import(definition: Any) -> bool:
    try:
        pickle.dumps(definition)
    except (pickle.PicklingError, AttributeError) as error:
        interrupts.reraise(error)
        return type(definition) in registered
    if definition.__module__ not in script.MAIN or type(definition) in registered:
        return True
    return not script.child_lacks(definition.__qualname__.partition(".")[0])
