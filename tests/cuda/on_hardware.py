"""`make test-gpu`: compiles the extension in place, and runs all that needs a real GPU.

It needs a C++ compiler and the Python that has torch, and neither pip nor a network. Each step prints as it
goes and has a time limit. Once the build has passed, a step that fails does not stop the later ones.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
TOTAL_S = 460


class Step(NamedTuple):
    name: str
    command: list[str]
    limit_s: float


def build_command(output):
    """Calls the compiler itself, since the machine's setuptools may be too old for pyproject.toml."""
    extension = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["ext-modules"][0]
    return [
        *shlex.split(os.environ.get("CXX", "c++")),
        *("-shared", "-fPIC", f"-I{sysconfig.get_paths()['include']}", "-o", str(output)),
        *extension["extra-compile-args"],
        *(f"-D{name}={value}" for name, value in extension.get("define-macros", ())),
        *extension["sources"],
        *(f"-l{library}" for library in extension["libraries"]),
    ]


def module(command):
    return [sys.executable, "-u", "-m", *command.split()]


BUILD = Step("build", build_command(ROOT / "torchshare" / "_native.abi3.so"), 120)
CHECKS = [
    Step("doctor", module("torchshare doctor"), 40),
    Step("selftest", module("torchshare selftest --cuda"), 240),
    Step("hogwild", module("tests.cuda.hogwild_program"), 70),
    Step("benchmark", module("benchmarks.gpu --rounds 2 --sends 10"), 150),
]


def run(step, deadline):
    """Run a step, and return how it ended. Nothing that it has started outlives it."""
    start = time.monotonic()
    if start >= deadline:
        return "not run, for lack of time"
    print(f"\n== {step.name}: {shlex.join(step.command)}", flush=True)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    process = subprocess.Popen(step.command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, process_group=0)
    try:
        status = process.wait(min(step.limit_s, deadline - start))
        outcome = f"FAILED with status {status}" if status else "passed"
    except subprocess.TimeoutExpired:
        outcome = "TIMED OUT"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"{outcome} after {time.monotonic() - start:.0f} s"


def main():
    deadline = time.monotonic() + TOTAL_S
    outcomes = {BUILD.name: run(BUILD, deadline)}
    if outcomes[BUILD.name].startswith("passed"):
        outcomes |= {step.name: run(step, deadline) for step in CHECKS}
    print("\n== summary", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    return 0 if all(outcome.startswith("passed") for outcome in outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
