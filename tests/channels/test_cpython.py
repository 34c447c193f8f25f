"""With torchshare imported, CPython's own multiprocessing tests pass as they do without it."""

import importlib.util
import json
import sys

import pytest

from tests.support import run_command


def run_suite(folder, method, library, *names):
    command = [sys.executable, "-m", "tests.channels.cpython_suite", *names]
    env = {"SUITE_METHOD": method, "SUITE_LIBRARY": library}
    result = run_command(command, cwd=folder, env=env, timeout=700)
    return json.loads(result.stdout.splitlines()[-1]), result.stderr


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_queues_pools_connections_processes_and_managers(tmp_path, method):
    if not importlib.util.find_spec("test") or not importlib.util.find_spec("test._test_multiprocessing"):
        pytest.skip("this Python was installed without its tests")
    outcome, log = run_suite(tmp_path, method, "torchshare")
    assert outcome["ran"] > (100 if method == "fork" else 60), log
    if outcome["failed"]:
        stock, _ = run_suite(tmp_path, method, "stock", *outcome["failed"])
        assert outcome["failed"] == stock["failed"], log
