"""Real processes beside a model of who holds what. No live block ever changes, and no dead one stays."""

import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import select
import signal

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import torchshare
from tests.support import TIMEOUT, eventually, needs_heap, settled


def content(name, size):
    return torch.arange(size) + (name << 32)


class Actor:
    """Lives in its own process, and does as it is told."""

    def __init__(self):
        self.tensors, self.readers, self.writers = {}, {}, {}

    def serve(self, orders):
        self.orders = orders
        try:
            orders.send(os.getpid())
            while True:
                name, *arguments = orders.recv()
                orders.send(getattr(self, name)(*arguments))
        finally:
            os._exit(0)

    def allocate(self, name, size):
        self.tensors[name] = content(name, size).share_memory_()

    def drop(self, name):
        del self.tensors[name]

    def open(self, channel):
        self.readers[channel], self.writers[channel] = multiprocessing.Pipe(False)

    def close(self, channel):
        self.readers.pop(channel).close()

    def send(self, channel, name):
        with contextlib.suppress(BrokenPipeError):
            self.writers[channel].send((name, self.tensors[name]))

    def receive(self, channel):
        name, self.tensors[name] = self.readers[channel].recv()
        return name

    def fork(self, orders):
        if os.fork() == 0:
            self.orders.close()
            self.serve(orders)
        orders.close()

    def trim(self):
        torchshare.trim()

    def intact(self):
        return {
            name for name, tensor in self.tensors.items() if torch.equal(tensor, content(name, len(tensor)))
        }


@dataclasses.dataclass(eq=False)
class Member:
    """What the model knows of an actor."""

    orders: object
    holds: set
    reads: set
    writes: set

    def __post_init__(self):
        self.pidfd = os.pidfd_open(self.answer())

    def answer(self):
        assert self.orders.poll(TIMEOUT), "an actor hangs"
        return self.orders.recv()

    def do(self, *order):
        self.orders.send(order)
        return self.answer()

    def end(self, kill):
        if kill:
            signal.pidfd_send_signal(self.pidfd, signal.SIGKILL)
        self.orders.close()
        assert select.select([self.pidfd], [], [], TIMEOUT)[0]
        os.close(self.pidfd)


def pick(data, choices):
    return data.draw(st.sampled_from(choices))


class Family(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.before, self.names = settled(), itertools.count(1)
        self.unread = {}
        ours, theirs = multiprocessing.Pipe()
        if (root := os.fork()) == 0:
            ours.close()
            Actor().serve(theirs)
        theirs.close()
        self.root, self.members = root, [Member(ours, set(), set(), set())]
        self.open_channel(0)

    def teardown(self):
        while self.members:
            self.members.pop().end(kill=True)
        os.waitpid(self.root, 0)
        self.no_dead_block_stays()

    def member(self, number):
        return self.members[number % len(self.members)]

    def sends(self):
        return [(m, c, n) for m in self.members for c in sorted(m.writes) for n in sorted(m.holds)]

    def receives(self):
        return [(m, c) for m in self.members for c in sorted(m.reads) if self.unread[c]]

    @rule(number=st.integers(0, 5), size=st.sampled_from([1, 8, 1000, 1000, 9000, 40_000]))
    def allocate(self, number, size):
        self.member(number).do("allocate", name := next(self.names), size)
        self.member(number).holds.add(name)

    @precondition(lambda self: any(member.holds for member in self.members))
    @rule(data=st.data())
    def drop(self, data):
        member, name = pick(data, [(m, name) for m in self.members for name in sorted(m.holds)])
        member.do("drop", name)
        member.holds.remove(name)

    @precondition(lambda self: len(self.unread) < 4)
    @rule(number=st.integers(0, 5))
    def open_channel(self, number):
        member, channel = self.member(number), next(self.names)
        member.do("open", channel)
        member.reads.add(channel), member.writes.add(channel)
        self.unread[channel] = []

    @precondition(lambda self: any(member.reads for member in self.members))
    @rule(data=st.data())
    def close_channel(self, data):
        member, channel = pick(data, [(m, channel) for m in self.members for channel in sorted(m.reads)])
        member.do("close", channel)
        member.reads.remove(channel)

    @precondition(sends)
    @rule(data=st.data(), then_drop=st.booleans())
    def send(self, data, then_drop):
        member, channel, name = pick(data, self.sends())
        member.do("send", channel, name)
        self.unread[channel].append(name)
        if then_drop:
            member.do("drop", name)
            member.holds.remove(name)

    @precondition(receives)
    @rule(data=st.data())
    def receive(self, data):
        member, channel = pick(data, self.receives())
        member.holds.add(name := self.unread[channel].pop(0))
        assert member.do("receive", channel) == name

    @precondition(lambda self: len(self.members) < 5)
    @rule(number=st.integers(0, 5))
    def fork(self, number):
        parent, (ours, theirs) = self.member(number), multiprocessing.Pipe()
        with theirs:
            parent.do("fork", theirs)
        self.members.append(Member(ours, set(parent.holds), set(parent.reads), set(parent.writes)))

    @precondition(lambda self: len(self.members) > 1)
    @rule(number=st.integers(0, 5), kill=st.booleans())
    def end(self, number, kill):
        self.members.pop(number % len(self.members)).end(kill)

    @rule(number=st.integers(0, 5))
    def trim(self, number):
        self.member(number).do("trim")

    @invariant()
    def no_live_block_changes(self):
        for member in self.members:
            assert member.do("intact") == member.holds

    # A rule, since stats() sweeps: between two of these the heap has to cope with the dead by itself.
    @rule()
    def no_dead_block_stays(self):
        readable = set().union(*(member.reads for member in self.members))
        tickets = [name for channel in readable for name in self.unread[channel]]
        live = set(tickets).union(*(member.holds for member in self.members))
        eventually(lambda: torchshare.stats().members <= self.before.members + len(self.members))
        now = torchshare.stats()
        assert (now.blocks - self.before.blocks, now.tickets - self.before.tickets) == (
            len(live),
            len(tickets),
        )


TestFamily = pytest.mark.slow(needs_heap(Family.TestCase))
TestFamily.settings = settings(max_examples=40, stateful_step_count=60)
