"""CPython's own tests of multiprocessing.Queue, run on torchshare.Queue. docs/queue.md lists the rest."""

import importlib.util
import re

import pytest

from tests.support import ROOT, needs_heap, run_script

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
def test_all_pass_but_those_that_the_guide_lists():
    if not importlib.util.find_spec("test") or not importlib.util.find_spec("test._test_multiprocessing"):
        pytest.skip("this Python was installed without its tests")
    listed = re.findall(r"`(test_\w+)`", (ROOT / "docs/queue.md").read_text())
    ran = run_script(SUITE, *listed).stdout.split()
    assert {"test_put", "test_get", "test_fork", "test_qsize", "test_timeout"} <= set(ran)
