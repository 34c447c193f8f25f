"""What this machine is."""

import importlib.metadata
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

_PACKAGES = ("torch", "numpy", "scipy", "faster-fifo", "spdl-core", "torch-geometric")


def description() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = match[1] if (match := re.search(r"model name\s*: (.*)", cpuinfo)) else platform.machine()
    kind = "a virtual machine" if " hypervisor" in cpuinfo else "a machine"
    versions = [f"Linux {platform.release().split('-')[0]}", f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return f"{kind} with {len(os.sched_getaffinity(0))} cores ({model}), {', '.join(versions)}"
