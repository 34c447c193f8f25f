"""How many CPUs this process may use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def usable() -> int:
    """The CPUs of the affinity mask, or the whole ones that the tightest cgroup quota pays for."""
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
