"""Builds the C++ tests of this folder, plainly and under sanitizers, and runs each in its own process."""

import fcntl
import functools
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, run_command

HERE = Path(__file__).parent
CSRC = ROOT / "torchshare" / "csrc"
COMPILER = os.environ.get("CXX", "g++")
FLAGS = ["-std=c++17", "-g1", "-pthread", "-Wall", "-Wextra", "-Werror", f"-I{CSRC}"]
BUILDS = {
    "plain": ["-O1", "-DTORCHSHARE_CRASH_POINTS"],
    # The vptr check is off because it opens a pipe, and so reports a false fault in a test that has used up
    # the descriptors.
    "address": [
        "-fsanitize=address,undefined",
        "-fno-sanitize=vptr",
        "-fno-sanitize-recover=all",
        "-DTORCHSHARE_CRASH_POINTS",
    ],
    "thread": ["-fsanitize=thread"],
}
ENVIRONMENTS = {
    "plain": {},
    "address": {"CRASH_STRIDE": "11", "ASAN_OPTIONS": "quarantine_size_mb=8"},
    "thread": {"TSAN_OPTIONS": "halt_on_error=1"},
}
SKIPPED = 77

NAMES = [
    name
    for source in sorted(HERE.glob("*.cpp"))
    for name in re.findall(r"^(?:CRASH_)?TEST\((\w+)\)", source.read_text(), re.MULTILINE)
]
# Tests named big_* run only in the plain build. They do things that a sanitizer cannot bear, such as starting
# thousands of processes or limiting the address space.
CASES = [
    *[("plain", name) for name in NAMES],
    *[("address", name) for name in NAMES if not name.startswith("big_")],
    *[("thread", name) for name in NAMES if name.startswith("threads_")],
]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform != "linux" or not shutil.which(COMPILER),
        reason="the heap needs Linux and a C++ compiler",
    ),
]


def compile_program(program, source, build, **options):
    unit = program.with_suffix(".cpp")
    unit.write_text(source)
    return run_command([COMPILER, *FLAGS, *BUILDS[build], str(unit), "-o", str(program)], **options)


def runs_here(folder, build):
    probe = folder / f"probe-{build}"
    built = compile_program(probe, "int main() {}", build, check=False).returncode == 0
    return built and all(run_command([probe], check=False).returncode == 0 for _ in range(5))


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    """Gives a function that returns a build's test program, or None if its sanitizer does not run here.

    Each program is compiled once, and the xdist workers share it.
    """
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "native"
    folder.mkdir(exist_ok=True)

    @functools.cache
    def build_once(build):
        target = folder / build
        with open(folder / f"{build}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                if build != "plain" and not runs_here(folder, build):
                    return None
                # The sources compile several times faster as one translation unit.
                sources = [CSRC / "core.cpp", *sorted(HERE.glob("*.cpp"))]
                compile_program(target, "".join(f'#include "{s}"\n' for s in sources), build, timeout=300)
        return target

    return build_once


@pytest.mark.timeout(480)
@pytest.mark.parametrize(("build", "name"), CASES)
def test_native(program, build, name):
    if program(build) is None:
        pytest.skip(f"the {build} sanitizer does not run on this machine")
    result = run_command([program(build), name], env=ENVIRONMENTS[build], check=False, timeout=150)
    if result.returncode == SKIPPED:
        pytest.skip(result.stderr)
    print(result.stdout)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
