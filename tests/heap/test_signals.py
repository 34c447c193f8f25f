"""Signals, forks, the garbage collector, exits and `kill -9` corrupt nothing and print nothing."""

import contextlib
import os

import psutil
import pytest

from tests.support import TIMEOUT, eventually, in_namespace, needs_heap, run_script


@pytest.mark.slow
@needs_heap
def test_real_signals_during_large_copies():
    result = run_script("""
        import multiprocessing, random, signal, torch, torchshare

        torch.set_num_threads(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        interrupts = 0
        while interrupts < 200:
            (reader, writer), tensor = multiprocessing.Pipe(False), torch.full((1 << 20,), interrupts)
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
                while True:
                    writer.send(tensor)
                    assert reader.recv().data_ptr() == tensor.data_ptr()
            except KeyboardInterrupt:
                assert tensor.min() == tensor.max() == interrupts
                interrupts += 1
        del reader, writer, tensor
        assert torchshare.stats().blocks == 0
    """)
    assert result.stderr == ""


@pytest.mark.slow
def test_threads_send_one_storage_while_another_forks_and_the_collector_frees():
    result = run_script("""
        import gc, multiprocessing, os, sys, threading, torch, torchshare

        torch.set_num_threads(1)
        fork, stop, together = multiprocessing.get_context("fork"), threading.Event(), threading.Barrier(3)
        tensors = [torch.zeros(3, 1 << 15) for _ in range(150)]

        def send(row):
            reader, writer = fork.Pipe(False)
            for tensor in tensors:
                together.wait()
                writer.send([tensor, torch.ones(9)])
                cycle = reader.recv()
                cycle.append(cycle)
                cycle[0][row] = row + 1

        def child():
            reader, writer = fork.Pipe(False)
            writer.send(torch.arange(4))
            assert reader.recv().tolist() == [0, 1, 2, 3]

        def keep_forking():
            while not stop.is_set() or len(codes) < 5:
                process = fork.Process(target=child)
                process.start(), process.join(30)
                codes.append(process.exitcode)

        child()
        gc.freeze(), gc.set_threshold(10, 1, 1), sys.setswitchinterval(1e-5)
        codes, senders = [], [threading.Thread(target=send, args=(row,)) for row in range(3)]
        for thread in [*senders, threading.Thread(target=keep_forking)]:
            thread.start()
        for sender in senders:
            sender.join()
        stop.set(), thread.join()
        assert set(codes) == {0} and all(t.mean(1).tolist() == [1, 2, 3] for t in tensors)
    """)
    assert result.stderr == ""


@pytest.mark.slow
@needs_heap
@pytest.mark.parametrize("ending", ["pass", "sys.exit()", "torchshare.uninstall()"])
def test_an_exit_with_tensors_everywhere_is_silent(ending):
    result = run_script(f"""
        import atexit, multiprocessing, sys, threading, torch, torchshare

        class Late:
            def __del__(self, write=sys.stdout.write):
                write(str(self.tensor.tolist()))

        def traffic(reader, writer, started):
            while True:
                writer.send(tensor)
                reader.recv_bytes()  # torch itself aborts if a daemon thread is in one of its operations
                torchshare.trim()
                started.set()

        tensor, started = torch.ones(1 << 20).share_memory_(), threading.Event()
        threading.Thread(target=traffic, args=(*multiprocessing.Pipe(False), started), daemon=True).start()
        started.wait()
        late = sys.modules["torch"].late = Late()
        late.me, late.tensor, late.array = late, torch.ones(1).share_memory_(), tensor.numpy()
        queue = multiprocessing.Queue()
        queue.put(torch.nn.Linear(2, 2))
        atexit.register(lambda: print(torch.ones(2).share_memory_().tolist()))
        {ending}
    """)
    assert result.stdout.startswith("[1.0, 1.0]\n") and result.stderr == ""


FAMILY = """
import os, signal, torch, torch.multiprocessing as mp, torchshare

def work(queue):
    queue.put(torch.ones(1 << 24))
    signal.pause()

queue = mp.get_context("fork").Queue()
children = [mp.get_context("fork").Process(target=work, args=(queue,)) for _ in range(3)]
for child in children:
    child.start()
held = queue.get()
print(torchshare._heap.family.home().id, os.getsid(0), flush=True)
os.killpg(0, signal.SIGKILL)
"""


def traces(heap, session):
    """The processes that are left of a family, and those that keep its memory alive."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            links = [os.readlink(entry.path) for entry in os.scandir(f"/proc/{process.pid}/fd")]
            alive = os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE
            if alive or any(f"{heap:016x}" in link for link in links):
                yield process


@pytest.mark.slow
@needs_heap
def test_a_family_that_is_killed_leaves_nothing(tmp_path):
    (tmp_path / "shm").mkdir(), (tmp_path / "tmp").mkdir()
    prefix = in_namespace("--mount", f"mount --bind {tmp_path}/shm /dev/shm")
    result = run_script(
        FAMILY, prefix=prefix, env={"TMPDIR": f"{tmp_path}/tmp"}, check=False, timeout=TIMEOUT
    )
    assert result.returncode == -9, result.stderr
    eventually(lambda: not any(traces(*map(int, result.stdout.split()))))
    assert [*tmp_path.glob("*/*")] == []


@pytest.mark.slow
@needs_heap
def test_there_is_no_socket_thread_or_helper_process():
    run_script("""
        import multiprocessing, psutil, threading, torch, torchshare

        reader, writer = multiprocessing.Pipe(False)
        writer.send(torch.ones(1)), reader.recv()
        me = psutil.Process()
        assert me.net_connections("all") == me.children() == [] and threading.active_count() == 1
    """)


@pytest.mark.slow
@needs_heap
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_cannot_reach_the_memory():
    result = run_script("""
        import os, pickle, subprocess, sys, torch, torchshare, torchshare._system.handover

        SEND = "import ctypes, sys, torch, torchshare, multiprocessing.reduction as r\\n" \\
            "ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # not dumpable, so it offers its heap on a socket\\n" \\
            "print(r.ForkingPickler.dumps(torch.ones(2)).hex(), flush=True); input()"
        owner = subprocess.Popen([sys.executable, "-c", SEND], stdin=-1, stdout=-1, text=True)
        message = bytes.fromhex(owner.stdout.readline())
        torchshare._system.sockets._user_of = lambda peer: os.geteuid()  # Only the owner's check counts.
        os.setuid(65534)
        try:
            pickle.loads(message)
        except torchshare.MessageExpired as error:
            print(error)
        owner.communicate("\\n")
    """)
    assert "another user" in result.stdout
