"""What freeze() returns, in the process that made it."""

import collections
import contextlib
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import multiprocessing
import os
import pathlib
import pickle
import signal
import sys
import threading
import uuid
import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import torchshare
from torchshare import TorchShareError, freeze
from torchshare._data import arrays
from torchshare._system import progress

from ..support import needs_heap, settled

ARRAYS = {
    "plain": np.arange(24.0).reshape(2, 3, 4),
    "fortran": np.asfortranarray(np.arange(12).reshape(3, 4)),
    "strided": np.arange(40).reshape(5, 8)[::-2, 1::3],
    "big-endian": np.arange(5, dtype=">i4"),
    "scalar": np.array(3.5),
    "empty": np.empty((0, 3)),
    "text": np.array(["a", "long one"]),
    "dates": np.array(["2020-01-02", "NaT"], "datetime64[D]"),
    "padded": np.array([(1, 2.5), (3, 4.5)], np.dtype([("a", "u1"), ("b", "f8")], align=True)),
    "recarray": np.rec.fromarrays([[1, 2], [0.5, 1.5]], names="a,b"),
}


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True)
class Point:
    x: float
    note: str = dataclasses.field(default="", compare=False)


class Caseless(str):
    def __eq__(self, other):
        return self.lower() == other.lower()

    def __hash__(self):
        return hash(self.lower())


class Number(int):
    def __hash__(self):
        return hash(("number", int(self)))


class Moment(datetime.datetime):
    def __hash__(self):
        return hash(self.isoformat())


class Vocabulary(dict):
    def __missing__(self, word):
        self[word] = self[self.unknown] + len(self)
        return self[word]


class Folded(collections.UserDict):
    def __missing__(self, word):
        return self.data.get(word.lower())


class Boxes(torch.Tensor):
    pass


class Stops:
    def __reduce__(self):
        return next, (iter(()),)


@pytest.mark.parametrize("piece_bytes", [20, 1 << 22])
@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_keeps_its_data_and_cannot_be_made_writable(name, piece_bytes, monkeypatch):
    monkeypatch.setattr(arrays, "_PIECE_BYTES", piece_bytes)
    array = ARRAYS[name]
    frozen = freeze(array)
    assert (type(frozen), frozen.dtype, frozen.shape) == (type(array), array.dtype, array.shape)
    assert frozen.tolist() == array.tolist() and frozen.flags.fnc == array.flags.fnc
    assert not frozen.flags.writeable and not np.shares_memory(frozen, array)
    with pytest.raises(ValueError, match="WRITEABLE"):
        frozen.flags.writeable = True
    assert freeze(frozen) is frozen and frozen.copy().flags.writeable


def test_a_memmap_becomes_a_plain_array(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(5))
    frozen = freeze(np.load(tmp_path / "a.npy", mmap_mode="r"))
    assert type(frozen) is np.ndarray and frozen.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("given_as", [list, tuple, iter, collections.deque])
def test_a_sequence_behaves_like_its_list(given_as):
    items = [{"i": i, "pad": "x" * 3000} for i in range(1000)]  # several chunks
    frozen = freeze(given_as(items))
    assert isinstance(frozen, Sequence) and len(frozen) == 1000 and list(frozen) == items == frozen
    assert frozen[-1] == items[-1] and frozen[np.int64(5)] == frozen[torch.tensor(5)] == items[5]
    assert frozen[900:100:-7][3:] == items[900:100:-7][3:] and frozen != items[1:]
    assert list(reversed(frozen)) == items[::-1] and frozen.index(items[7]) == 7 and items[9] in frozen
    assert freeze(frozen) is copy.deepcopy(frozen) is copy.copy(frozen) is frozen
    for index in 1000, -1001:
        with pytest.raises(IndexError, match="1000 frozen items"):
            frozen[index]
    with pytest.raises(TypeError, match="integer or a slice"):
        frozen["i"]
    with pytest.raises(TypeError):
        frozen[0] = 1


def test_nothing_can_be_frozen_too():
    assert list(freeze([])) == [] and dict(freeze({})) == {} and 1 not in freeze({})


def test_each_access_gives_a_private_copy():
    frozen = freeze([{"list": [1], "array": np.zeros(3), "tensor": torch.zeros(3)}])
    first = frozen[0]
    first["list"].append(2)
    first["array"] += 1
    first["tensor"] += 1
    second = frozen[0]
    assert second["list"] == [1] and not second["array"].any() and not second["tensor"].any()
    assert not second["tensor"].is_shared()


def test_items_keep_their_kind():
    noted = torch.ones(2)
    noted.note = "kept"
    tensors = [
        torch.arange(6.0).reshape(2, 3).t(),
        torch.ones(1, 2, 3, 4).to(memory_format=torch.channels_last),
        torch.tensor([1 + 2j]).conj(),
        torch.ones(3, dtype=torch.bfloat16, requires_grad=True),
        torch.ones(1).expand(4),
        torch.empty(0, 2),
        torch.tensor(True),
        torch.eye(2).to_sparse(),
        torch.nn.Parameter(torch.ones(2)),
        torch.ones(2, dtype=torch.uint16).as_subclass(Boxes),
        noted,
    ]
    image, frame = Image.new("RGB", (3, 2), "red"), pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})
    *copies, image_copy, frame_copy = freeze([*tensors, image, frame])
    for got, tensor in zip(copies, tensors, strict=True):
        torch.testing.assert_close(got, tensor, rtol=0, atol=0)
        assert (type(got), got.requires_grad) == (type(tensor), tensor.requires_grad)
    assert copies[1].is_contiguous(memory_format=torch.channels_last) and copies[-1].note == "kept"
    assert image_copy.tobytes() == image.tobytes() and frame_copy.equals(frame)


@pytest.mark.slow
@needs_heap
@pytest.mark.parametrize("cls", [torch.Tensor, Boxes])
@pytest.mark.parametrize("attributes", [{}, {"canvas": (4, 3)}], ids=["bare", "with attributes"])
def test_the_rows_of_a_tensor_do_not_each_hold_all_of_it(cls, attributes):
    table, before = torch.randn(200, 1000), settled().used_bytes
    rows = [row.as_subclass(cls) for row in table]
    for row in rows:
        vars(row).update(attributes)
    frozen = freeze(rows)
    assert settled().used_bytes - before < 1.2 * table.nbytes and torch.equal(frozen[77], table[77])
    assert (type(frozen[77]), vars(frozen[77])) == (cls, attributes)


def test_a_model_is_an_item_like_any_other():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), torch.nn.LazyLinear(1))
    model[1].weight = model[0].weight
    got = freeze([model])[0]
    assert got[1].weight is got[0].weight and got[0].weight.is_leaf and got[0].weight.requires_grad
    assert torch.equal(got[:2](torch.ones(2)), model[:2](torch.ones(2))) and got(torch.ones(2)).shape == (1,)


def test_each_item_keeps_its_hooks_and_no_other_items():
    def model_adding(number):
        model = torch.nn.Linear(1, 1)
        model.register_forward_hook(lambda module, inputs, output: output * 0 + number + module.bias * 0)
        model.weight.register_hook(lambda gradient: gradient + number)
        return model

    frozen = freeze([bytes(1 << 20), *map(model_adding, range(3))])
    for number, model in enumerate(frozen[1:]):
        (output := model(torch.ones(1))).backward()
        assert output.item() == model.weight.grad.item() == number and not model.weight.is_shared()


def test_an_item_holds_no_shared_memory_and_leaves_its_tensors_alone():
    sparse, inner = torch.eye(2).to_sparse(), [freeze([1]), freeze({"a": 2}), freeze(np.arange(9))[:2]]
    before = settled().tickets
    frozen = freeze([[sparse, *inner]])
    for _ in range(2):
        assert list(map(type, frozen[0])) == [torch.Tensor, list, dict, np.ndarray]
    assert not sparse.is_shared() and not frozen[0][0].is_shared() and settled().tickets == before
    for live in torchshare.Queue(), multiprocessing.Pipe()[0], multiprocessing.Lock():
        with pytest.raises(TorchShareError, match="item 0"):
            freeze([live])


def test_a_non_leaf_tensor_is_refused_as_on_a_channel():
    with pytest.raises(TorchShareError, match=r"item 1: .*detach\(\)"):
        freeze([0, {"embedding": torch.ones(2, requires_grad=True) * 2}])


def test_a_loop_does_not_end_in_silence_at_an_item_that_fails_to_load():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(freeze([1, Stops(), 3]))


def test_classes_of_the_script_that_have_no_name_here_stay_apart():
    first, second = (type("Row", (), {"__module__": "__main__"}) for _ in range(2))
    assert [type(row) for row in freeze([first(), second()])] == [first, second]


def test_an_iterator_is_never_held_whole():
    alive, most = weakref.WeakSet(), []

    def points():
        for i in range(100):
            alive.add(point := Point(i))
            most.append(len(alive))
            yield point

    assert freeze(points())[99] == Point(99) and max(most) <= 2


_atoms = st.none() | st.booleans() | st.integers(-3, 3) | st.integers() | st.floats(allow_nan=False)
_keys = st.recursive(
    _atoms | st.text(max_size=2) | st.binary(max_size=1),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=2),
    max_leaves=3,
)


@pytest.mark.slow
@given(st.dictionaries(_keys, st.integers()), st.lists(_keys))
def test_a_mapping_answers_as_its_dict_does(data, probes):
    frozen = freeze(data)
    assert isinstance(frozen, Mapping) and frozen == data and list(frozen.items()) == list(data.items())
    assert list(frozen.values()) == list(data.values()) and list(reversed(frozen)) == list(reversed(data))
    for key in [*data, *probes]:
        assert (key in frozen, frozen.get(key)) == (key in data, data.get(key))


_UTC, _EAST = datetime.UTC, datetime.timezone(datetime.timedelta(hours=2))
EQUAL_KEYS = [
    [1, 1.0, True, np.int8(1), np.float32(1), np.True_, 1 + 0j],
    [0.5, decimal.Decimal("0.5"), fractions.Fraction(1, 2)],
    [-1, -1.0, np.int64(-1)],
    [2**70, float(2**70)],
    ["name\ud800", np.str_("name\ud800")],
    [b"name", np.bytes_(b"name")],
    [(1, ("a", None)), (True, (np.str_("a"), None))],
    [frozenset({1, "a"}), frozenset({"a", 1.0})],
    [datetime.datetime(2020, 1, 2, 3), pd.Timestamp("2020-01-02 03:00"), np.datetime64("2020-01-02T03")],
    [datetime.datetime(2020, 1, 2, 3, tzinfo=_UTC), datetime.datetime(2020, 1, 2, 5, tzinfo=_EAST)],
    [datetime.timedelta(days=-1, seconds=5), pd.Timedelta(seconds=-86395), np.timedelta64(-86395, "s")],
    [np.timedelta64(1501, "ns")],
    [pd.Timedelta(1501)],
    [np.timedelta64(10**15, "s")],
    [np.timedelta64(3, "M")],
    [np.datetime64(1501, "ns")],
    [pd.Timestamp(1501)],
    [pd.Timestamp(1501, tz="UTC")],
    [Moment(2020, 1, 2, 4, tzinfo=_UTC)],
    [Point(1, "a"), Point(1.0, "b")],
    [datetime.date(2020, 1, 2)],
    [pathlib.Path("a/b"), pathlib.PurePosixPath("a//b")],
    [uuid.UUID(int=5)],
    [Colour.RED],
    [Point],
]


@pytest.mark.parametrize("keys", EQUAL_KEYS, ids=lambda keys: type(keys[0]).__name__)
def test_equal_keys_find_the_same_value(keys):
    for stored in keys:
        plain = {**{f"other {i}": i for i in range(9)}, stored: "found"}
        frozen = freeze(plain)
        assert frozen[stored] == "found" and [frozen.get(k) for k in keys] == [plain.get(k) for k in keys]


def with_defaults():
    vocabulary = Vocabulary(a=1, other=10)
    vocabulary.unknown = "other"
    nested = collections.defaultdict(lambda: collections.defaultdict(int), a=1)
    return [collections.defaultdict(list, a=1), nested, collections.Counter("a"), vocabulary, Folded(a=1)]


@pytest.mark.parametrize("original", with_defaults(), ids=lambda original: type(original).__name__)
def test_a_default_is_given_as_by_the_original_and_is_not_stored(original):
    frozen, size = freeze(original), len(original)
    assert len(original) == size and frozen["a"] == 1 and frozen["A"] == copy.copy(original)["A"]
    assert len(frozen) == size and "A" not in frozen and ("A", frozen["A"]) not in frozen.items()
    assert frozen.get("A", "none") == "none" and frozen == original


def test_a_default_is_new_each_time_and_goes_into_a_file():
    frozen = freeze(collections.defaultdict(list, a=[1]))
    frozen["b"].append(2)
    loaded = pickle.loads(pickle.dumps(frozen))
    assert frozen["b"] == loaded["b"] == loaded["c"] == [] and loaded["a"] == [1]
    with pytest.raises(KeyError):
        freeze(collections.defaultdict(None))["b"]


def test_keys_whose_hashes_collide_stay_apart():
    data = {-1: "a", -2: "b", 5: "c", 5 + sys.hash_info.modulus: "d", "x": "e", b"x": "f"}
    assert {key: freeze(data)[key] for key in data} == data


def test_a_look_up_with_an_unusual_key():
    frozen = freeze({"a": 1})
    assert frozen[Caseless("A")] == frozen[collections.UserString("a")] == 1 and object() not in frozen
    with pytest.raises(KeyError, match="b"):
        frozen["b"]
    with pytest.raises(TypeError, match="unhashable"):
        frozen[["a"]]


def test_a_key_that_cannot_be_there_is_missed_without_reading_the_keys(monkeypatch):
    frozen = freeze({1: "a", (1, 2): "b"})
    monkeypatch.setattr(frozen._keys, "_decode", None)
    for key in float("nan"), (1, np.nan), pd.NaT, np.datetime64("NaT", "s"), torch.tensor(1), object():
        assert key not in frozen


@pytest.mark.parametrize(
    "data, remedy",
    [
        (torch.ones(2), "torchshare.share"),
        ("text", "splitlines"),
        (b"bytes", "frombuffer"),
        ({1, 2}, r"iter\(data\)"),
        (3, r"freeze\(\[data\]\)"),
        (np.array([{}, []], object), "tolist"),
        (np.ma.masked_array([1, 2], [0, 1]), "would lose what MaskedArray adds"),
        ({object(): 1}, "hash of object may differ"),
        ({(1, Caseless("a")): 1}, "hash of Caseless"),
        ({Number(1): 1}, "hash of Number"),
        ({float("nan"): 1}, "never equals a copy"),
        ({("a", float("nan")): 1}, "never equals a copy"),
        ({Point(float("nan")): 1}, "never equals a copy"),
        ({pd.NaT: 1}, "never equals a copy"),
    ],
)
def test_what_has_no_frozen_form_gets_a_remedy(data, remedy):
    with pytest.raises(TypeError, match=remedy):
        freeze(data)


def _broken_source(good):
    yield from good
    raise KeyboardInterrupt


def test_a_failure_names_its_item_and_leaves_nothing_in_the_heap():
    good, bad = [bytes(1 << 20)] * 3, {"guard": threading.Lock()}
    before, kept = settled().used_bytes, []
    for data, kind, text in [
        ([*good, bad], TorchShareError, r"item 3: .*lock.* data\[3\]\['guard'\]"),
        ({**dict(enumerate(good)), "last": bad}, TorchShareError, "the value of the key 'last'"),
        ([*good, lambda: 1], TorchShareError, "item 3"),
        (_broken_source(good), KeyboardInterrupt, None),
    ]:
        with pytest.raises(kind, match=text) as caught:
            freeze(data)
        kept.append(caught)  # as a notebook keeps the last traceback
        assert settled().used_bytes == before


class Signals:
    def __reduce__(self):
        signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize("error", [TimeoutError, TypeError, KeyError])
@pytest.mark.parametrize("hold", [list, pd.Series, lambda items: {"key": items}])
def test_what_a_signal_handler_raises_reaches_the_caller(error, hold):
    def handler(*_):
        raise error

    stock = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(error):
            freeze(hold([1, Signals()]))
    finally:
        signal.signal(signal.SIGUSR1, stock)


def test_an_interrupted_array_leaves_nothing_in_the_heap(monkeypatch):
    monkeypatch.setattr(progress, "shown", lambda starts, *_: contextlib.nullcontext(_broken_source(starts)))
    before = settled().used_bytes
    with pytest.raises(KeyboardInterrupt) as caught:
        freeze(np.zeros(1000))
    assert caught.tb and settled().used_bytes == before


@needs_heap
def test_a_full_heap_is_an_error_that_leaves_nothing(configure):
    before = settled().used_bytes
    configure(max_bytes=before + (3 << 20))
    with pytest.raises(TorchShareError, match="max_bytes") as caught:
        freeze([bytes(1 << 20)] * 8)
    assert caught.value and settled().used_bytes == before


@needs_heap
def test_the_memory_lives_as_long_as_any_view_of_it():
    before = settled().used_bytes
    view, part = freeze(np.arange(1000))[10:12], freeze(["a", "b"])[1:]
    overwriting = [torchshare.empty(1000, dtype=torch.int64).fill_(-1) for _ in range(4)]
    assert view.tolist() == [10, 11] and part == ["b"]
    del view, part, overwriting
    assert settled().used_bytes == before


def test_files_hold_plain_data():
    plain = [[{"t": torch.ones(2)}, 2], {"b": 1, "a": [2]}, np.arange(3)]
    frozen, saved = list(map(freeze, plain)), io.BytesIO()
    torch.save(frozen, saved)
    pickled = pickle.dumps(frozen)
    assert b"torchshare" not in pickled + saved.getvalue()
    for loaded in pickle.loads(pickled), torch.load(io.BytesIO(saved.getvalue()), weights_only=False):
        assert list(map(type, loaded)) == [list, dict, np.ndarray] and repr(loaded) == repr(plain)


def test_a_bar_is_drawn_only_on_a_terminal_and_only_when_it_takes_long(monkeypatch):
    reader, writer = os.openpty()
    with open(reader, "rb", 0) as screen, open(writer, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        freeze([1, 2, 3])
        monkeypatch.setattr(progress, "_QUICK_S", 0)
        freeze([1, 2])
        freeze(i for i in range(7))
        freeze(np.zeros(3 * arrays._PIECE_BYTES, np.uint8))
        shown = ""
        while shown.count("\n") < 3:
            shown += screen.read(4096).decode()
    assert "100% |####################| 2/2 [" in shown and "freeze: 7 [" in shown
    assert "1/3 [" in shown and shown.count("\n") == 3
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    freeze([1, 2])
    assert log.getvalue() == ""
