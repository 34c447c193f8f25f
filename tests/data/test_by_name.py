"""per_host(build, name=...). Each peer is forked before any process has the name, so it inherits none."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import torchshare
from torchshare import TorchShareError, per_host
from torchshare._data import named, snapshot
from torchshare._system import sockets

from ..support import TIMEOUT, Peer, eventually, needs_heap, run_script, settled

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
_fork = multiprocessing.get_context("fork")


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def peers():
    with contextlib.ExitStack() as stack:
        yield lambda count: [stack.enter_context(Peer()) for _ in range(count)]


def _build():
    model = torch.nn.Linear(2, 2)
    model.register_forward_hook(lambda module, inputs, output: output * 0 + 7)
    return {
        "builder": os.getpid(),
        "calls": torch.zeros(1 << 16, dtype=torch.int64),
        "sparse": torch.eye(2).to_sparse(),
        "model": model,
        "words": torchshare.freeze({"a": 1}),
        "table": torchshare.freeze(np.arange(5))[2:],
    }


def _get(name, build=_build):
    """Returns who built the value, and how often it has been got, as its shared counter says."""
    value = per_host(build, name=name)
    assert value["model"](torch.ones(2)).tolist() == [7, 7] and value["sparse"].values().sum() == 2
    assert value["words"]["a"] == 1 and value["table"].tolist() == [2, 3, 4]
    value["calls"][0] += 1
    return value["builder"], int(value["calls"][0])


def _answer_of(peer):
    assert peer.conn.poll(TIMEOUT)
    result, error, _ = peer.conn.recv()
    return error or result


def _address_of(name):
    return sockets._address(named.address_of(name))


def _sockets_of(name):
    """The listening socket, and one more for each process that waits in its backlog."""
    with open("/proc/net/unix") as table:
        return table.read().count(named.address_of(name))


def test_the_name_lives_while_any_process_that_got_it_does(name, peers):
    first, second, third, late = peers(4)
    before = settled().used_bytes
    builder = first.process.pid
    assert [first.call(_get, name), second.call(_get, name)] == [(builder, 1), (builder, 2)]
    first.close()
    assert [third.call(_get, name), third.call(_get, name)] == [(builder, 3), (builder, 4)]
    second.close(), third.close()
    assert _sockets_of(name) == 0 and settled().used_bytes == before
    assert late.call(_get, name) == (late.process.pid, 1)


def _build_until_told(name, conn):
    def build():
        if (helper := os.fork()) == 0:  # such as a loader's worker, which must not keep the name
            signal.pause()
        conn.send(helper)
        return _build() if conn.recv() == "return" else 1 / 0

    return _get(name, build)


@pytest.mark.parametrize("ending", ["return", "raise", "die"])
def test_one_builds_while_the_others_wait_and_another_takes_over(name, peers, ending):
    first, *waiting = peers(4)
    ours, theirs = _fork.Pipe()
    first.conn.send((_build_until_told, (name, theirs)))
    assert ours.poll(TIMEOUT)
    helper = ours.recv()
    try:
        for peer in waiting:
            peer.conn.send((_get, (name,)))
        eventually(lambda: _sockets_of(name) == 4)
        first.process.kill() if ending == "die" else ours.send(ending)
        (builder,) = {_answer_of(peer)[0] for peer in waiting}
    finally:
        os.kill(helper, signal.SIGKILL)
    assert builder in [peer.process.pid for peer in ([first] if ending == "return" else waiting)]
    assert ending != "raise" or isinstance(_answer_of(first), ZeroDivisionError)


@needs_heap
def test_those_who_waited_get_the_value_of_a_builder_that_exits_at_once(name, peers):
    (waiting,), (ours, theirs) = peers(1), _fork.Pipe()

    def build():
        theirs.send("building")
        eventually(lambda: _sockets_of(name) == 2)
        return _build()

    builder = _fork.Process(target=per_host, args=(build,), kwargs={"name": name})
    builder.start()
    assert ours.poll(TIMEOUT) and waiting.call(_get, name) == (builder.pid, 1)
    builder.join(TIMEOUT)
    assert builder.exitcode == 0


def _from_threads(name):
    builds, barrier = [], threading.Barrier(4)

    def get(_):
        barrier.wait()
        return per_host(lambda: builds.append(1) or torch.ones(2), name=name)

    with ThreadPoolExecutor(4) as threads:
        values = list(threads.map(get, range(4)))
    return len(builds), len(set(map(id, values)))


def test_threads_get_one_object(name, peers):
    first, second = peers(2)
    assert [first.call(_from_threads, name), second.call(_from_threads, name)] == [(1, 1), (0, 1)]


def _fork_a_sleeper():
    if (child := os.fork()) == 0:
        signal.pause()
    return child


def test_a_forked_child_passes_it_on_after_its_parent_has_gone(name, peers):
    parent, late = peers(2)
    builder, _ = parent.call(_get, name)
    child = parent.call(_fork_a_sleeper)
    try:
        parent.process.kill()
        os.waitid(os.P_PID, builder, os.WEXITED | os.WNOWAIT)
        assert late.call(_get, name) == (builder, 2)
    finally:
        os.kill(child, signal.SIGKILL)


def _serve_once(name):
    requests, served = per_host(_service, name=name)
    features, reply = requests.get(timeout=TIMEOUT)
    version = served.get()
    reply.put((version["model"](features).detach(), version["words"]["a"], version["table"].tolist()))
    return served.version


def _version(number):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, number)
    return {
        "model": model,
        "words": torchshare.freeze({"a": number}),
        "table": torchshare.freeze(np.arange(3)),
    }


def _service():
    return torchshare.Queue(), torchshare.Latest(_version(0))


def _ask(name):
    reply = torchshare.Queue()
    per_host(_service, name=name)[0].put((torch.ones(1), reply))
    return reply


@needs_heap
def test_another_program_publishes_by_name_and_its_version_outlives_it(name, peers):
    server, front_end, late = peers(3)
    server.call(_get_only, name)
    run_script(f"""
        import sys, torchshare
        from tests.data.test_by_name import _version

        torchshare.per_host(sys.exit, name={name!r})[1].publish(_version(7))
    """)
    replies = [front_end.call(_ask, name) for _ in range(2)]
    assert server.call(_serve_once, name) == 1
    server.close()
    assert late.call(_serve_once, name) == 1
    assert [reply.get(timeout=TIMEOUT) for reply in replies] == [(7, 7, [0, 1, 2])] * 2


def _get_only(name):
    per_host(_service, name=name)


def _spoil(name):
    value = per_host(_build, name=name)
    value["model"].half()
    value.clear()
    value["guard"] = threading.Lock()


def test_a_newcomer_gets_the_value_as_it_was_built(name, peers):
    first, second = peers(2)
    first.call(_spoil, name)
    first.call(settled)
    assert second.call(_get, name) == (first.process.pid, 1)


def _stop_while_opening(name, pieces):
    load = snapshot.Parcel.load

    def load_some(parcel, piece):
        if parcel.pieces.index(piece) == pieces:
            os.kill(os.getpid(), signal.SIGSTOP)
        return load(parcel, piece)

    snapshot.Parcel.load = load_some
    _get(name)


@needs_heap
@pytest.mark.parametrize("pieces", [0, 3])
@pytest.mark.parametrize("sender_first", [False, True], ids=["the newcomer", "both"])
def test_a_process_that_is_killed_while_it_gets_the_value_leaves_nothing(name, peers, pieces, sender_first):
    first, second = peers(2)
    before = settled()
    first.call(_get, name)
    second.conn.send((_stop_while_opening, (name, pieces)))
    os.waitid(os.P_PID, second.process.pid, os.WSTOPPED | os.WNOWAIT)
    assert settled().tickets > before.tickets
    if sender_first:
        first.close()
    second.close()
    eventually(lambda: settled().tickets == before.tickets)
    first.close()
    assert settled().used_bytes == before.used_bytes


class Alarm(Exception):
    pass


def _interrupted_at(name, owner, attribute, error):
    """Calls per_host, and has a signal handler raise `error` just when it calls that attribute."""

    def handler(*_):
        raise error

    signal.signal(signal.SIGUSR1, handler)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(error) as caught:
        patch.setattr(f"{owner}.{attribute}", lambda *_, **__: signal.raise_signal(signal.SIGUSR1))
        per_host(_build, name=name)
    return caught.type


@pytest.mark.parametrize("error", [Alarm, ConnectionResetError, BlockingIOError, SystemExit])
def test_what_a_signal_handler_raises_reaches_the_caller(name, peers, error):
    first, second = peers(2)
    first.call(_get, name)
    for place in (
        ("torchshare._system.sockets", "connect"),
        ("torchshare._system.sockets", "wait_for"),
        ("torchshare._system.sockets", "receive_data"),
        ("torchshare._system.sockets", "send"),
        ("torchshare._data.snapshot.Parcel", "load"),
    ):
        assert second.call(_interrupted_at, name, *place, error) is error
    assert second.call(_interrupted_at, None, "torchshare._data.snapshot", "take", error) is error
    assert second.call(_get, name) == (first.process.pid, 2)


def _misuse(name):
    for build, text in [
        (lambda: per_host(dict, name=name), "would wait for itself"),
        (lambda: multiprocessing.Pipe(), "one process only"),
        (lambda: {"guard": threading.Lock()}, "guard"),
    ]:
        with pytest.raises((TorchShareError, TypeError), match=text):
            per_host(build, name=name)
    return per_host(lambda: None, name=name), per_host(dict, name=name)


def test_misuse_is_an_error_and_leaves_the_name_free(name, peers):
    assert peers(1)[0].call(_misuse, name) == (None, None)
    with pytest.raises(TypeError, match="string"):
        per_host(dict, name=3)
    with pytest.raises(ValueError, match="empty"):
        per_host(dict, name="")
    assert per_host is torchshare.distributed.per_host


_kept = []


def _take_address(address, user, listens):
    os.setuid(user)
    _kept.append(sock := socket.socket(socket.AF_UNIX))
    sock.bind(address)
    if listens:
        sock.listen()


def _ask_at(address):
    os.setuid(NOBODY)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(address)
        return socket.recv_fds(sock, 100, 1)[:2]


@needs_root
def test_another_user_can_neither_read_nor_plant_a_value(name, peers):
    ours, reader, squatter, neighbour = peers(4)
    ours.call(_get, name)
    assert reader.call(_ask_at, _address_of(name)) == (b"", [])
    neighbour.call(os.seteuid, NOBODY)
    assert neighbour.call(_get_own, name) == "its own"
    squatter.call(_take_address, _address_of(f"{name}2"), NOBODY, True)
    with pytest.raises(TorchShareError, match=f"another user .uid {NOBODY}"):
        ours.call(_get, f"{name}2")


def _get_own(name):
    sock, is_listener = named.meet(name)
    sockets.close(sock)
    return "its own" if is_listener else "ours"


def test_an_address_that_never_answers_is_an_error(name, peers, monkeypatch):
    (other,) = peers(1)
    other.call(_take_address, _address_of(name), os.getuid(), False)
    monkeypatch.setattr(named, "_PATIENCE_S", 0.05)
    with pytest.raises(TorchShareError, match="does not answer"):
        per_host(dict, name=name)


_PROGRAM = """
import dataclasses, multiprocessing, operator, subprocess, sys, torch, torchshare

name, step = sys.argv[1], int(sys.argv[2])


def build():
    assert step == 0

    @dataclasses.dataclass
    class Row:
        text: str

    Row.__qualname__ = "Row"  # as if this script alone had it at its top level
    globals()["Row"] = Row
    return torch.zeros(3), torchshare.freeze({"key": Row("shared")})


if __name__ == "__main__":
    marks, rows = torchshare.per_host(build, name=name)
    marks[step] = 1
    if step == 2:
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # whose script has no class of that name
            rows = {"key": pool.apply(operator.getitem, (rows, "key"))}
    print(marks.tolist(), rows["key"].text, flush=True)
    if step == 1:  # the builder exits before the third program asks
        sys.stdin.read()
        subprocess.run([sys.executable, __file__, name, "2"], check=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["heap", "torch"])
def test_programs_that_were_started_separately_have_one_copy(name, transport, tmp_path):
    (tmp_path / "program.py").write_text(_PROGRAM)
    starter = """
        import subprocess, sys

        def start(step, source):
            command = [sys.executable, *source, sys.argv[2], step]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            print(process.stdout.readline(), end="")
            return process

        first, second = start("0", ["-i", sys.argv[1]]), start("1", [sys.argv[1]])
        first.communicate()
        print(second.communicate()[0], end="")
    """
    result = run_script(starter, tmp_path / "program.py", name, env={"TORCHSHARE_TRANSPORT": transport})
    marks = [[1.0, 0.0, 0.0], [1.0, 1.0, 0.0], [1.0, 1.0, 1.0]]
    assert result.stdout.splitlines() == [f"{seen} shared" for seen in marks], result.stderr


@needs_heap
def test_in_a_group_a_rank_that_dies_leaves_nothing_pinned(monkeypatch):
    from torchshare._data import per_host as distributed

    def gather(failure):
        raise RuntimeError("Connection closed by peer")

    monkeypatch.setattr(distributed, "_neighbourhood", lambda: (0, [0, 1]))
    monkeypatch.setattr(distributed.dist, "send_object_list", lambda parcels, rank: pickle.dumps(parcels))
    monkeypatch.setattr(distributed, "_gather", gather)
    before = settled().used_bytes
    with pytest.raises(RuntimeError, match="closed by peer"):
        per_host(lambda: torch.ones(1000))
    assert settled().used_bytes == before


@needs_heap
@pytest.mark.parametrize("name", [None, uuid.uuid4().hex], ids=["in a group", "by name"])
def test_the_builder_keeps_no_private_copy_in_the_allocator(name):
    result = run_script(f"""
        import torch, torchshare
        from benchmarks.processes import proc_bytes

        torch.empty(7 << 20)  # Once this is freed, glibc takes smaller buffers from its own heap.
        before = proc_bytes("self/status", "RssAnon")
        model = torchshare.per_host(lambda: [torch.ones(1 << 20) for _ in range(25)], name={name!r})
        print(proc_bytes("self/status", "RssAnon") - before)
    """)
    assert int(result.stdout) < 20 << 20
