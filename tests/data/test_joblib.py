"""The joblib backend. Its workers each import torch, so the checks share one program."""

import contextlib
import signal
import subprocess
import sys

import joblib
import psutil
import pytest

from torchshare import TorchShareError

from ..support import ROOT, eventually, run_command, run_script

PROGRAM = ROOT / "tests/data/joblib_program.py"


@pytest.mark.slow
def test_the_backend_in_a_program_that_imports_joblib_first(tmp_path):
    result = run_command([sys.executable, PROGRAM], cwd=tmp_path, timeout=170)
    assert len(result.stdout.split()) == PROGRAM.read_text().count("@check")
    assert "Traceback" not in result.stderr and "Warning: resource_tracker" not in result.stderr


ABORTED = """
import threading, torchshare
from joblib import parallel_config
from tests.support import eventually

def hold_up_lokys_thread(_):
    busy.set()
    eventually(lambda: executor._flags.kill_workers)

busy, backend = threading.Event(), parallel_config("torchshare").parallel_config["backend"]
backend.configure(2)
backend.submit(int, hold_up_lokys_thread)
executor = backend._pool._executor
busy.wait()
pool, late, shutdown = backend._pool, [backend.submit(int)], executor.shutdown
executor.shutdown = lambda **options: (late.append(pool.submit(int)), shutdown(**options))
backend.abort_everything()
print(*(type(future.exception(0)).__name__ for future in late))
"""


@pytest.mark.slow
def test_an_abort_is_quiet_when_tasks_are_submitted_just_before_it_and_during_it():
    result = run_script(ABORTED)
    assert result.stdout.split() == ["ShutdownExecutorError"] * 2 and "Traceback" not in result.stderr


KILLED = """
import builtins, os, signal, psutil, torch, torchshare
from joblib import Parallel, delayed

def keep(*arguments):
    builtins.kept = arguments

def write():
    table, rows = builtins.kept
    table.fill_(1)
    return type(rows)

table, rows = torch.zeros(2), torchshare.freeze(range(3))
parallel = Parallel(n_jobs=2, backend="torchshare", initializer=keep, initargs=(table, rows))
print(parallel([delayed(write)()]) == [type(rows)], table.tolist())
print(*(child.pid for child in psutil.Process().children()), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def _is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_an_initializer_gets_shared_memory_and_the_workers_end_with_a_killed_parent(tmp_path):
    with open(tmp_path / "output", "w+") as output:
        # run_command() would kill the workers itself.
        parent = subprocess.run([sys.executable, "-c", KILLED], cwd=ROOT, stdout=output, timeout=170)
        output.seek(0)
        shared, children = output.read().splitlines()
    pids = list(map(int, children.split()))
    try:
        assert (parent.returncode, shared) == (-signal.SIGKILL, "True [1.0, 1.0]") and len(pids) >= 2
        eventually(lambda: not any(map(_is_running, pids)))
    finally:
        for pid in filter(_is_running, pids):
            psutil.Process(pid).kill()


def test_torchshare_does_not_import_joblib_and_is_known_to_it_later():
    run_script("""
        import sys, torchshare
        assert "joblib" not in sys.modules
        import joblib
        with joblib.parallel_config("torchshare", n_jobs=3):
            assert joblib.effective_n_jobs(None) == 3
    """)


def test_a_joblib_that_is_too_old_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(joblib, "__version__", "1.2.0")
    with pytest.raises(TorchShareError, match=r"needs joblib 1\.3 or later, and this is joblib 1\.2\.0"):
        joblib.Parallel(n_jobs=2, backend="torchshare")
