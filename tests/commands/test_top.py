"""`top` shows a job from outside, whatever state it is in, and changes nothing."""

import json
import multiprocessing
import os
import pty
import signal
import subprocess
import sys

import pytest
import torch

import torchshare
from tests.support import TIMEOUT, eventually, needs_heap, settled
from torchshare._commands import top
from torchshare._system.extension import native

pytestmark = needs_heap
FORK = multiprocessing.get_context("fork")


def report():
    used = settled().used_bytes
    return next(heap for heap in top.reports(os.getpid()) if heap["used_bytes"] == used)


def row_of(child):
    rows = [row for heap in top.reports(child.pid) for row in heap["processes"] if row["pid"] == child.pid]
    return rows[0] if rows else {}


@pytest.fixture
def start():
    children = []

    def start(job):
        children.append(FORK.Process(target=job, daemon=True))
        children[-1].start()
        return children[-1]

    yield start
    for child in children:
        child.kill(), child.join(TIMEOUT)


def test_it_shows_holders_waiters_and_unread_messages(start):
    empty, full, (_reader, writer) = torchshare.Queue(), torchshare.Queue(1), multiprocessing.Pipe(False)
    full.put(torch.ones(1 << 20, dtype=torch.uint8))
    writer.send(torch.ones(3 << 20, dtype=torch.uint8))
    consumer = start(lambda: (torchshare.empty(5 << 20, dtype=torch.uint8), empty.get()))
    producer = start(lambda: full.put(0))
    eventually(lambda: row_of(consumer).get("waits_for") and row_of(producer).get("waits_for"))
    for child in consumer, producer:
        os.kill(child.pid, signal.SIGSTOP)
    before = settled()
    channels = {(each["kind"], each["unread_bytes"] >> 20): each["id"] for each in report()["channels"]}
    assert ("pipe", 3) in channels and row_of(producer)[
        "waits_for"
    ] == f"room in queue {channels['queue', 1]}"
    assert row_of(consumer)["waits_for"].startswith("an item in queue")
    assert row_of(consumer)["held_bytes"] - row_of(producer)["held_bytes"] == 5 << 20
    after = settled()
    assert after.members == before.members and after.resident_bytes <= before.resident_bytes


def test_it_shows_who_waits_on_a_standard_queue(start):
    queue = multiprocessing.Queue()
    consumer = start(queue.get)
    eventually(lambda: row_of(consumer).get("waits_for"))
    channels = {f"a message in channel {each['id']}" for each in report()["channels"]}
    assert row_of(consumer)["waits_for"] in channels


def test_it_names_a_stopped_process_that_has_the_lock(start):
    def allocate_for_ever():
        heap = native.create()  # A heap of its own, so that this process does not wait for its lock.
        while True:
            heap.allocate(64, 0)

    child = start(allocate_for_ever)

    def is_caught():
        os.kill(child.pid, signal.SIGCONT)
        top.reports(child.pid)  # It runs meanwhile.
        os.kill(child.pid, signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        heaps = top.reports(child.pid)
        return len(heaps) > 1 and child.pid in [heap["lock_holder"] for heap in heaps]

    eventually(is_caught)


def test_a_command_line_stays_text(monkeypatch, capsys):
    monkeypatch.setattr(top, "_words", lambda pid: ["train", "\x1b[2J\n\x9b\u202e", "é"])
    assert top.run(os.getpid(), False) == 0
    assert "train \\x1b[2J\\n\\x9b\\u202e é" in capsys.readouterr().out
    top.run(os.getpid(), True)
    assert "\x1b[2J\n" in json.loads(capsys.readouterr().out)[0]["processes"][0]["command"]


def test_it_says_when_there_is_no_heap(capsys):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert top.run(other.pid, False) == 1 and "has no torchshare heap" in capsys.readouterr().out
    assert top.run(other.pid, True) == 1
    assert capsys.readouterr() == ("[]\n", f"There is no process {other.pid}.\n")


@pytest.mark.slow
def test_on_a_terminal_it_refreshes_until_ctrl_c():
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "torchshare", "top", str(os.getpid())]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        while shown.count(b"\x1b[2JHeap: ") < 2:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT) == 0
    os.close(screen)
