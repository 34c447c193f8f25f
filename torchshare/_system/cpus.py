"""How many CPUs this process may use."""

import os
from collections.abc import Iterator
from pathlib import Path

from . import interrupts

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def usable() -> int:
    """The number of CPUs in the affinity mask, or the tightest cgroup quota in whole CPUs if lower."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *_quotas()]))


def _quotas() -> Iterator[int]:
    for folder in _cgroup_folders():
        # A missing file, or the word "max", means that this level sets no limit.
        with interrupts.suppress(OSError, ValueError):
            if (folder / "cpu.max").exists():
                quota, period = (folder / "cpu.max").read_text().split()
            else:
                quota, period = ((folder / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period"))
            if int(quota) > 0:
                yield int(quota) // int(period)


def _cgroup_folders() -> Iterator[Path]:
    """This process's cgroup and those above it. A container may see only the top, which is its own."""
    lines = []
    with interrupts.suppress(OSError):
        lines = _MEMBERSHIPS.read_text().splitlines()
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            for level in (own, *own.parents):
                yield _CGROUPS / ("cpu" if controllers else "") / level
