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
from .. import registered, rehearsal, remedies
from . import script
from .closures import CachedFunction

_IMPORT_IT = "Or move the definition to a module that the new process can import."


class StartPickler(ForkingPickler):
    # A ChildPickler that is used only for its reducers. It is made on first use, since it imports
    # cloudpickle.
    _by_value: Any = None

    _sent: list[Any]  # The functions and classes that have gone by value.

    def dump(self, obj: object, /) -> None:
        self._sent = []
        try:
            super().dump(obj)
        except Exception as error:
            interrupts.reraise(error)
            if not remedies.has_path(error) and not isinstance(error, RecursionError | MemoryError):
                self._add_path(error)
            raise

    def _add_path(self, error: Exception) -> None:
        """Says in the error which part of a function or class has raised it, if one has."""
        # A later definition may be a part of an earlier one, and then has the more exact path.
        for definition in reversed(self._sent):
            for path, part in self._by_value.parts(definition):
                if repr(self._by_value.failure_of(part)) == repr(error):
                    remedy = remedies.remedy_for(part, error, by_value=True)
                    return remedies.add_path(error, path, f"{remedy} {_IMPORT_IT}".lstrip())

    def reducer_override(self, obj: Any) -> Any:
        is_definition = type(obj) in (types.FunctionType, CachedFunction) or issubclass(type(obj), type)
        if is_definition and not _child_can_import(obj):
            self._sent.append(obj)
            return self._reducers().reducer_override(obj)
        inherited = getattr(super(), "reducer_override", None)
        return NotImplemented if inherited is None else inherited(obj)

    def _reducers(self) -> Any:
        if self._by_value is None:
            from .code import ChildPickler

            table: Any = self.dispatch_table
            self._by_value = ChildPickler(rehearsal.Sink(), table.protocol, {})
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
