"""Runs Python on the stand-in for CUDA: `python tests/cuda/stand_in/run.py ARGUMENT...`.

This Python must have the packages of requirements/cuda.txt. It imports the checkout's torchshare, and sees
two GPUs, or those that SIMULATED_GPUS describes (see ../simulator/libcuda.cpp).
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
DRIVER, RUNTIME = (ROOT / "build" / "stand-in" / name for name in ("libcuda.so.1", "libcudart-stand-in.so"))
HEADERS = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "include")


def build(library, *inputs):
    if library.exists() and all(library.stat().st_mtime >= path.stat().st_mtime for path in inputs):
        return
    library.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-std=c++17", "-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-isystem", HEADERS]
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, *flags, f"-Wl,-soname,{library.name}", *inputs, "-o", library], check=True)


def put_first(variable, *paths):
    os.environ[variable] = os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


def main():
    build(DRIVER, HERE.parent / "simulator" / "libcuda.cpp", HERE / "contexts.cpp")
    build(RUNTIME, HERE / "libcudart.cpp", DRIVER)
    put_first("LD_LIBRARY_PATH", DRIVER.parent)
    put_first("LD_PRELOAD", RUNTIME.name)
    put_first("PYTHONPATH", HERE, ROOT)
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


if __name__ == "__main__":
    main()
