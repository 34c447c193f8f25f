"""Keeps a DataLoader's processes alive when Slurm or systemd signals a whole job that handles the signal."""

import ctypes
import multiprocessing
import os
from collections.abc import Iterable

from .extension import native

_VARIABLE = "TORCHSHARE_HANDLED_SIGNALS"


def announce_handled(numbers: Iterable[int]) -> None:
    """Tell this process's descendants which signals the job handles."""
    os.environ[_VARIABLE] = " ".join(f"{number:d}" for number in numbers)


def handled() -> list[int]:
    return [int(word) for word in os.environ.get(_VARIABLE, "").split()]


def obey_only_parent(numbers: Iterable[int]) -> None:
    """The parent must still be able to end this process, as `Process.terminate` does."""
    parent = multiprocessing.parent_process()
    if native is not None and parent is not None:
        for number in numbers:
            ctypes.CDLL(native.__file__).torchshare_obey_only(number, parent.pid)
