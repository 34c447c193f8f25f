"""How each kind of object crosses: one file a kind, each `reduce_x` beside the `make_x` that undoes it."""

from collections.abc import Callable
from typing import Any

Reduced = tuple[Any, ...]
Reducer = Callable[[Any], Any]

# These hold no other object, and load anywhere.
ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})
