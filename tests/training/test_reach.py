"""Every tensor and optimizer that a job reaches is shared, whatever holds it."""

import collections
import functools
import random
import sys
import threading
import types
import weakref

import numpy
import pytest
import torch
from torch import nn

from tests.support import run_command
from torchshare._training.reach import Reach, path_to

from .support import START_METHODS, Tiny, run


class Slots:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def in_array(value):
    array = numpy.empty(1, object)
    array[0] = value
    return array


def suspended(value):
    generator = (value for _ in range(2))
    next(generator)
    return generator


def in_local(value):
    local = threading.local()
    local.value = value
    return local


@pytest.mark.parametrize(
    "hold",
    [
        Slots,
        in_array,
        suspended,
        in_local,
        weakref.ref,
        lambda t: t.add_,
        lambda t: iter([t]),
        lambda t: {t: 0},
    ],
)
def test_holders_that_only_a_fork_can_carry(hold):
    tensor = torch.zeros(1)
    assert Reach({"args": hold(tensor)}).of_kind(torch.Tensor) == [tensor]


@pytest.mark.parametrize(
    "make", [tuple, list, lambda items: dict(enumerate(items)), collections.deque, Slots]
)
def test_one_tensor_among_many_records_is_found_and_named(make):
    tensor, vocabulary = torch.zeros(1), dict.fromkeys(map(str, range(50_000)), 0)
    records = [make([number, [1, 2], vocabulary]) for number in range(20_000)]
    records[12_345] = {"cycle": records, "inner": types.SimpleNamespace(tensor=tensor)}
    roots = {"args": (records, records[:15_000])}
    assert Reach(roots).of_kind(torch.Tensor) == [tensor]
    assert path_to(tensor, roots) == "args[0][12345]['inner'].tensor"


def test_libraries_are_not_entered(monkeypatch):
    monkeypatch.setattr(functools, "hidden", torch.zeros(1), raising=False)
    monkeypatch.setattr(nn.Linear, "hidden", torch.zeros(1), raising=False)
    roots = {"args": (functools, functools.wraps, vars(functools), nn.Linear, sys.modules, sys._getframe())}
    assert Reach(roots).of_kind(torch.Tensor) == []


class Forgets:
    def __init__(self):
        self.cache = torch.ones(1, requires_grad=True) * 2, torch.jit.ScriptModule()

    def __getstate__(self):
        return {}


@START_METHODS
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_cannot_be_shared_does_no_harm_if_it_is_only_reached(start_method):
    lazy = nn.LazyLinear(1)
    others = [lazy, torch.optim.Adam(lazy.parameters()), torch.optim.LBFGS(Tiny().parameters()), Forgets()]
    others += [torch.ones(1, device="meta"), torch.ones(0), nn.Linear(1, 1, device="meta")]
    assert run(lambda _: len(others), start_method=start_method) == [7, 7]


# How to wrap the expression `{}`, and how to get it back from the expression `{}`.
HOLDERS = [
    ("[0, {}]", "{}[1]"),
    ("({},)", "{}[0]"),
    ("{{'key': {}}}", "{}['key']"),
    ("[*range(2000), {}]", "{}[-1]"),
    ("collections.deque([{}])", "{}[0]"),
    ("collections.UserDict(key={})", "{}['key']"),
    ("collections.ChainMap({{}}, {{1: {}}})", "{}[1]"),
    ("types.MappingProxyType({{1: {}}})", "{}[1]"),
    ("types.SimpleNamespace(value={})", "{}.value"),
    ("argparse.Namespace(value={})", "{}.value"),
    ("functools.partial(helpers.identity, {})", "{}()"),
    ("helpers.enclose({})", "{}()"),
    ("helpers.Slots({})", "{}.value"),
    ("helpers.Slots({}).get", "{}()"),
    ("helpers.in_array({})", "{}[0]"),
    ("helpers.on(torch.zeros(1), {})", "{}.value"),
    ("helpers.on(torch.nn.Identity(), [{}])", "{}.value[0]"),
    ("torch.utils.data.Subset([{}], [0])", "{}[0]"),
    ("Pair(0, {})", "{}.second"),
    ("Record({})", "{}.value"),
]
# What the script's top level, its main guard and its training function say for each place. The top level
# gives the place another value first, which is what a worker that imports the script would have by itself.
PLACES = [
    ("", "arguments[{n}] = {value}", "arguments[{n}]"),
    ("", "model.held_{n} = [{value}]", "worker.model.held_{n}[0]"),
    ("G{n} = {other}", "G{n} = {value}", "G{n}"),
    ("G{n} = {value}", "", "G{n}"),
    ("", "G{n} = {value}", "G{n}"),
    ("G{n} = [{other}]", "G{n}[0] = {value}", "G{n}[0]"),
    ("G{n} = {other}\ndef get_{n}(): return G{n}", "G{n} = {value}", "get_{n}()"),
    ("G{n} = {other}\nclass C{n}:\n  @property\n  def it(self): return G{n}", "G{n} = {value}", "C{n}().it"),
    ("class C{n}:\n  it = [{other}]", "C{n}.it = [{value}]", "C{n}.it[0]"),
    ("class C{n}:\n  it = [{value}]\nclass D{n}(C{n}): pass", "", "D{n}().it[0]"),
    ("def get_{n}(it={value}): return it", "", "get_{n}()"),
    ("@torch.no_grad()\ndef get_{n}(*, it={value}): return it", "", "get_{n}()"),
    ("class C{n}:\n  @classmethod\n  def get(cls, it={value}): return it", "", "C{n}.get()"),
    ("def get_{n}(): return {other}", "get_{n} = helpers.enclose({value})", "get_{n}()"),
    ("config.S{n} = {other}", "config.S{n} = {value}", "config.S{n}"),
    ("", "config.S{n} = {value}", "helpers.setting().S{n}"),
    ("", "helpers.TABLE[{n}] = {value}", "helpers.look_up({n})"),
    ("", "helpers.Options.S{n} = [{value}]", "helpers.Options.S{n}[0]"),
    ("G{n} = Locked({other})", "G{n}.value = {value}", "G{n}.value"),
    ("G{n} = {other}", "G{n} = {value}", "globals()['G' + str({n})]"),
    ("", "config.S{n} = {value}", "getattr(config, 'S' + str({n}))"),
    ("@functools.cache\ndef get_{n}(): return {value}", "get_{n}()", "get_{n}()"),
    (
        "@functools.lru_cache(typed=True)\ndef get_{n}(a, b): return {value}",
        "get_{n}(1, b=2)",
        "get_{n}(1, b=2)",
    ),
]
HELPERS = """
import numpy

TABLE = {}

class Options: pass

class Slots:
    __slots__ = ("value",)
    def __init__(self, value): self.value = value
    def get(self): return self.value

def identity(value): return value
def enclose(value): return lambda: value
def look_up(key): return TABLE[key]

def setting():
    import config
    return config

def on(holder, value):
    holder.value = value
    return holder

def in_array(value):
    array = numpy.empty(1, object)
    array[0] = value
    return array
"""
SCRIPT = """
import argparse, collections, dataclasses, functools, sys, threading, types, warnings
import torch, torchshare
import config, helpers

warnings.simplefilter("error", torchshare.TorchShareWarning)
Pair = collections.namedtuple("Pair", "first second")

@dataclasses.dataclass
class Record:
    value: object

class Locked:
    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()

def adam():
    return torch.optim.Adam([torch.zeros(1, requires_grad=True)], lr=1)

def use(thing):
    if isinstance(thing, torch.optim.Adam):
        [weight] = thing.param_groups[0]["params"]
        weight.grad = torch.ones(1)
        thing.step()
        return int(thing.state[weight]["step"]), round(-weight.item())
    return int(thing.data.add_(1)) if isinstance(thing, torch.Tensor) else thing

{top}

def train(worker, arguments):
    return [{uses}]

if __name__ == "__main__":
    model, arguments = torch.nn.Linear(1, 1), {{}}
{guard}
    for method in sys.argv[1:]:
        print(*torchshare.hogwild(train, model, args=(arguments,), workers=1, start_method=method))
    print(train(types.SimpleNamespace(model=model), arguments))
"""


def random_job(seed):
    """Returns a script that has each place three times, and a function for what its n-th use must give."""
    source = random.Random(seed)
    tops, guards, uses, kinds = [], [], [], []
    for n, (top, guard, use) in enumerate(PLACES * 3):
        kinds.append(source.choice(["torch.zeros(1)", "adam()", str(n)]))
        value, other, use = kinds[-1], kinds[-1] if "(" in kinds[-1] else "-1", use.format(n=n)
        for wrap, _ in (chain := source.choices(HOLDERS, k=source.randrange(4))):
            value, other = wrap.format(value), wrap.format(other)
        for _, unwrap in reversed(chain):
            use = unwrap.format(use)
        tops.append(top.format(n=n, value=value, other=other))
        guards.append("    " + guard.format(n=n, value=value))
        uses.append(f"use({use})")

    def expected(time):
        return [{"torch.zeros(1)": time, "adam()": (time, time)}.get(kind, n) for n, kind in enumerate(kinds)]

    return SCRIPT.format(top="\n".join(tops), guard="\n".join(guards), uses=", ".join(uses)), expected


def run_random_job(seed, methods, folder):
    script, expected = random_job(seed)
    for name, text in {"script": script, "helpers": HELPERS, "config": ""}.items():
        (folder / f"{name}.py").write_text(text)
    lines = run_command([sys.executable, "-B", "script.py", *methods], cwd=folder).stdout.splitlines()
    assert lines == [str(expected(time)) for time in range(1, len(methods) + 2)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_tensors_optimizers_and_settings_in_random_holders_give_one_result(seed, tmp_path):
    """Each run adds one to each tensor and steps each optimizer. The parent's own run comes last."""
    methods = ["fork", "forkserver", "spawn"]
    run_random_job(seed, methods[seed:] + methods[:seed], tmp_path)
