"""`python -m torchshare top`: who holds the memory of each heap, seen from outside.

The heaps are found among the open files in /proc. csrc/heap/inspection.h reads them without disturbing them.
"""

import contextlib
import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._system import extension, interrupts
from .._system.extension import native
from ..errors import TorchShareError

Report = dict[str, Any]

_HEAP = "/memfd:torchshare-"
_SECONDS_PER_REFRESH = 1
# For each value of `Wait` in csrc/heap/layout.h.
_WAITS = (
    None,
    "the heap's lock",
    "an item in queue {}",
    "room in queue {}",
    "a version in latest {}",
    "a message in channel {}",
)
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def run(pid: int | None, as_json: bool) -> int:
    if extension.missing or not os.path.isdir("/proc/self/fd"):
        print(f"No heap can be read here: {extension.missing or '/proc is not mounted'}.", file=sys.stderr)
        return 1
    if as_json:
        found = reports(pid)
        print(json.dumps(found))
        if not found:
            print(_nothing(pid), file=sys.stderr)
        return int(pid is not None and not found)
    refreshes = sys.stdout.isatty()
    with contextlib.suppress(KeyboardInterrupt):
        while found := reports(pid):
            print(_CLEAR_SCREEN * refreshes + _fit("\n\n".join(map(_as_text, found))), flush=True)
            if not refreshes:
                return 0
            time.sleep(_SECONDS_PER_REFRESH)
        print(_nothing(pid))
        return int(pid is not None)
    return 0


def _nothing(pid: int | None) -> str:
    if pid is None:
        return "No process of this user has a torchshare heap."
    if not os.path.exists(f"/proc/{pid}"):
        return f"There is no process {pid}."
    return f"Process {pid} has no torchshare heap that this user can read."


def reports(pid: int | None = None) -> list[Report]:
    """One report for each heap of this user's processes, or for each that `pid` has open."""
    everyone = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    # A heap names a process by its pid in its own namespace, which in a container is not the pid here.
    pids = {identity: each for each in everyone for identity in _identity(each)}
    owners = [each for each in pids.values() if not _is_top(each)] if pid is None else [pid]
    found: dict[str, Report] = {}
    for owner in owners:
        for name, path in _heaps_of(owner):
            if name not in found and (report := _read(path, pids)) is not None:
                found[name] = report
    return sorted(found.values(), key=lambda report: -report["resident_bytes"])


def _identity(pid: int) -> list[tuple[int, int]]:
    """A list of the process's PID namespace and its pid there, if it lives and is this user's."""
    try:
        lines = Path(f"/proc/{pid}/status").read_bytes().split(b"\n")
        status = {key: value.split() for key, _, value in (line.partition(b":") for line in lines)}
        if os.geteuid() not in (0, int(status[b"Uid"][1])) or not os.path.exists(f"/proc/{pid}/exe"):
            return []
        return [(os.stat(f"/proc/{pid}/ns/pid").st_ino, int(status.get(b"NSpid", [pid])[-1]))]
    except OSError:
        return []


def _words(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="backslashreplace").split("\0")
    except OSError:
        return []


def _is_top(pid: int) -> bool:
    """This command has imported torchshare, and so has a heap of its own, which is no job."""
    return "\0-m\0torchshare\0top\0" in "\0".join(_words(pid))


def _heaps_of(pid: int) -> Iterator[tuple[str, str]]:
    """Yields the name and a path of each heap that the process has open."""
    with interrupts.suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with interrupts.suppress(OSError):
                if (name := os.readlink(path := f"/proc/{pid}/fd/{number}")).startswith(_HEAP):
                    yield name, path


def _read(path: str, pids: dict[tuple[int, int], int]) -> Report | None:
    """None if the process has closed the heap meanwhile, or it is of another version."""
    try:
        # The number may name another file by now. O_PATH does not really open it, which matters for a pipe.
        descriptor = os.open(path, os.O_PATH)
    except OSError:
        return None
    try:
        if not os.readlink(f"/proc/self/fd/{descriptor}").startswith(_HEAP):
            return None
        used, idle, resident, members, channels = native.inspect(descriptor)
    except TorchShareError as error:
        print(f"{path} cannot be read: {error}", file=sys.stderr)
        return None
    finally:
        os.close(descriptor)
    processes, holder = [], None
    for inner_pid, namespace, held, wait, channel, has_lock in members:
        if (pid := pids.get((namespace, inner_pid))) is not None:
            waits_for = (text := _WAITS[wait]) and text.format(channel)
            command = " ".join(_words(pid)).strip()
            processes.append({"pid": pid, "command": command, "held_bytes": held, "waits_for": waits_for})
            holder = pid if has_lock else holder
    return {
        "used_bytes": used,
        "idle_bytes": idle,
        "resident_bytes": resident,
        "lock_holder": holder,
        "processes": sorted(processes, key=lambda process: (-process["held_bytes"], process["pid"])),
        "channels": [
            {"id": serial, "kind": kind, "unread_bytes": unread}
            for serial, kind, unread in sorted(channels, key=lambda channel: -channel[2])
        ],
    }


def _as_text(report: Report) -> str:
    sizes = ", ".join(f"{_size(report[f'{name}_bytes'])} {name}" for name in ("used", "idle", "resident"))
    lock = "" if report["lock_holder"] is None else f"; process {report['lock_holder']} has its lock"
    lines = [f"Heap: {sizes}{lock}", f"{'PID':>9} {'HELD':>12}  {'WAITS FOR':<28} COMMAND"]
    for process in report["processes"]:
        held, wait, command = _size(process["held_bytes"]), process["waits_for"] or "-", process["command"]
        lines.append(f"{process['pid']:>9} {held:>12}  {wait:<28} {_printable(command)}")
    if unread := [channel for channel in report["channels"] if channel["unread_bytes"]]:
        lines.append(f"{'CHANNEL':>9} {'UNREAD':>12}  KIND")
        lines += [f"{each['id']:>9} {_size(each['unread_bytes']):>12}  {each['kind']}" for each in unread]
    return "\n".join(lines)


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def _printable(text: str) -> str:
    """Escapes control characters, and those that the output's encoding lacks."""
    escaped = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return escaped.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)


def _fit(text: str) -> str:
    """On a terminal, cuts off what would wrap or scroll."""
    if not sys.stdout.isatty():
        return text
    columns, rows = shutil.get_terminal_size()
    return "\n".join(line[:columns] for line in text.split("\n")[: max(rows - 1, 1)])
