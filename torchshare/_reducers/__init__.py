"""How each kind of object crosses: a file for each, with `reduce_x` beside the `make_x` that undoes it."""

from collections.abc import Callable
from typing import Any

Reduced = tuple[Any, ...]
Reducer = Callable[[Any], Any]

# An instance of one of these classes holds no other object, and can be loaded in any process.
ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})
