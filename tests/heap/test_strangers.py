"""Tensors from another program's heap: forwarding them, and letting go of that heap."""

from pathlib import Path

import pytest

from tests.support import in_namespace, needs_heap, run_script

pytestmark = needs_heap

# A process that is forked before torchshare is imported has a family of its own. Torch is imported first,
# which saves each of them the time.
STRANGERS = """
import multiprocessing, os, signal, sys, time, torch
from multiprocessing.connection import Connection

fork = multiprocessing.get_context("fork")
torch.set_num_threads(1)

class Stranger:
    "Evaluates expressions in a family of its own."

    def __init__(self):
        self.conn, theirs = fork.Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            import torchshare
            while (source := theirs.recv()) is not None:
                theirs.send(eval(source, globals() | {"torchshare": torchshare}, self.__dict__))
            sys.exit()

    def __call__(self, source):
        self.conn.send(source)
        return self.conn.recv()

    def end(self, kill=True):
        os.kill(self.pid, signal.SIGKILL) if kill else self.conn.send(None)
        os.waitpid(self.pid, 0)

def heaps():
    "The resident MiB of each heap that this process has open. Unlike stats(), it sweeps nothing."
    paths = [entry for entry in os.scandir("/proc/self/fd") if "memfd:torchshare" in os.path.realpath(entry)]
    return sorted(os.stat(path).st_blocks >> 11 for path in paths)

def work_until(done):
    deadline, (reader, writer) = time.monotonic() + 30, fork.Pipe(False)
    while not done():
        assert time.monotonic() < deadline, heaps()
        writer.send(torch.ones(1)), reader.recv()
        time.sleep(0.005)

def run(target, *args, context=fork):
    child = context.Process(target=target, args=args)
    child.start()
    child.join()
    assert child.exitcode == 0

def forward(conn, send):
    conn.send("(kept := torch.arange(1000.0))")
    send(conn.recv())
"""


def test_a_forwarded_tensor_is_freed_with_its_pipe_and_not_before():
    source = """
stranger = Stranger()
import pickle, torchshare

def tickets():
    return stranger("torchshare.stats().tickets")

for forwarder in forward, lambda *args: run(forward, *args):
    reader, writer = fork.Pipe(False)
    for _ in range(3):
        forwarder(stranger.conn, writer.send)
    assert reader.recv()[5] == 5 and tickets() == 2
    reader.close()
    assert tickets() == 0

    reader, writer = fork.Pipe(False)
    forwarder(stranger.conn, writer.send)
    with Connection(os.dup(reader.fileno())) as duplicate:
        reader.close()
        assert tickets() == 1
        duplicate.recv().neg_()
    assert stranger("kept[1].item()") == -1

    reader, writer = fork.Pipe(False)
    forwarder(stranger.conn, writer.send)
    data = reader.recv_bytes()
    reader.close()
    torchshare.stats()
    assert tickets() == 1 and pickle.loads(data)[5] == 5
stranger.end()
"""
    run_script(STRANGERS + source)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_forwarded_tensor_outlives_its_forwarder_and_its_first_sender(method):
    source = """
def forward_twice(conn, writer, bare):
    forward(conn, writer.send)
    forward(conn, lambda tensor: bare.send(bytes(multiprocessing.reduction.ForkingPickler.dumps(tensor))))

if __name__ == "__main__":
    stranger = Stranger()
    import pickle, torchshare

    (reader, writer), (bytes_in, bytes_out) = fork.Pipe(False), fork.Pipe(False)
    run(forward_twice, stranger.conn, writer, bytes_out, context=multiprocessing.get_context(sys.argv[1]))
    stranger.end()
    torchshare.trim()
    assert len(heaps()) == 1
    assert torch.equal(reader.recv(), torch.arange(1000.0))
    assert torch.equal(pickle.loads(bytes_in.recv()), torch.arange(1000.0))
"""
    run_script(STRANGERS + source, method)


@pytest.mark.slow
def test_the_heap_of_a_client_that_has_ended_is_let_go_unasked():
    source = """
clients = [Stranger() for _ in range(5)]
import torchshare

def serve():
    client = clients.pop()
    client("(large := torch.ones(4 << 20).share_memory_()) is None")
    tensor = client("torch.ones(3)")
    assert heaps()[-1] >= 16
    return client, tensor

client, tensor = serve()
client.end()
del tensor
assert len(heaps()) == 1

client = serve()[0]
client.end()
work_until(lambda: len(heaps()) == 1)

client, tensor = serve()
client.end()
work_until(lambda: heaps()[-1] < 4)
assert tensor.tolist() == [1, 1, 1]
del tensor

client = serve()[0]
client.end(kill=False)
assert heaps()[-1] < 4
work_until(lambda: len(heaps()) == 1)

client, tensor = serve()
identity, (reader, writer) = client("torchshare._heap.family.home().id"), fork.Pipe(False)
writer.send(tensor)
del tensor
client.end()
assert reader.recv().tolist() == [1, 1, 1]

def is_shelved():
    descriptor = torchshare._heap.family.home().shelved(identity)
    return descriptor is not None and not os.close(descriptor)

work_until(lambda: len(heaps()) == 1 and not is_shelved())
"""
    run_script(STRANGERS + source)


def test_senders_that_are_not_dumpable_may_have_the_same_pid():
    source = """
import ctypes, torchshare
from benchmarks.soak.namespaces import own_pid_namespace

def send(conn):
    assert os.getpid() == 1 and ctypes.CDLL(None).prctl(4, 0, 0, 0, 0) == 0  # PR_SET_DUMPABLE
    conn.send(torch.ones(2))
    conn.recv()

pipes = [fork.Pipe() for _ in range(2)]
for ours, theirs in pipes:
    with own_pid_namespace():
        fork.Process(target=send, args=(theirs,)).start()
    theirs.close()
    assert ours.recv().tolist() == [1, 1]
for ours, _ in pipes:
    ours.send(None)
"""
    if "libomp" in Path("/proc/self/maps").read_text():
        pytest.skip("LLVM's OpenMP aborts in a child whose pid is not its pid in /proc")
    run_script(STRANGERS + source, prefix=in_namespace("--mount", "nsenter --pid=/proc/self/ns/pid true"))
