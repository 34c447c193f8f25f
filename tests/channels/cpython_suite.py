"""Runs CPython's own multiprocessing tests, and prints the outcome as JSON.

usage: SUITE_METHOD=fork SUITE_LIBRARY={torchshare,stock} python -m tests.channels.cpython_suite [TEST ...]

The test classes are made at import, from the environment, because a forkserver child looks them up here.
"""

import importlib
import json
import os
import re
import sys
import unittest

from test import _test_multiprocessing as cpython

WANTED = re.compile(r"Queue|Pool|Connection|Process|Manager|Listener|Poll|Wait|Containers|Subclassing", re.I)

if os.environ["SUITE_LIBRARY"] == "torchshare":
    importlib.import_module("torchshare")
    cpython.PRELOAD.append("torchshare")
cpython.install_tests_in_module_dict(globals(), os.environ["SUITE_METHOD"])


def flatten(suite):
    for test in suite:
        yield from flatten(test) if isinstance(test, unittest.TestSuite) else [test]


def main(names):
    def wanted(test):
        # The classes for threads exercise multiprocessing.dummy, which pickles nothing. Where each child
        # imports torch anew, only the classes whose result can depend on the start method are affordable.
        kind = type(test).__name__
        subject = re.sub("^With(Processes|Manager)", "", kind)
        forks = os.environ["SUITE_METHOD"] == "fork"
        left_out = "WithThreads" if forks else "WithThreads|Manager|Wait|Poll|Listener|Lifetime"
        return test.id() in names if names else WANTED.search(subject) and not re.search(left_out, kind)

    found = flatten(unittest.defaultTestLoader.loadTestsFromModule(sys.modules[__name__]))
    result = unittest.TextTestRunner(sys.stderr, verbosity=2).run(unittest.TestSuite(filter(wanted, found)))
    failed = {getattr(test, "test_case", test).id() for test, _ in result.failures + result.errors}
    print(json.dumps({"ran": result.testsRun - len(result.skipped), "failed": sorted(failed)}))


if __name__ == "__main__":
    main(sys.argv[1:])
