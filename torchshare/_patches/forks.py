"""Changes for child processes.

A forked child must not wait for threads that it does not have, and the memory of a child comes back when its
parent learns that it has ended.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

from .._heap import family
from .._system import forks, openmp
from .installation import Action, Feature, Patch

_SWEPT = "_torchshare_swept"


def _reset_torch_locks() -> None:
    """Reset torch's locks for sharing storages, which another thread may have held during the fork."""
    torch.storage._share_memory_lock = threading.Lock()
    torch.storage._share_memory_map.clear()


def _noticing_the_end(stock: Callable[..., Any]) -> Callable[..., Any]:
    """For `join` and `is_alive`. A pool does not join a worker that `is_alive` has found dead."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(self, *args, **kwargs)
        popen = self._popen
        if popen is not None and popen.returncode is not None and not hasattr(popen, _SWEPT):
            setattr(popen, _SWEPT, True)
            family.sweep_after_child()
        return result

    return method


FEATURES = [
    Feature(
        "freeing at join",
        [
            Patch("multiprocessing.process", "BaseProcess.join", _noticing_the_end),
            Patch("multiprocessing.process", "BaseProcess.is_alive", _noticing_the_end),
        ],
        ["heap"],
    ),
    Feature("OpenMP after fork", [Action("ending OpenMP's threads before a fork", openmp.pause_at_forks)]),
    Feature(
        "torch's locks after fork",
        [Action("freeing torch's sharing locks in a child", lambda: forks.in_child(_reset_torch_locks))],
    ),
]
