"""What the tests share: peers in real processes, scripts in fresh interpreters, and comparing tensors."""

import contextlib
import gc
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import warnings
from pathlib import Path

import pytest
import torch

import torchshare

ROOT = Path(__file__).parents[1]
TIMEOUT = 90
START_METHODS = ("fork", "spawn", "forkserver")
ON_HEAP = torchshare.stats().transport == "heap"
needs_heap = pytest.mark.skipif(not ON_HEAP, reason="torch's transport is in use")

# A child's first optimizer would import torch._dynamo, which takes as long as torch itself.
multiprocessing.set_forkserver_preload(["torchshare", "tests.support", "torch._dynamo"])


def identity(obj):
    return obj


def _serve(conn, parents):
    parents.close()
    torch.set_num_threads(1)
    while True:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", torchshare.TorchShareWarning)
            try:
                function, args = conn.recv()
                outcome = function(*args), None
            except EOFError:
                return
            except Exception as error:
                outcome = None, error
        notes = [str(w.message) for w in caught if w.category is torchshare.TorchShareWarning]
        function = args = None
        try:
            conn.send((*outcome, notes))
        except Exception as error:
            conn.send((None, error, notes))
        outcome = None


class Peer:
    """Another process, which calls functions. Its errors and torchshare warnings are raised here."""

    def __init__(self, method="fork"):
        context = multiprocessing.get_context(method)
        self.conn, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.conn))
        self.process.start()
        theirs.close()

    def call(self, function, *args):
        self.conn.send((function, args))
        assert self.conn.poll(TIMEOUT), "the peer does not answer"
        result, error, notes = self.conn.recv()
        for note in notes:
            warnings.warn(note, torchshare.TorchShareWarning, stacklevel=2)
        if error is not None:
            raise error
        return result

    def echo(self, obj):
        return self.call(identity, obj)

    def close(self):
        self.process.kill()
        self.process.join(TIMEOUT)
        self.conn.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def run_command(command, *, env=None, check=True, timeout=TIMEOUT, cwd=None):
    """Run a command in a process group of its own, which is gone afterwards."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, **(env or {})}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
        try:
            code = process.wait(timeout)
        except subprocess.TimeoutExpired:
            code = f"no exit within {timeout} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        out.seek(0), err.seek(0)
        result = subprocess.CompletedProcess(command, code, out.read(), err.read())
    assert code == 0 or not check, f"{code}\n{result.stdout}\n{result.stderr}"
    return result


def run_script(source, *args, prefix=(), **options):
    """Run Python source as a script, in a fresh interpreter with a heap of its own."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(textwrap.dedent(source))
        return run_command([*prefix, sys.executable, str(script), *map(str, args)], cwd=folder, **options)


def programs_in(page):
    """The Python code blocks of a page of the manual."""
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def in_namespace(kind, set_up="true"):
    """The prefix that runs a command in a new namespace after a shell command. Skips where it cannot."""
    for user in [], ["--map-root-user"]:
        prefix = ["unshare", *user, kind, "sh", "-c", f'{set_up} && exec "$@"', "sh"]
        if shutil.which("unshare") and run_command([*prefix, "true"], check=False).returncode == 0:
            return prefix
    pytest.skip(f"this machine does not allow unshare {kind}")


def eventually(condition):
    """Wait for what nothing announces, such as the kernel letting go of a dead process's lock."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def settled():
    """The heap's state once this process's garbage is gone."""
    gc.collect()
    return torchshare.stats()


def buffers(tensor):
    """The strided tensors that hold a tensor's data; the values come last."""
    tensor = tensor.detach()
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def fingerprint(tensor):
    """Everything about a tensor, down to the bytes of its storages, as plain data."""
    parts = [
        (
            str(part.dtype),
            tuple(part.shape),
            part.stride(),
            part.storage_offset(),
            torch.empty(0, dtype=torch.uint8).set_(part.untyped_storage()).tolist(),
        )
        for part in buffers(tensor)
    ]
    flags = (
        tensor.requires_grad,
        tensor.is_conj(),
        tensor.is_neg(),
        tensor.is_sparse and tensor.is_coalesced(),
    )
    return type(tensor).__name__, str(tensor.layout), tuple(tensor.shape), flags, parts
