"""How each kind of object crosses: a file for each, with `reduce_x` beside the `make_x` that undoes it."""

from .._pickling import ATOMS, Reduced, Reducer  # noqa: F401
from .._pickling.kinds import registered  # noqa: F401
