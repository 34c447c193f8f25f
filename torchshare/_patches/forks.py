"""Changes for child processes.

A forked child must not wait for threads that it does not have, and joining a child frees its blocks.
"""

import threading

import torch

from .._heap import family
from .._system import forks, openmp
from .installation import Action, Feature, Patch


def _reset_torch_locks() -> None:
    """Reset torch's locks for sharing storages, which another thread may have held during the fork."""
    torch.storage._share_memory_lock = threading.Lock()
    torch.storage._share_memory_map.clear()


FEATURES = [
    Feature(
        "freeing at join", [Patch("multiprocessing.process", "BaseProcess.join", family.joining)], ["heap"]
    ),
    Feature("OpenMP after fork", [Action("ending OpenMP's threads before a fork", openmp.pause_at_forks)]),
    Feature(
        "torch's locks after fork",
        [Action("freeing torch's sharing locks in a child", lambda: forks.in_child(_reset_torch_locks))],
    ),
]
