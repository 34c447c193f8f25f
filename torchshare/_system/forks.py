"""Helpers that reset locks and other state in a forked child."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable


def in_child(callback: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def lock() -> threading.RLock:
    """Returns a re-entrant lock that is free in a forked child, whichever thread held it at the fork."""
    result = threading.RLock()
    in_child(getattr(result, "_at_fork_reinit", object))
    return result
