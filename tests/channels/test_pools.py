"""Pools and executors: a notebook's definitions reach their workers, and no failure ends a loop silently."""

import multiprocessing
import os
import signal
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support import TIMEOUT, eventually, identity, needs_heap, run_command, settled

fork = multiprocessing.get_context("fork")

NOTEBOOK = """
import dataclasses, enum, functools, multiprocessing, sys, torch, torchshare
from concurrent.futures import ProcessPoolExecutor

class Agent(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(float(gain)))

class Mood(enum.Enum):
    GLAD = 1

class Refused(Exception):
    pass

@dataclasses.dataclass
class Score:
    value: float
    mood: Mood

    class Part:
        pass

SEEN = []

@functools.cache
def load():
    return "model"

def note(item):
    SEEN.append(item), load()
    return SEEN, load.cache_info().hits

def give_back(function):
    return function

def score(agent):
    if agent.gain < 0:
        raise Refused
    agent.gain.data += 1
    return Score(agent.gain.item() * SCALE, Mood.GLAD)

multiprocessing.set_forkserver_preload(["torchshare"])
context = multiprocessing.get_context(sys.argv[1])
with context.Pool(1) as pool, ProcessPoolExecutor(1, context) as executor:
    for run in pool.map, pool.imap, executor.map:
        for SCALE in 1, 10:  # A later cell changes a global.
            agents = [Agent(1), Agent(2)]
            assert list(run(score, agents)) == [Score(2 * SCALE, Mood.GLAD), Score(3 * SCALE, Mood.GLAD)]
            assert agents[0].gain == 2
        assert list(run(lambda x: x + SCALE, [1])) == [11]
        try:
            list(run(score, [Agent(-1)]))
        except Refused:
            print("refused")

    assert pool.apply(give_back, (score,)) is executor.submit(give_back, score).result() is score
    assert pool.apply(lambda: Score.Part()).__class__ is Score.Part

    # A worker keeps what it has done to a global, until the notebook changes that.
    assert [pool.apply(note, (each,)) for each in "ab"] == [(["a"], 0), (["a", "b"], 1)]
    SEEN.append("new")
    assert pool.apply(note, ("c",)) == (["new", "c"], 2)

    def score(agent):  # A cell is edited, and run again.
        return "edited"

    assert pool.apply(score, (1,)) == executor.submit(score, 1).result() == "edited"
"""


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_notebooks_definitions_reach_the_workers(method):
    assert run_command([sys.executable, "-c", NOTEBOOK, method]).stdout.split() == ["refused"] * 3


class StopsWhenPickled:
    def __reduce__(self):
        raise StopIteration


def stop():
    raise StopIteration


class StopsWhenLoaded:
    def __reduce__(self):
        return stop, ()


def test_a_task_that_raises_stop_iteration_does_not_end_imap():
    with fork.Pool(1) as pool, pytest.raises(RuntimeError, match="StopIteration"):
        list(pool.imap(identity, [1, StopsWhenPickled(), 3]))


def test_a_batch_that_fails_to_load_raises_in_its_place():
    samples = [torch.ones(1), (torch.ones(1), StopsWhenLoaded()), torch.ones(3)]
    batches = iter(
        DataLoader(samples, None, collate_fn=identity, num_workers=1, multiprocessing_context=fork)
    )
    next(batches)
    with pytest.raises(RuntimeError, match="StopIteration"):
        next(batches)
    assert len(next(batches)) == 3


@needs_heap
def test_a_managers_reply_is_freed_if_its_client_dies_before_it_reads():
    def ask_and_die(cache):
        cache._connect()
        cache._tls.connection.send((cache._id, "pop", ("key",), {}))
        assert cache._tls.connection.poll(TIMEOUT)
        os.kill(os.getpid(), signal.SIGKILL)

    with fork.Manager() as manager:
        before, cache = settled(), manager.dict(key=torch.ones(1 << 20))
        client = fork.Process(target=ask_and_die, args=(cache,))
        client.start(), client.join(TIMEOUT)
        assert client.exitcode == -signal.SIGKILL
        eventually(lambda: settled().tickets == before.tickets)
