"""How many CPUs this process may use, and how they are divided among the workers."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_GPU_WORKERS = 2  # each takes a CUDA context of some hundred MiB, and they share one device's time


def divide(workers: int | None, threads: int | None, on_gpu: bool) -> tuple[int, int]:
    """The number of workers, and of threads in each. What is given as None is chosen to fit the CPUs."""
    available = usable()
    if workers is None:
        workers = max(1, available // (threads or 1))
        if on_gpu:
            workers = min(workers, _GPU_WORKERS)
    if threads is None:
        threads = max(1, min(available // workers, torch.get_num_threads()))
    return int(workers), int(threads)


def usable() -> int:
    """The number of CPUs in the affinity mask, or the tightest cgroup quota in whole CPUs if lower."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *_quotas()]))


def _quotas() -> Iterator[int]:
    for folder in _cgroup_folders():
        # A missing file, or the word "max", means that this level sets no limit.
        with contextlib.suppress(OSError, ValueError):
            if (folder / "cpu.max").exists():
                quota, period = (folder / "cpu.max").read_text().split()
            else:
                quota, period = ((folder / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period"))
            if int(quota) > 0:
                yield int(quota) // int(period)


def _cgroup_folders() -> Iterator[Path]:
    """This process's cgroup and those above it. A container may see only the top, which is its own."""
    try:
        lines = _MEMBERSHIPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            for level in (own, *own.parents):
                yield _CGROUPS / ("cpu" if controllers else "") / level
