"""What a forked child must not inherit as it is."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable


def in_child(callback: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def lock() -> threading.RLock:
    """A re-entrant lock for a module, which a forked child finds free whichever thread held it."""
    result = threading.RLock()
    in_child(getattr(result, "_at_fork_reinit", object))
    return result
