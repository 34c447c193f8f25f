"""`check` and a failed send say where the trouble is, and what to do."""

import collections
import dataclasses
import multiprocessing
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchshare
from tests.reducers.channels import CHANNELS
from tests.support import TIMEOUT, identity, settled

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(slots=True)
class Slots:
    inner: object


class Picky:
    def __reduce__(self):
        raise KeyError("no way")


def model_with(**attributes):
    model = nn.Sequential(nn.Module())
    model[0].expert = nn.Linear(1, 1)
    vars(model[0].expert).update(attributes)
    return model


LOCK = threading.Lock()
PATHS = {
    "model[0].expert.guards['main']": lambda: model_with(guards={"main": LOCK}),
    "model[0].expert.pair.second[1]": lambda: model_with(pair=Pair(1, [0, LOCK])),
    "model[0].expert.slots.inner": lambda: model_with(slots=Slots(LOCK)),
    "model['a b'][0].expert.lock": lambda: nn.ModuleDict({"a b": model_with(lock=LOCK)}),
    "message[1]['key']": lambda: (torch.ones(1), {"key": LOCK}),
}


@pytest.mark.parametrize("path", PATHS)
def test_check_and_send_give_the_path_and_the_remedy(peer, path):
    obj, before = PATHS[path](), settled()
    report = torchshare.check(obj)
    assert not report.ok and settled().blocks == before.blocks
    with pytest.raises(TypeError) as caught:
        peer.echo(obj)
    for text in str(report), str(caught.value):
        assert path.removeprefix("message") in text and "lock" in text and "torchshare.Local" in text


def test_check_names_everything_at_once(tmp_path):
    with (tmp_path / "log").open("w") as log:
        model = model_with(log=log, scale=lambda x: x, steps=(n for n in ()), picky=Picky())
        weight = model[0].expert.weight
        model.last, weight.guard = weight * 2, threading.Lock()
        weight.register_hook(lambda gradient: log.write("x"))
        lines = str(torchshare.check(model)).splitlines()
    verdicts = {line.split()[0]: "would be dropped" in line for line in lines}
    failing = [f"model[0].expert.{name}" for name in ("log", "scale", "steps", "picky")]
    assert {path for path, dropped in verdicts.items() if not dropped} == {*failing, "model.last"}
    assert sum(verdicts.values()) == 2 and verdicts["model[0].expert.weight.guard"]
    assert not weight.is_shared()


def test_check_has_no_effect_on_a_sound_object():
    ends = multiprocessing.Pipe()
    model = model_with(matrix=torch.eye(2).to_sparse_csr(), end=ends[0], local=torchshare.Local(list))
    model.me = [model]
    before = settled()
    report = torchshare.check(model)
    assert report.ok and "ok" in str(report) and settled() == before
    assert not model[0].expert.weight.is_shared()


def test_check_finds_what_is_too_deep():
    deep = []
    for _ in range(100_000):
        deep = [deep]
    assert "RecursionError" in str(torchshare.check(deep))


class Misnamed:
    def __reduce__(self):
        return "no_such_name"


@pytest.mark.parametrize("channel", ["SimpleQueue", "Pipe", "arguments", "Pool", "executor", "manager"])
@pytest.mark.parametrize(
    ("thing", "kind"), [(LOCK, TypeError), (Picky(), KeyError), (lambda: 0, pickle.PicklingError)]
)
def test_a_failed_send_keeps_its_type(channel, thing, kind):
    if channel == "arguments" and kind is pickle.PicklingError:
        thing = Misnamed()  # A new process would get the lambda by value.
    with pytest.raises(kind, match=r"model\[0\]\.expert\.thing"):
        CHANNELS[channel](identity, model_with(thing=thing))


class Opaque:
    def __init__(self, content):
        self.content = content

    def __getstate__(self):
        raise ValueError("it keeps its guard to itself")


@pytest.mark.parametrize(
    "make",
    [
        lambda: model_with(guard=LOCK),
        lambda: {"guard": LOCK, "batch": torch.ones(2)},
        lambda: Opaque([torch.ones(2)]),
        lambda: {"guard": LOCK, "batch": Opaque({torch.ones(2)})},
        lambda: {"guard": (each for each in [torch.ones(2)])},
    ],
)
@pytest.mark.parametrize("kind", [multiprocessing.Queue, multiprocessing.JoinableQueue])
def test_an_item_with_a_tensor_that_cannot_be_pickled_fails_in_get(make, kind):
    queue = kind(2)
    queue.put(make())
    queue.put("next")
    with pytest.raises(torchshare.TorchShareError, match=r"could not pickle it.*guard"):
        queue.get(timeout=TIMEOUT)
    assert queue.get(timeout=TIMEOUT) == "next" and queue.qsize() == 0


def test_for_any_other_item_a_queue_prints_the_path_and_goes_on(capfd):
    queue = multiprocessing.Queue()
    queue.put({"guard": LOCK, "kind": torch.Tensor, "function": model_with})
    queue.put("next")
    assert queue.get(timeout=TIMEOUT) == "next"
    assert "message['guard']" in capfd.readouterr().err


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loader_raises_at_the_batch_that_cannot_be_pickled(persistent):
    samples = [0, {"guard": LOCK}, 2, Picky(), 4]
    options = {"num_workers": 2, "persistent_workers": persistent, "timeout": TIMEOUT}
    options["multiprocessing_context"] = "fork"  # the samples cannot be sent
    loader = DataLoader(samples, None, collate_fn=identity, **options)
    for _ in range(2):
        batches = iter(loader)
        assert next(batches) == 0
        with pytest.raises(TypeError, match=r"\['guard'\]"):
            next(batches)
        assert next(batches) == 2
        with pytest.raises(KeyError, match="no way"):
            next(batches)
        assert list(batches) == [4]


class Exhausted:
    def __reduce__(self):
        return next(iter(()))


def test_a_batch_whose_pickling_raises_stop_iteration_does_not_end_the_epoch():
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": TIMEOUT}
    batches = iter(DataLoader([Exhausted(), 1], None, collate_fn=identity, **options))
    with pytest.raises(RuntimeError, match="StopIteration"):
        next(batches)
    assert list(batches) == [1]
