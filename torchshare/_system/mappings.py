"""Which bytes of which file lie behind an address, as /proc tells it."""

import bisect
import os
from pathlib import Path
from typing import NamedTuple


class FilePosition(NamedTuple):
    """A byte of a mapped file. Addresses that map the same byte have equal positions, in any process."""

    device: bytes
    inode: int
    offset: int
    shared: bool  # Writes reach the file, and so every other process that has mapped it as shared.
    writable: bool
    path: str  # It ends in " (deleted)" if the file no longer has that name.


class Mappings:
    """The mappings that a process has at this moment. Raises OSError if /proc does not show them."""

    def __init__(self, process: int | str = "self") -> None:
        self._lines = Path(f"/proc/{process}/maps").read_bytes().splitlines()

    def position_of(self, address: int) -> FilePosition | None:
        """Returns None if no file is mapped there."""
        place = bisect.bisect(self._lines, address, key=lambda line: int(line.partition(b"-")[0], 16))
        if place == 0:
            return None
        span, access, offset, device, inode, *path = self._lines[place - 1].split(None, 5)
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if address >= end or not int(inode):
            return None
        at = int(offset, 16) + address - start
        return FilePosition(
            device, int(inode), at, b"s" in access, b"w" in access, os.fsdecode(b"".join(path))
        )
