"""CPython's own tests of multiprocessing.Queue, run on torchshare.Queue."""

import importlib.util

import pytest

from tests.support import needs_heap, run_script

DO_NOT_APPLY = {
    "test_task_done": "It tests JoinableQueue.",
    "test_queue_feeder_donot_stop_onexc": "It expects a feeder thread to drop an item. Here put raises.",
    "test_queue_feeder_on_queue_feeder_error": "It tests a private hook of the standard class's feeder.",
    "test_closed_queue_empty_exceptions": "It expects OSError from a closed queue. Here it is ValueError.",
}
SUITE = """
import sys, unittest, torchshare
from test import _test_multiprocessing as cpython

cpython.ProcessesMixin.Queue = staticmethod(torchshare.Queue)
cpython.install_tests_in_module_dict(globals(), "fork")
cpython.multiprocessing.Queue = torchshare.Queue
found = unittest.defaultTestLoader.loadTestsFromTestCase(WithProcessesTestQueue)
names = [test._testMethodName for test in found if test._testMethodName not in sys.argv]
print(*names)
unittest.main(argv=["suite", *(f"WithProcessesTestQueue.{name}" for name in names)])
"""


@pytest.mark.slow
@needs_heap
def test_all_that_apply_pass():
    if not importlib.util.find_spec("test") or not importlib.util.find_spec("test._test_multiprocessing"):
        pytest.skip("this Python was installed without its tests")
    ran = run_script(SUITE, *DO_NOT_APPLY).stdout.split()
    assert {"test_put", "test_get", "test_fork", "test_qsize", "test_timeout"} <= set(ran)
