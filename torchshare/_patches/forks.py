"""Children: a forked one must not wait for threads that it lacks, and a joined one frees its blocks."""

import threading

import torch

from .._heap import family
from .._system import forks, openmp
from .installation import Action, Feature, Patch


def _reset_torch_locks() -> None:
    """Another thread may have been sharing a storage when this process was forked."""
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
