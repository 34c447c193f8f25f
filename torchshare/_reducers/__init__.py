"""How each kind of object crosses: a file for each, with `reduce_x` beside the `make_x` that undoes it."""

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

Reduced = tuple[Any, ...]
Reducer = Callable[[Any], Any]

# ForkingPickler's reducers. Programs change this dict directly, so it is read anew for each message.
registered: dict[type, Reducer] = getattr(ForkingPickler, "_extra_reducers", {})

# An instance of one of these classes holds no other object, and can be loaded in any process.
ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None)})
