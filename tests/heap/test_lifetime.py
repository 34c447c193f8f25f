"""An unread message lives exactly as long as somebody can still read it."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from multiprocessing import reduction
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import DataLoader

import torchshare
from tests.support import ROOT, TIMEOUT, eventually, identity, needs_heap, run_script, settled

pytestmark = needs_heap
fork = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def extra():
    """How many more blocks and tickets there are than at the start. None may be left at the end."""
    before = settled()

    def count():
        now = settled()
        return now.blocks - before.blocks, now.tickets - before.tickets

    yield count
    assert count() == (0, 0)


def churn():
    """Overwrite whatever is wrongly free."""
    settled()
    return [torchshare.empty(1000).fill_(-1) for _ in range(8)]


def sample():
    return torch.arange(1000.0)


def run(context, target, *args):
    child = context.Process(target=target, args=args)
    child.start()
    child.join(TIMEOUT)
    return child.exitcode


def send_and_die(conn):
    conn.send(sample())
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_message_outlives_its_sender(method, extra):
    context = multiprocessing.get_context(method)
    reader, writer = context.Pipe(False)
    assert run(context, send_and_die, writer) == -signal.SIGKILL
    writer.close()
    assert extra() == (1, 1)
    churn()
    assert torch.equal(reader.recv(), sample())


@pytest.mark.parametrize("duplex", [False, True])
def test_closing_the_receiving_end_frees_its_messages(duplex, extra):
    reader, writer = fork.Pipe(duplex)
    writer.send(sample())
    assert extra() == (1, 1)
    reader.close()
    assert extra() == (0, 0)


def test_each_direction_of_a_duplex_pipe_has_its_own_reader(extra):
    near, far = fork.Pipe()
    near.send(sample())
    far.send(sample())
    near.close()
    assert extra() == (1, 1)
    churn()
    assert torch.equal(far.recv(), sample())


def read_on_request(control, reader=None):
    control.recv()
    control.send(torch.equal((reader or control.recv()).recv(), sample()))


@pytest.mark.slow
def test_an_end_among_start_up_arguments_keeps_its_messages(method):
    context = multiprocessing.get_context(method)
    (reader, writer), (control, theirs) = context.Pipe(False), context.Pipe()
    writer.send(sample())
    child = context.Process(target=read_on_request, args=(theirs, reader))
    child.start()
    reader.close()
    churn()
    control.send("go")
    assert control.recv()
    child.join(TIMEOUT)


def test_an_end_inside_an_unread_message_keeps_its_messages():
    control, theirs = fork.Pipe()
    child = fork.Process(target=read_on_request, args=(theirs,))
    child.start()
    reader, writer = fork.Pipe(False)
    writer.send(sample())
    pickled = ForkingPickler.dumps(reader)
    reader.close()
    churn()
    control.send("go")
    control.send_bytes(pickled)
    assert control.recv()
    child.join(TIMEOUT)


def test_a_duplicated_end_keeps_its_messages():
    reader, writer = fork.Pipe(False)
    writer.send(sample())
    with Connection(os.dup(reader.fileno())) as duplicate:
        reader.close()
        churn()
        assert torch.equal(duplicate.recv(), sample())


@pytest.mark.slow
def test_a_program_that_never_imported_torchshare_can_receive():
    reader, writer = fork.Pipe(False)
    writer.send(tensor := sample())
    source = (
        "import sys, multiprocessing.connection as c; input(); c.Connection(int(sys.argv[1])).recv().neg_()"
    )
    command = [sys.executable, "-c", source, str(reader.fileno())]
    with subprocess.Popen(command, pass_fds=[reader.fileno()], stdin=subprocess.PIPE, cwd=ROOT) as program:
        reader.close()
        assert settled().tickets > 0
        program.communicate(b"\n", timeout=TIMEOUT)
    assert program.returncode == 0 and torch.equal(tensor, -sample())


def test_a_reader_that_a_shell_left_in_the_background_keeps_its_messages(extra):
    reader, writer = fork.Pipe(False)
    writer.send(sample())
    command = ["bash", "-c", "sleep 600 >/dev/null & echo $!"]
    orphan = int(subprocess.run(command, pass_fds=[reader.fileno()], stdout=subprocess.PIPE).stdout)
    try:
        reader.close()
        assert extra() == (1, 1)
    finally:
        os.kill(orphan, signal.SIGKILL)
    eventually(lambda: extra() == (0, 0))


def test_an_end_that_is_passed_as_a_handle_keeps_its_messages():
    (reader, writer), (near, far) = fork.Pipe(False), fork.Pipe()
    writer.send(sample())
    # In a thread, since newer Pythons wait for the receiver's answer.
    threading.Thread(target=reduction.send_handle, args=(near, reader.fileno(), os.getpid())).start()
    assert far.poll(TIMEOUT)
    reader.close()
    churn()
    with Connection(reduction.recv_handle(far)) as again:
        assert torch.equal(again.recv(), sample())


@pytest.mark.slow
def test_the_heaps_of_families_that_have_ended_are_let_go_by_all_who_attached_them():
    run_script("""
        import multiprocessing, os

        fork = multiprocessing.get_context("fork")
        near, far = fork.Pipe()

        def heaps():
            torchshare.stats()
            return sum("torchshare" in os.path.realpath(entry) for entry in os.scandir("/proc/self/fd"))

        def stranger():
            import torch, torchshare
            far.send(torch.ones(3))
            far.recv()

        other = fork.Process(target=stranger)
        other.start()
        import torch, torchshare
        with fork.Pool(1) as pool:
            assert pool.apply(int, (near.recv()[0],)) == 1
            assert (heaps(), pool.apply(heaps)) == (2, 2)
            near.send(None)
            other.join()
            while (heaps(), pool.apply(heaps)) != (1, 1):  # the kernel may take a moment
                pass
    """)


def test_bytes_that_were_read_can_be_loaded_after_the_close():
    reader, writer = fork.Pipe(False)
    writer.send(sample())
    data = reader.recv_bytes()
    reader.close()
    churn()
    assert torch.equal(pickle.loads(data), sample())


READERS = []


def close_readers():
    READERS.pop().close()
    churn()


class ClosesItsChannel:
    def __reduce__(self):
        return close_readers, ()


@pytest.mark.parametrize("kind", ["Pipe", "SimpleQueue"])
def test_a_receive_in_progress_survives_the_close(kind):
    if kind == "Pipe":
        reader, writer = fork.Pipe(False)
        send, receive = writer.send, reader.recv
    else:
        reader = fork.SimpleQueue()
        send, receive = reader.put, reader.get
    READERS.append(reader)
    send([ClosesItsChannel(), sample()])
    assert torch.equal(receive()[1], sample())


def test_a_bare_pickle_waits_to_be_loaded_and_never_gives_other_data(extra):
    data = ForkingPickler.dumps(sample())
    assert extra() == (1, 1)
    churn()
    first = pickle.loads(data)
    assert torch.equal(first, sample()) and pickle.loads(data).data_ptr() == first.data_ptr()
    del first
    others = churn()
    with pytest.raises(torchshare.MessageExpired, match="loaded before"):
        pickle.loads(data)
    del others


class DiesOnArrival:
    def __reduce__(self):
        return os._exit, (3,)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_start_up_tickets_go_with_a_child_that_never_loads_them(method):
    assert run(multiprocessing.get_context(method), identity, [DiesOnArrival(), sample()]) == 3


@pytest.mark.slow
def test_start_up_tickets_outlive_the_parent():
    source = """
        import os, sys, time, torch, torch.multiprocessing as mp, torchshare

        def report(tensor):
            print(tensor.sum().item(), torchshare.stats().members, flush=True)

        if __name__ == "__main__":
            mp.get_context("spawn").Process(target=report, args=(torch.ones(1000),)).start()
            os._exit(0)
        else:
            while "script.py" in open(f"/proc/{os.getppid()}/cmdline").read().split("\\0")[1:2]:
                time.sleep(0.01)
            torchshare.trim()
    """
    # The pipe to cat ends only when the child has, which keeps the process group until then.
    assert run_script(source, prefix=["sh", "-c", '"$@" | cat', "sh"]).stdout == "1000.0 1\n"


def test_a_terminated_pool_gives_its_messages_back():
    pool = fork.Pool(1)
    pool.apply_async(signal.pause)
    for _ in range(5):
        pool.apply_async(identity, (sample(),))
    pool.terminate()
    pool.join()


def test_an_abandoned_epoch_gives_its_batches_back():
    batches = iter(DataLoader([sample()] * 50, num_workers=2, multiprocessing_context=fork))
    assert torch.equal(next(batches)[0], sample())


def test_what_a_killed_holder_had_comes_back(extra):
    tensor = sample().share_memory_()
    child = fork.Process(target=signal.pause)
    child.start()
    members = settled().members
    del tensor
    assert extra() == (1, 0)
    child.kill()
    child.join(TIMEOUT)
    assert settled().members == members - 1


def test_what_a_child_held_comes_back_when_it_is_joined():
    run_script("""
        import multiprocessing, os, torch, torchshare

        def resident():  # unlike stats(), this sweeps nothing
            entries = os.scandir("/proc/self/fd")
            return max(os.stat(e).st_blocks * 512 for e in entries if "memfd:" in os.path.realpath(e))

        torchshare.configure(max_idle_bytes=0)
        tensors = [torch.ones(1024).share_memory_() for _ in range(4096)]
        with multiprocessing.get_context("fork").Pool(2) as pool:
            del tensors
            assert resident() > 16 << 20
        pool.join()
        assert resident() < 1 << 20 or not torchshare._heap.family.home().can_punch()
    """)


@needs_heap
def test_a_storage_that_arrives_again_outlives_the_tensor_that_had_it():
    """Before torch 2.10 a tensor can own its storage's Python object, and frees it without the GIL."""
    result = run_script("""
        import pickle, queue, sys, threading, torch, torchshare
        from multiprocessing.reduction import ForkingPickler

        tensor = torch.ones(3, dtype=torch.uint8)
        storage = pickle.loads(ForkingPickler.dumps(tensor.untyped_storage()))
        del tensor
        assert storage.tolist() == [1] * 3

        def drop_all():
            while doomed.get() is not None:
                pass

        sys.setswitchinterval(1e-6)
        doomed = queue.SimpleQueue()
        threading.Thread(target=drop_all).start()
        try:
            for number in range(20_000):
                tensor = torch.tensor(number)
                data = bytes(ForkingPickler.dumps(tensor))
                doomed.put(tensor)
                del tensor
                assert pickle.loads(data).item() == number
        finally:
            doomed.put(None)
    """)
    assert result.stderr == ""
