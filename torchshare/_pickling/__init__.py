"""How a message is pickled. This folder knows no kind of object: `_reducers/table.py` registers those.

`pickler.dump` is the one routine that pickles. It works on a `message.Message`, whose `Rules` say how
functions and classes go: by name, or by value (`by_value.py`). `kinds.py` finds the reducer for each class.
`trial.py` pickles without any effect, and `trailer.py` appends the parts that may be left out.
"""

from collections.abc import Callable
from typing import Any

Reduced = tuple[Any, ...]
Reducer = Callable[[Any], Any]

# An instance of one of these classes holds no other object, and can be loaded in any process.
ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})


class Call:
    """Loads as the result of the call. Its pickle does not name torchshare."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Reduced:
        return self._reduced
