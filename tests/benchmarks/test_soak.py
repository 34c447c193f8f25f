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
    "and these channels": "kept = torchshare.Queue()",
    "a top ended": "soak.top.run = lambda *a, **k: print([])",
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
LATEST_FAULTS = {
    "wrong bytes in": "get = torchshare.Latest.get\n"
    "torchshare.Latest.get = lambda s: get(s) and get(s)._replace(tensors=get(s).tensors[1:])",
    "was published after": "torchshare.Latest.publish = lambda s, value, p=torchshare.Latest.publish: "
    "min(p(s, value), 1)",
}


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--queue"], ["--latest"]])
def test_a_short_soak(options):
    share = 0.5 if namespaces.are_allowed() else 0
    result = run_script(
        SOAK.format(""),
        "--messages",
        1000 if "--latest" in options else 5000,
        "--kills",
        60,
        "--namespaces",
        share,
        *options,
    )
    assert "and 60 kills" in result.stdout and "left: 0 blocks, 0 tickets" in result.stdout
    assert result.stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize("fault", [*FAULTS, *QUEUE_FAULTS, *LATEST_FAULTS])
def test_a_fault_is_noticed(fault):
    way = ["--queue"] if fault in QUEUE_FAULTS else ["--latest"] if fault in LATEST_FAULTS else []
    script = SOAK.format((FAULTS | QUEUE_FAULTS | LATEST_FAULTS)[fault])
    result = run_script(script, "--messages", 200, "--kills", 1, *way, check=False)
    assert result.returncode == 1 and fault in result.stdout + result.stderr
