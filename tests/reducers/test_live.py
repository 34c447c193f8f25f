"""Progress bars, standard streams, thread-local data and `Local`."""

import collections
import copy
import io
import multiprocessing
import os
import sqlite3
import sys
import threading

import pytest
from torch import nn
from tqdm import auto, tqdm

import torchshare
from tests.reducers.channels import CHANNELS
from tests.support import TIMEOUT, Peer, run_script


def holding(**attributes):
    model = nn.Linear(1, 1)
    vars(model).update(attributes)
    return model


class LabelledBar(tqdm):
    def __init__(self, label, **options):
        super().__init__(**options)
        self.label = label


def advance(model):
    model.bar.update(2)
    model.bar.set_postfix(loss=1)
    model.bar.close()
    return type(model.bar), model.bar.n, model.bar.total, model.bar.desc


@pytest.mark.parametrize("make", [tqdm, auto.tqdm, lambda **options: LabelledBar("x", **options)])
@pytest.mark.parametrize("route", ["send", "deepcopy"])
def test_a_bar_arrives_quiet_and_at_the_same_count(peer, capfd, make, route):
    screen = io.StringIO()
    with make(total=10, desc="work", file=screen) as bar:
        bar.update(3)
        drawn, model = screen.getvalue(), holding(bar=bar)
        twin = peer.echo(model) if route == "send" else copy.deepcopy(model)
        assert advance(twin) == (type(bar), 5, 10, "work")
        assert getattr(twin.bar, "label", "x") == "x"
        assert (bar.n, screen.getvalue(), capfd.readouterr()) == (3, drawn, ("", ""))


def test_bars_that_iterate_or_are_off(peer):
    with tqdm(range(3), file=io.StringIO()) as iterating:
        assert list(peer.echo(iterating)) == [0, 1, 2]
    assert peer.echo(iterating).disable and peer.echo(tqdm(disable=True)).disable


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["tqdm, torchshare", "torchshare, tqdm"])
def test_either_may_be_imported_first(imports):
    run_script(f"import copy, {imports}\nassert copy.deepcopy(tqdm.tqdm(initial=4)).n == 4")


@pytest.mark.slow
def test_the_standard_streams_are_the_receivers_own():
    result = run_script("""
        import multiprocessing, sys, torchshare

        def write(streams):
            assert streams == (sys.stdout, sys.stderr)
            print("out", file=streams[0]), print("err", file=streams[1])

        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            child = context.Process(target=write, args=((sys.stdout, sys.stderr),))
            child.start(), child.join()
    """)
    assert (result.stdout, result.stderr) == ("out\n", "err\n")


def test_a_string_buffer_is_copied_even_while_it_stands_in_for_stdout(peer, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.StringIO("text"))
    assert peer.echo(sys.stdout).getvalue() == "text"


class Counted(threading.local):
    def __init__(self, start):
        self.count = start


def thread_values(model):
    return vars(model.plain), model.counted.count


@pytest.mark.parametrize("channel", CHANNELS)
def test_thread_local_data_has_the_sending_threads_values(channel):
    model = holding(plain=threading.local(), counted=Counted(5))
    model.plain.step, model.counted.count = 7, 6
    assert CHANNELS[channel](thread_values, model) == ({"step": 7}, 6)


def test_thread_local_data_that_the_sending_thread_cannot_see_is_named():
    queue, hidden = multiprocessing.Queue(), collections.deque([threading.local()])
    queue.put(hidden)
    with pytest.raises(torchshare.TorchShareError, match=r"content of a threading\.local"):
        queue.get(timeout=TIMEOUT)


def test_other_threads_of_the_receiver_start_afresh(peer):
    local, seen = Counted(5), []
    local.count = 6
    back = peer.echo(local)
    thread = threading.Thread(target=lambda: seen.append(back.count))
    thread.start(), thread.join(TIMEOUT)
    assert (back.count, seen) == (6, [5])


def resource_of(model):
    return os.getpid(), model.resource.get()


@pytest.mark.parametrize("channel", CHANNELS)
def test_a_local_is_built_in_the_receiver(channel):
    model = holding(resource=torchshare.Local(lambda: os.getpid()))
    assert model.resource.get() == os.getpid()
    pid, built_in = CHANNELS[channel](resource_of, model)
    assert pid == built_in != os.getpid()


def insert(model):
    model.database.get().execute("create table if not exists t (x)").execute("insert into t values (1)")
    return model.database.get().execute("select count(*) from t").fetchone()[0]


def test_a_local_is_built_once_however_often_it_arrives():
    model = holding(database=torchshare.Local(lambda: sqlite3.connect(":memory:")))
    with Peer() as peer:
        assert [peer.call(insert, model) for _ in range(3)] == [1, 2, 3]
    assert insert(model) == 1 and insert(copy.deepcopy(model)) == 2


def test_a_forked_child_builds_its_own_and_leaves_the_parents_alone(tmp_path):
    log = torchshare.Local(lambda: (tmp_path / "log").open("a"))
    log.get().write("parent\n")  # still in its buffer at the fork
    child = multiprocessing.get_context("fork").Process(
        target=lambda: print("child", file=log.get(), flush=True)
    )
    child.start(), child.join(TIMEOUT)
    log.get().close()
    assert (tmp_path / "log").read_text() == "child\nparent\n"


def test_a_factory_that_raises_is_tried_again():
    answers = [1, 0]
    failing = torchshare.Local(lambda: 1 / answers.pop())
    with pytest.raises(ZeroDivisionError):
        failing.get()
    assert (failing.get(), failing.get()) == (1, 1)


def test_a_local_needs_a_factory_that_can_go(peer):
    lock = threading.Lock()
    with pytest.raises(torchshare.TorchShareError, match="takes a function"):
        torchshare.Local(lock)
    with pytest.raises(TypeError, match=r"model\.guard"):
        peer.echo(holding(guard=torchshare.Local(lambda: lock)))


def test_a_bars_iterable_arrives_or_raises_when_it_is_used(peer):
    assert peer.call(list, tqdm(collections.deque("ab"), file=io.StringIO())) == ["a", "b"]
    bar = tqdm((letter for letter in "ab"), file=io.StringIO(), initial=1)
    assert peer.call(getattr, bar, "n") == 1
    with pytest.raises(torchshare.TorchShareError, match="its generator could not be pickled"):
        peer.call(list, bar)
