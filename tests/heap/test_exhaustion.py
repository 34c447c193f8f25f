"""A limit is either no obstacle, or a quick error with its cause and remedy. Nothing is harmed."""

import multiprocessing
import os
import pickle
import shutil

import pytest
import torch

from tests.support import TIMEOUT, in_namespace, needs_heap, run_script

EXCHANGE = """
import torch, torch.multiprocessing as mp, torchshare

def double(tensor):
    return tensor.mul_(2) + 1

if __name__ == "__main__":
    for method in "fork", "spawn":
        with mp.get_context(method).Pool(1) as pool:
            tensor = torch.ones({size})
            assert pool.apply(double, (tensor,)).eq(3).all() and tensor.eq(2).all()
    print(torchshare._heap.family.why_no_heap())
"""


@pytest.mark.slow
@needs_heap
def test_a_small_dev_shm_is_no_obstacle():
    prefix = in_namespace("--mount", "mount -t tmpfs -o size=16m tmpfs /dev/shm")
    assert run_script(EXCHANGE.format(size=16 << 20), prefix=prefix).stdout == "None\n"


@pytest.mark.slow
@needs_heap
def test_the_memory_check_can_be_turned_off_for_a_process_and_its_children():
    source = """
        import multiprocessing, pytest, torch, torchshare

        def share():
            torch.ones(16 << 20).share_memory_()

        if __name__ == "__main__":
            with pytest.raises(torchshare.TorchShareError, match="cgroup has left.*TORCHSHARE_CHECK_MEMORY"):
                share()
            torchshare.configure(check_memory=False, max_idle_bytes=0)
            share()
            for method in "fork", "spawn":
                with multiprocessing.get_context(method).Pool(1) as pool:
                    pool.apply(share)
    """
    full = (
        "grep -q ^0:: /proc/self/cgroup && mount -t tmpfs tmpfs /sys/fs/cgroup && "
        "echo 1000000 > /sys/fs/cgroup/memory.max && echo 0 > /sys/fs/cgroup/memory.swap.max"
    )
    run_script(source, prefix=in_namespace("--mount", full))


@pytest.mark.slow
@needs_heap
def test_without_proc_torchs_transport_serves():
    prefix = in_namespace("--mount", "mount -t tmpfs tmpfs /proc")
    assert run_script(EXCHANGE.format(size=100), prefix=prefix).stdout == "/proc is not mounted\n"


@pytest.mark.slow
@needs_heap
def test_a_process_that_is_not_dumpable():
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("root may look into any process")
    source = """
        import ctypes, os, subprocess, sys, torch, torch.multiprocessing as mp, torchshare

        STRANGER = '''
        import os, sys, multiprocessing.connection
        try:
            sys.exit(os.readlink(f"/proc/{os.getppid()}/fd/0"))
        except PermissionError:
            multiprocessing.connection.Connection(int(sys.argv[1])).recv().add_(1)
        '''

        if __name__ == "__main__":
            assert ctypes.CDLL(None).prctl(4, 0, 0, 0, 0) == 0  # PR_SET_DUMPABLE
            tensor = torch.zeros(3).share_memory_()
            for method in "fork", "spawn":
                child = mp.get_context(method).Process(target=torch.Tensor.add_, args=(tensor, 1))
                child.start(), child.join()
            ours, theirs = mp.Pipe()
            ours.send(tensor)
            end = theirs.fileno()
            subprocess.run([sys.executable, "-c", STRANGER, str(end)], pass_fds=[end], check=True)
            assert tensor.tolist() == [3, 3, 3]
    """
    run_script(source, prefix=["setpriv", "--bounding-set=-sys_ptrace"] * (os.geteuid() == 0))


class Node:
    def __init__(self, inner):
        self.inner = inner


def in_module(inner):
    module = torch.nn.Module()
    module.inner = inner
    return module


def nest(wrap, depth):
    payload = torch.ones(1)
    for _ in range(depth):
        payload = wrap(payload)
    return payload


def stock_pickle_takes(payload):
    try:
        return bool(pickle.dumps(payload))
    except RecursionError:
        return False


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"inner": x}, Node, in_module])
def test_a_payload_as_deep_as_stock_pickle_takes(wrap):
    depth = 0
    for step in (1 << power for power in range(14, -1, -1)):
        depth += step * stock_pickle_takes(nest(wrap, depth + step))
    queue, (reader, writer) = multiprocessing.Queue(), multiprocessing.Pipe(False)
    queue.put(nest(wrap, depth))
    arrived = queue.get(timeout=TIMEOUT)
    for _ in range(depth):
        arrived = arrived[0] if type(arrived) is list else getattr(arrived, "inner", None) or arrived["inner"]
    assert arrived.is_shared() and depth > 50
    with pytest.raises(RecursionError):
        writer.send(nest(wrap, 4 * depth))
    assert not reader.poll()


def test_cycles_and_shared_branches():
    tensor = torch.ones(1)
    node = Node([tensor])
    node.inner += [node, node.inner, {"node": node}]
    tensor.owner, branches = node, [node]
    for _ in range(100):
        branches = [branches, branches]  # 2**100 paths
    queue = multiprocessing.Queue()
    queue.put((node, branches))
    back, _ = queue.get(timeout=TIMEOUT)
    assert (
        back.inner[0].owner is back.inner[1] is back.inner[3]["node"] is back and back.inner[2] is back.inner
    )


LIMITED = """
import os, resource, psutil, torch, torch.multiprocessing as mp, torchshare
from resource import RLIMIT_AS, RLIMIT_FSIZE, RLIMIT_NOFILE

torch.set_num_threads(1)

def limit(kind, value):
    resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))

def close_the_heap():
    for number in os.listdir("/proc/self/fd"):
        if "torchshare" in os.path.realpath(f"/proc/self/fd/{{number}}"):
            os.dup2(own_file.fileno(), int(number))

own_file = open("own", "w+b")
queue, (reader, writer) = mp.Queue(), mp.Pipe(False)
held, large = torch.arange(100).share_memory_(), torch.ones(25 << 20)
queue.put(held), queue.get()
address = large.data_ptr()
{obstacle}
for send in writer.send, queue.put, torch.Tensor.share_memory_:
    try:
        send(large)
    except torchshare.TorchShareError as error:
        print(error)
assert large.data_ptr() == address and large.min() == large.max() == 1 and held.tolist() == [*range(100)]
writer.send(torch.ones(3)), queue.put(torch.ones(4))
assert (reader.recv().sum(), queue.get().sum()) == (3, 4) and os.path.getsize("own") == 0
"""
OBSTACLES = {
    "ulimit -v": "limit(RLIMIT_AS, psutil.Process().memory_info().vms + (50 << 20))",
    "ulimit -f": "limit(RLIMIT_FSIZE, 50 << 20)",
    "max_bytes=": "torchshare.configure(max_bytes='50MiB')",
    "Leave that descriptor open": "close_the_heap()",
}


@pytest.mark.slow
@needs_heap
@pytest.mark.parametrize("remedy", OBSTACLES)
def test_a_limit_is_named_with_the_size_and_the_remedy(remedy):
    result = run_script(LIMITED.format(obstacle=OBSTACLES[remedy]))
    lines = result.stdout.splitlines()
    assert len(lines) == 3 and all("100.0 MiB" in line and remedy in line for line in lines), lines
    assert result.stderr == ""


@pytest.mark.slow
@needs_heap
def test_sending_needs_no_descriptor_but_a_strangers_heap_does():
    result = run_script("""
        import multiprocessing, pickle, resource, subprocess, sys, torch, torchshare._system.handover

        SEND = "import sys, torch, torchshare, multiprocessing.reduction as r\\n" \\
            "print(r.ForkingPickler.dumps(torch.ones(2)).hex(), flush=True); input()"
        stranger = subprocess.Popen([sys.executable, "-c", SEND], stdin=-1, stdout=-1, text=True)
        message, (reader, writer) = bytes.fromhex(stranger.stdout.readline()), multiprocessing.Pipe(False)
        usual = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, usual[1]))
        writer.send(torch.ones(1 << 24))
        assert reader.recv().sum() == 1 << 24
        try:
            pickle.loads(message)
        except torchshare.TorchShareError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
        assert pickle.loads(message).tolist() == [1, 1]
        stranger.communicate("\\n")
    """)
    assert "ulimit -n" in result.stdout


@pytest.mark.slow
@needs_heap
def test_a_million_live_tensors():
    run_script("""
        import gc, multiprocessing, torch, torchshare

        gc.disable()
        tensors = [torch.scalar_tensor(n).share_memory_() for n in range(1_000_000)]
        assert torchshare.stats().blocks == 1_000_000
        child = multiprocessing.get_context("fork").Process(target=tensors[-1].neg_)
        child.start(), child.join()
        assert [t.item() for t in tensors] == [*range(999_999), -999_999]
        del tensors
        assert torchshare.stats().blocks == 0
    """)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "parent"])
def test_a_process_that_has_closed_the_heap_still_receives_tensors(victim):
    source = """
        import multiprocessing, os, sys, torch, torchshare

        def close_the_heap():
            for entry in list(os.scandir("/proc/self/fd")):
                if "memfd:torchshare" in os.path.realpath(entry):
                    os.close(int(entry.name))

        in_worker = sys.argv[1] == "worker"
        with multiprocessing.get_context("fork").Pool(1, close_the_heap if in_worker else None) as pool:
            task = (len, torch.ones(3)) if in_worker else (torch.ones, 3)
            if not in_worker:
                close_the_heap()
            result = pool.apply_async(task[0], task[1:]).get(60)
            assert result == 3 if in_worker else result.tolist() == [1] * 3
    """
    run_script(source, victim)
