"""Runs many scenarios that each import torchshare for the first time, at the price of one import of torch."""

import textwrap

from tests.support import run_script

_RUNNER = """
import gc, os, signal, sys, traceback


def in_fork(function, *args):
    sys.stdout.flush()
    gc.freeze()
    if "torch" in sys.modules:  # Compile torchshare once, even where the environment forbids caching it.
        sys.pycache_prefix, sys.dont_write_bytecode = os.path.abspath("cache"), False
    child = os.fork()
    if child == 0:
        signal.alarm(60)
        try:
            function(*args)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        sys.stdout.flush()
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    assert status == 0, f"{function.__name__}{args} ended with status {status}"

"""


def run_scenarios(source, *args, **options):
    """Runs a script that may call `in_fork(function, *args)`, which raises if the function does."""
    return run_script(_RUNNER + textwrap.dedent(source), *args, **options)
