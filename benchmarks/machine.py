"""What this machine is, and what it charges for the things that stock torch does for each tensor."""

import ctypes
import importlib.metadata
import mmap
import os
import platform
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from .cases import MIB, Case, Figures, Settings
from .processes import keep_to_one_core, start
from .timing import mean_time

_PACKAGES = ("torch", "numpy", "faster-fifo", "spdl-core", "torch-geometric")


def description() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = match[1] if (match := re.search(r"model name\s*: (.*)", cpuinfo)) else platform.machine()
    kind = "a virtual machine" if " hypervisor" in cpuinfo else "a machine"
    versions = [f"Linux {platform.release().split('-')[0]}", f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    return f"{kind} with {len(os.sched_getaffinity(0))} cores ({model}), {', '.join(versions)}"


def _fill_new_shared_memory(source: bytes) -> None:
    descriptor = os.memfd_create("probe")
    os.ftruncate(descriptor, len(source))
    with mmap.mmap(descriptor, len(source)) as memory:
        memory[:] = source
    os.close(descriptor)


def _wake_time(seconds: float) -> float:
    """Half of the time that a byte takes to go to a process on another core and back."""
    (question, ask), (answer, reply) = os.pipe(), os.pipe()

    def echo() -> None:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        while True:
            os.write(reply, os.read(question, 1))

    start(echo)
    keep_to_one_core()
    return mean_time(lambda: (os.write(ask, b"?"), os.read(answer, 1)), seconds) / 2


def _probe(seconds: float) -> Figures:
    source, target = b"x" * MIB, ctypes.create_string_buffer(MIB)
    return {
        "copy_seconds": mean_time(lambda: ctypes.memmove(target, source, MIB), seconds),
        "new_pages_seconds": mean_time(lambda: _fill_new_shared_memory(source), seconds),
        "new_file_seconds": mean_time(lambda: _fill_new_shared_memory(b"x"), seconds),
        "system_call_seconds": mean_time(lambda: [os.getppid() for _ in range(100)], seconds) / 100,
        "wake_seconds": _wake_time(seconds),
    }


def cases(settings: Settings) -> list[Case]:
    return [Case("costs", "The machine's own costs", {"machine": partial(_probe, settings.seconds / 4)})]
