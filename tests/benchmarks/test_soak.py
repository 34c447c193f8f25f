"""The soak passes, and would notice each fault that it looks for."""

import pytest

from benchmarks.soak import namespaces
from tests.support import needs_heap, run_script

pytestmark = needs_heap

SOAK = """
import multiprocessing.connection, random, sys, torch, torchshare
from benchmarks.soak import __main__ as soak, chain, crowd, samples
{}
sys.exit(soak.main())
"""
FAULTS = {
    "wrong bytes": "make = samples.make\n"
    "samples.make = lambda *a: make(*a)._replace(tensors=[torch.ones(1)])",
    "came in the place of": "send = chain.Link.send\n"
    "chain.Link.send = lambda s, p: p.serial == 9 or send(s, p)",
    "messages were sent, and": "send = chain.Link.send\n"
    "chain.Link.send = lambda s, p: send(s, p) or s.sent.__setitem__(0, s.sent[0] + 1)",
    "memory has leaked": "kept = torchshare.empty(1)",
}
QUEUE_FAULTS = {
    "came twice": "put = torchshare.Queue.put\ntorchshare.Queue.put = lambda q, m: (put(q, m), put(q, m))",
    "messages are lost": "torchshare.Queue.put = lambda q, m: None",
    "blocks are left": "end = crowd.Crowd.end\ncrowd.Crowd.end = lambda c: (torchshare.empty(1), end(c))",
    "has lost a slot": "init = torchshare.Queue.__init__\n"
    "torchshare.Queue.__init__ = lambda q, size: init(q, size - 1)",
}


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--queue"]])
def test_a_short_soak(options):
    share = 0.5 if namespaces.are_allowed() else 0
    result = run_script(SOAK.format(""), "--messages", 20_000, "--kills", 60, "--namespaces", share, *options)
    assert "and 60 kills" in result.stdout and "left: 0 blocks, 0 tickets" in result.stdout
    assert result.stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize("fault", [*FAULTS, *QUEUE_FAULTS])
def test_a_fault_is_noticed(fault):
    options = ["--messages", 200, "--kills", 1, *["--queue"] * (fault in QUEUE_FAULTS)]
    result = run_script(SOAK.format((FAULTS | QUEUE_FAULTS)[fault]), *options, check=False)
    assert result.returncode == 1 and fault in result.stdout + result.stderr
